"""The metrics as TensorBoard scalars."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path

from lorapass.errors import RunError
from lorapass.training.run_folder import EVENT_FILE_SUFFIX

_FLUSH_SECONDS = 5


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise RunError("--tensorboard needs the package tensorboard: pip install tensorboard")


class TensorBoardLog:
    """Writes each step's metrics to an event file."""

    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Absolute, or a folder named like "s3://..." would be taken for an address.
        self._writer = SummaryWriter(
            str(folder.absolute()), flush_secs=_FLUSH_SECONDS, filename_suffix=EVENT_FILE_SUFFIX
        )

    def add(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if name != "step":
                self._writer.add_scalar(name, value, metrics["step"])

    def close(self) -> None:
        self._writer.close()
