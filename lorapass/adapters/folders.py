"""The folders that hold what goes with an adapter: that of its run, and that of its tokenizer."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lorapass.pretrained import Pretrained

CHECKPOINTS_FOLDER = "checkpoints"
_STEP = re.compile(r"step-\d{8,}")


def run_of(adapter: Path) -> Path:
    """The run's folder, also for one of its checkpoints."""
    folder = adapter.resolve()
    # People also keep whole runs in a folder of that name.
    is_checkpoint = folder.parent.name == CHECKPOINTS_FOLDER and _STEP.fullmatch(folder.name)
    return folder.parents[1] if is_checkpoint else adapter


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer_config.json").is_file()


def tokenizer_folder(adapter: Path | None) -> Path | None:
    """Where the adapter's own tokenizer is, if it has one. A checkpoint has that of its run."""
    if adapter is None or has_tokenizer(adapter):
        return adapter
    return run if has_tokenizer(run := run_of(adapter)) else None


def tokenizer_of(pretrained: "Pretrained", adapter: Path | None) -> Any:
    """The adapter's own tokenizer, which may have added tokens, or else the model's."""
    return pretrained.tokenizer(tokenizer_folder(adapter))
