"""The metrics as TensorBoard scalars."""

import contextlib
import importlib.util
from collections.abc import Mapping
from pathlib import Path

from lorapass.errors import RunError

_SUFFIX = ".lorapass"
_FLUSH_SECONDS = 5


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise RunError("--tensorboard needs the package tensorboard: pip install tensorboard")


def remove_event_files(folder: Path) -> None:
    """Ours only. A resumed run logs its history anew, so that each step shows once."""
    paths = list(folder.glob(f"events.out.tfevents.*{_SUFFIX}"))
    for path in paths:
        path.unlink()
    if paths:
        with contextlib.suppress(OSError):  # Only an empty folder goes.
            folder.rmdir()


class TensorBoardLog:
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Absolute, or a folder named like "s3://..." would be taken for an address.
        self._writer = SummaryWriter(
            str(folder.absolute()), flush_secs=_FLUSH_SECONDS, filename_suffix=_SUFFIX
        )

    def add(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if name != "step":
                self._writer.add_scalar(name, value, metrics["step"])

    def close(self) -> None:
        self._writer.close()
