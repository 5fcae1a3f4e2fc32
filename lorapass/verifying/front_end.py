"""Check the torch.fx front end itself. The reference runs on what that makes of a graph module."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lorapass.capture.example_inputs import split_example
from lorapass.capture.graph_modules.normalize import is_graph_module, normalized
from lorapass.runtime.core.tensor_type import HALF_DTYPES
from lorapass.runtime.torch_internals import tree_leaves, tree_map_only

_FP32_TOLERANCE, _HALF_TOLERANCE = 1e-3, 1e-1


def front_end_fault(model: nn.Module, batch: Mapping[str, Any]) -> str | None:
    """How the model's outputs change when its graph modules are normalized. None if they do not."""
    if not any(map(is_graph_module, model.modules())):
        return None
    with normalized(model, keep=False):
        recorded = vars(model).get("recorded_inputs")
        ours = _outputs(model, split_example(batch), seed=0)
    arguments = recorded.as_exported(batch) if recorded else split_example(batch)
    theirs = _outputs(model, arguments, seed=0)
    is_half = any(each.dtype in HALF_DTYPES for each in model.parameters())
    tolerance = _HALF_TOLERANCE if is_half else _FP32_TOLERANCE
    differing = _first_difference(ours, theirs, tolerance)
    # Two spellings of one random op need not draw alike.
    if differing is None or _first_difference(theirs, _outputs(model, arguments, 1), 0) is not None:
        return None
    return f"in the torch.fx front end: output {differing} differs from the graph module's own"


@torch.no_grad()
def _outputs(model: nn.Module, arguments: Any, seed: int) -> list[Tensor]:
    """The tensors that one call returns. The call leaves buffers and inputs as they were."""
    device = next(model.parameters()).device
    args, kwargs = tree_map_only(Tensor, lambda each: each.to(device, copy=True), arguments)
    buffers = [(each, each.clone()) for each in model.buffers()]
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            leaves = tree_leaves(model(*args, **kwargs))
            return [
                leaf.to(torch.float64, copy=True) for leaf in leaves if isinstance(leaf, Tensor)
            ]
    finally:
        for buffer, values in buffers:
            buffer.copy_(values)


def _first_difference(actual: list[Tensor], expected: list[Tensor], tolerance: float) -> int | None:
    for number, pair in enumerate(zip(actual, expected, strict=True)):
        ours, theirs = (each.nan_to_num(0, 0, 0) for each in pair)
        if ours.shape != theirs.shape or (ours - theirs).norm() > tolerance * theirs.norm():
            return number
    return None
