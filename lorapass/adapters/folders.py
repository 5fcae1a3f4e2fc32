"""The folders that hold what goes with an adapter: that of its run, and that of its tokenizer."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorapass.conventions import ADAPTER_CONFIG_FILE

if TYPE_CHECKING:
    from lorapass.pretrained import Pretrained

CHECKPOINTS_FOLDER = "checkpoints"


def run_of(adapter: Path) -> Path:
    """The run's folder, also for one of its checkpoints."""
    above = adapter.resolve().parent
    return above.parent if above.name == CHECKPOINTS_FOLDER else adapter


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer_config.json").is_file()


def tokenizer_folder(adapter: Path | None) -> Path | None:
    """Where the adapter's own tokenizer is, if it has one. A checkpoint has that of its run."""
    if adapter is None or has_tokenizer(adapter):
        return adapter
    run = run_of(adapter)
    return run if has_tokenizer(run) and (run / ADAPTER_CONFIG_FILE).is_file() else None


def tokenizer_of(pretrained: "Pretrained", adapter: Path | None) -> Any:
    """The adapter's own tokenizer, which may have added tokens, or else the model's."""
    return pretrained.tokenizer(tokenizer_folder(adapter))
