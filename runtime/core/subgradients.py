"""The gradients that torch chooses where a function has a kink, so that fused ops choose alike."""

import torch

_CLAMPS_ARE_STRICT = torch.__version__ >= "2.14"


def clamp_gradient_at_bound(is_tensor: bool = False) -> float:
    """The slope of `clamp` for a value that equals its bound, which is a number or `is_tensor`."""
    if not _CLAMPS_ARE_STRICT:
        return 1.0
    return 0.5 if is_tensor else 0.0
