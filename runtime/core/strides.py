"""The layout that native ops need."""

from torch import Tensor


def with_contiguous_features(tensor: Tensor) -> Tensor:
    """The tensor itself if its last dimension is contiguous, and otherwise a copy."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
