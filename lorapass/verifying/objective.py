"""The number whose gradients `verify` compares: the model's loss, or one made of its outputs."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from lorapass.capture.dry_run import DryRunError, dry_run
from lorapass.errors import ModelError
from lorapass.execution.plain_model import analysis_copy
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of, types_in
from lorapass.runtime.torch_internals import tree_leaves
from lorapass.utils.loss_output import find_loss
from lorapass.verifying.samples import noise_like


def returns_a_loss(model: nn.Module, batch: Mapping[str, Any]) -> bool:
    """Whether it does. A number in a tuple may also be a count, a metric or an auxiliary loss."""
    try:
        run = dry_run(analysis_copy(model), [batch])
    except DryRunError:
        return True  # The step then gives the model's own error.
    if (loss := find_loss(run.output)) is None:
        return False
    if not isinstance(run.output, tuple | list) or hasattr(run.output, "loss"):
        return True
    results = [node for node in run.program.output.all_input_nodes if is_tensor(node)]
    numbers = [node for node in results if type_of(node).shape == loss.shape]
    return _matrices_behind(numbers[:1], run.program) == _matrices_behind(results, run.program)


def _matrices_behind(results: Sequence[fx.Node], program: Program) -> set[fx.Node]:
    """The weight matrices that these results would give a gradient."""
    reached = set(results)
    for node in reversed(program.nodes):
        is_floating = any(each.dtype.is_floating_point for each in types_in(node))
        if node in reached and is_floating and op_name(node) != "detach":
            reached.update(node.all_input_nodes)
    return {node for node in reached if node in program.names and type_of(node).ndim > 1}


def objective_of(output: Any, batch: Mapping[str, Any], has_loss: bool) -> Tensor:
    """The loss in `output`, or else its mean squared distance from fixed random targets."""
    if has_loss and (loss := find_loss(output)) is not None:
        return loss
    mask, errors = batch.get("attention_mask"), []
    for number, values in enumerate(_floating_tensors(output)):
        counts = values.isfinite()
        if isinstance(mask, Tensor) and values.shape[: mask.ndim] == mask.shape:
            # What a model returns for padding is unspecified.
            counts = counts & mask.bool().view(*mask.shape, *[1] * (values.ndim - mask.ndim))
        error = values.float().where(counts, 0) - noise_like(values, number) * counts
        errors.append(error.square().mean())
    if not errors:
        raise ModelError("the model returns no floating-point tensor, so nothing has a gradient")
    return torch.stack(errors).sum()


def _floating_tensors(output: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel():
            yield leaf
        elif dataclasses.is_dataclass(leaf):
            yield from _floating_tensors([getattr(leaf, f.name) for f in dataclasses.fields(leaf)])
