"""Add an adapter to its base: in a loaded model, or from checkpoint to checkpoint."""

from lorapass.merging.checkpoint import merge_checkpoint
from lorapass.merging.model import merge

__all__ = ["merge", "merge_checkpoint"]
