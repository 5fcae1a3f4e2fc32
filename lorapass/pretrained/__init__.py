"""Hugging Face checkpoints: the config, a model without weights, and one tensor at a time."""

from lorapass.pretrained.opening import Pretrained, open_pretrained
from lorapass.pretrained.tensors.checkpoint_weights import Weights

__all__ = ["Pretrained", "Weights", "open_pretrained"]
