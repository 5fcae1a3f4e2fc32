"""Lift every spelling of "rows times their expert's weight" to one op."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from lorapass.passes.ir.edit import call, cast, erase_unused, replace
from lorapass.passes.ir.operands import argument
from lorapass.passes.ir.ops import CASTS, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of, value_of
from lorapass.runtime.eager.lazy_experts import einsum_layout
from lorapass.runtime.ops.linear.lora_experts import LoraExperts, Routing
from lorapass.runtime.ops.linear.site import Operands, Site
from lorapass.runtime.quant.format import FLOAT_DTYPES, WeightFormat


def lifted_expert_linear(
    x: Tensor, stack: Tensor, routing: Any, transposed: bool, dtype: torch.dtype
) -> Tensor:
    """`stack` is `[experts, out, in]`, or `[experts, in, out]` if `transposed`. See `Routing`."""
    op = LoraExperts(plain_stack_site(stack.shape, transposed), torch.float32)
    return op(x, [Operands(stack)], [dtype], routing)[0]


def plain_stack_site(shape: Any, transposed: bool) -> Site:
    rows, cols = shape[1:][:: -1 if transposed else 1]
    return Site(WeightFormat("none", rows, cols), transposed, experts=shape[0])


class _Use(NamedTuple):
    """`stack[picks]`, whose matrices the product reads as `[in, out]` if `transposed`."""

    stack: fx.Node
    picks: Any
    transposed: bool


@dataclass(frozen=True)
class LiftExperts:
    """A product with a 3-D weight, or with some of its matrices, becomes `lifted_expert_linear`.

    That is `grouped_mm`, `bmm`, `matmul`, `einsum` or `linear`. It absorbs transposes, casts and
    indexing of the weight.
    """

    name = "lift-experts"

    def apply(self, program: Program) -> None:
        for node in program.nodes:
            is_float = is_tensor(node) and type_of(node).dtype in FLOAT_DTYPES
            if is_float and (lifted := _lift(node)) is not None:
                replace(node, lifted)
        erase_unused(program)


def _lift(node: Any) -> fx.Node | None:
    name = op_name(node)
    if name == "grouped_mm":
        return _lift_grouped(node)
    if name == "linear":
        return _lift_linear(node)
    if node.kwargs:
        return None
    if name == "einsum" and len(node.args) == 3:
        layout = einsum_layout(node.args[0])
        return None if layout is None else _lift_each(node, node.args[1], node.args[2], layout)
    if name not in ("bmm", "matmul", "mm"):
        return None
    left, right = node.args
    on_left = _use_of(left, False)
    if on_left is None or on_left.picks is None or type_of(right).ndim != type_of(left).ndim:
        return _lift_each(node, left, right, True)
    if type_of(left).shape[:-2] != type_of(right).shape[:-2]:
        return None
    y = _lifted(node, _flip(node, right), on_left, Routing(picks=on_left.picks), _flipped(node))
    return _flip(node, y)


def _lift_grouped(node: Any) -> fx.Node | None:
    (x, matrices), ends = node.args[:2], argument(node, 2, "offs")
    options = [*node.args[3:], *(value for key, value in node.kwargs.items() if key != "offs")]
    if any(option is not None for option in options):
        return None
    if ends is None:
        return _lift_each(node, x, matrices, True)
    use = _use_of(matrices, True)
    if use is None or use.picks is not None or type_of(x).ndim != 2:
        return None
    return _lifted(node, x, use, Routing(ends), type_of(node))


def _lift_linear(node: fx.Node) -> fx.Node | None:
    weight, bias = argument(node, 1, "weight"), argument(node, 2, "bias")
    if type_of(weight).ndim != 2:
        return None
    y = _lift_each(node, argument(node, 0, "input"), weight, False)
    if y is None or bias is None:
        return y
    return call(node, torch.add, (y, cast(node, bias, type_of(node).dtype)), type_of(node))


def _lift_each(node: fx.Node, x: Any, matrices: Any, transposed: bool) -> fx.Node | None:
    """`x` times one expert, or each `x[i]` times `matrices[i]`."""
    use = _use_of(matrices, transposed)
    if use is None:
        return None
    count, shape = type_of(matrices).shape[:-2], type_of(x).shape
    if count and (shape[:-2], len(shape)) != (count, 3):
        if shape[:-2] not in ((), (1,)) or len(shape) < 2 or not isinstance(count[0], int):
            return None
        x = call(node, "expand", (x, *count, -1, -1), type_of(x).but(shape=(*count, *shape[-2:])))
    return _lifted(node, x, use, Routing(picks=use.picks), type_of(node))


def _lifted(node: fx.Node, x: fx.Node, use: _Use, routing: Routing, result: Any) -> fx.Node:
    arguments = (x, use.stack, tuple(routing), use.transposed, result.dtype)
    return call(node, lifted_expert_linear, arguments, result)


def _use_of(node: Any, transposed: bool) -> _Use | None:
    picks = None
    while is_tensor(node) and not type_of(node).mutated:
        name, tensor_type = op_name(node), type_of(node)
        if name == "site_weight" or tensor_type.is_parameter:
            is_static = tensor_type.ndim == 3 and all(
                isinstance(size, int) for size in tensor_type.shape
            )
            is_stack = (
                is_static and min(tensor_type.shape[1:]) > 1 and tensor_type.dtype in FLOAT_DTYPES
            )
            return _Use(node, picks, transposed) if is_stack else None
        if name == "getitem" and picks is None and _is_choice(node.args[1]):
            node, picks = node.args
            if op_name(node) == "unbind" and argument(node, 1, "dim", 0) == 0:
                node = node.args[0]
            continue
        if _swaps_last_dims(node):
            transposed = not transposed
        elif name != "contiguous" and not (name in CASTS and tensor_type.dtype.is_floating_point):
            break
        node = node.args[0]
    return None


def _is_choice(index: Any) -> bool:
    if not is_tensor(index):
        return type(value_of(index)) is int
    tensor_type = type_of(index)
    return (
        tensor_type.ndim < 2
        and tensor_type.dtype in (torch.int32, torch.int64)
        and not tensor_type.mutated
    )


def _swaps_last_dims(node: fx.Node) -> bool:
    name, ndim = op_name(node), type_of(node).ndim
    if name == "transpose" and ndim:
        dims = argument(node, 1, "dim0"), argument(node, 2, "dim1")
        return {dim % ndim - ndim for dim in dims} == {-2, -1}
    return name == "mT" or (name in ("t", "T") and ndim == 2)


def _flipped(node: fx.Node) -> Any:
    *leading, rows, cols = type_of(node).shape
    return type_of(node).but(shape=(*leading, cols, rows))


def _flip(before: fx.Node, node: fx.Node) -> fx.Node:
    return call(before, "transpose", (node, -2, -1), _flipped(node))
