"""Fuse RMS norms, gated activations and rotary embeddings, found by what they compute."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from lorapass.passes.analysis.aliasing import has_result_between
from lorapass.passes.ir.edit import call, cast, erase_unused, replace
from lorapass.passes.ir.operands import argument
from lorapass.passes.ir.ops import CASTS, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of, value_of
from lorapass.passes.target import (
    device_of,
    is_last_dim,
    is_plain,
    pointwise_operations_of,
    relax_views,
)
from lorapass.runtime.ops.pointwise import FrozenRmsNorm, GatedActivation, Rotary

# The op that replaces a node, and its arguments.
_Fusion = tuple[Any, tuple[Any, ...]]


@dataclass(frozen=True)
class FusePointwise:
    """A matched step that something else reads stays in the graph for that reader."""

    name = "fuse-pointwise"

    def apply(self, program: Program) -> None:
        if pointwise_operations_of(program) is None:
            return
        kernel = program.target.kernel
        _drop_idle_casts(program)
        has_fused, kind = False, device_of(program).type
        for node in program.nodes:
            if _kind_of_device(node, kind) != kind:
                continue
            for fuse in (_fuse_norm, _absorb_norm_weight, _fuse_gate, _fuse_rotary):
                if not is_plain(node) or (fusion := fuse(node, kernel)) is None:
                    continue
                op, arguments = fusion
                if has_result_between(arguments, node):
                    program.skip(op.__name__, self, "it runs op by op, as one of them is returned")
                    continue
                if isinstance(op, Rotary):
                    arguments = cast(node, arguments[0], type_of(node).dtype), *arguments[1:]
                replace(node, call(node, op, arguments, type_of(node)))
                has_fused = True
                break
        if has_fused:
            erase_unused(program, lambda node: op_name(node) in ("mean", "frozen_rms_norm"))
            relax_views(program)


def _drop_idle_casts(program: Program) -> None:
    """Widening leaves the model's own casts behind, from fp32 to fp32."""
    kind = device_of(program).type
    for node in program.nodes:
        if op_name(node) not in CASTS or not is_tensor(node) or not is_tensor(node.args[0]):
            continue
        source = node.all_input_nodes[0]
        copies = {"copy", "memory_format"} & node.kwargs.keys() or any(a is True for a in node.args)
        moves = kind != "cpu" and _may_move(node, source)
        if not copies and not moves and type_of(node).dtype == type_of(source).dtype:
            replace(node, source)


def _may_move(cast: fx.Node, source: fx.Node) -> bool:
    if "device" in cast.meta and "device" in source.meta:
        return bool(cast.meta["device"] != source.meta["device"])
    arguments = (*cast.args[1:], *cast.kwargs.values())
    return not all(isinstance(each, torch.dtype) for each in arguments)


def _kind_of_device(node: fx.Node, default: str) -> str:
    device = node.meta.get("device")
    return default if device is None or device.type == "meta" else device.type


def _operands(node: Any, name: str, count: int) -> Any:
    """The arguments of `node`, if it is that op and has no options. Otherwise as many Nones."""
    matches = op_name(node) == name and len(node.args) == count and not node.kwargs
    return node.args if matches and is_plain(node) else (None,) * count


def _either_order(node: Any, name: str) -> Iterator[tuple[Any, Any]]:
    first, second = _operands(node, name, 2)
    if first is not None:
        yield from ((first, second), (second, first))


def _pass_gradients(source: fx.Node, *steps: fx.Node) -> bool:
    """False if one of the steps from `source` ran under `no_grad`."""
    return all(type_of(step).requires_grad >= type_of(source).requires_grad for step in steps)


def _is_frozen(node: Any) -> bool:
    return is_tensor(node) and not type_of(node).requires_grad


class _Norm(NamedTuple):
    x: fx.Node
    epsilon: float
    weight: fx.Node | None = None


def _fuse_norm(node: fx.Node, kernel: str) -> _Fusion | None:
    norm = _torch_norm(node) if op_name(node) == "rms_norm" else _spelt_out_norm(node)
    if norm is None:
        return None
    return FrozenRmsNorm(kernel, norm.epsilon), (norm.x, norm.weight, type_of(node).dtype)


def _torch_norm(node: fx.Node) -> _Norm | None:
    x, shape = argument(node, 0, "input"), argument(node, 1, "normalized_shape")
    weight, epsilon = argument(node, 2, "weight"), argument(node, 3, "eps")
    if not is_plain(x) or not isinstance(shape, list | tuple) or len(shape) != 1:
        return None
    if epsilon is None and type_of(x).dtype == torch.float32:
        epsilon = torch.finfo(torch.float32).eps
    if not isinstance(epsilon, float) or not (weight is None or _is_frozen(weight)):
        return None
    return _Norm(x, epsilon, weight)


def _spelt_out_norm(node: fx.Node) -> _Norm | None:
    """`x * rsqrt(v)`, `x * v ** -0.5` or `x / sqrt(v)`, with `v = mean(x^2) + epsilon`."""
    roots: list[Any] = [(x, root, "rsqrt", -0.5) for x, root in _either_order(node, "mul")]
    roots.append((*_operands(node, "div", 2), "sqrt", 0.5))
    for x, root, name, power in roots:
        base, exponent = _operands(root, "pow", 2)
        shifted = base if exponent == power else _operands(root, name, 1)[0]
        for mean, epsilon in _either_order(shifted, "add"):
            is_norm = isinstance(epsilon, float) and is_plain(x) and _is_mean_square(mean, x)
            if is_norm and _pass_gradients(x, root):
                return _Norm(x, epsilon)
    return None


def _is_mean_square(node: Any, x: fx.Node) -> bool:
    if op_name(node) != "mean" or not is_plain(node) or argument(node, 2, "keepdim") is not True:
        return False
    square = argument(node, 0, "input")
    return (
        type_of(x).ndim > 0
        and is_last_dim(argument(node, 1, "dim"), x)
        and (
            _operands(square, "pow", 2) == (x, 2)
            or _operands(square, "mul", 2) == (x, x)
            or _operands(square, "square", 1) == (x,)
        )
    )


def _absorb_norm_weight(node: fx.Node, kernel: str) -> _Fusion | None:
    for norm, weight in _either_order(node, "mul"):
        x, own_weight, _ = _operands(norm, "frozen_rms_norm", 3)
        if x is None or own_weight is not None or len(norm.users) > 1 or not _is_frozen(weight):
            continue
        if type_of(weight).shape == type_of(x).shape[-1:] and _pass_gradients(x, norm):
            return norm.target, (x, _before_widening(weight), type_of(node).dtype)
    return None


def _before_widening(weight: fx.Node) -> fx.Node:
    """The norm widens its weight itself."""
    source, dtype = _operands(weight, "to", 2)
    return source if dtype == torch.float32 and is_plain(source) else weight


def _fuse_gate(node: fx.Node, kernel: str) -> _Fusion | None:
    for activated, up in _either_order(node, "mul"):
        activation = _activation_of(activated)
        if activation is None or len(activated.users) > 1:
            continue
        gate, shape = argument(activated, 0, "input"), type_of(node).shape
        fits = all(
            is_plain(each) and type_of(each).shape == shape for each in (gate, activated, up)
        )
        if fits and shape and _pass_gradients(gate, activated):
            return GatedActivation(kernel, activation), (gate, up)
    return None


def _activation_of(node: Any) -> str | None:
    if op_name(node) == "gelu" and node.kwargs.get("approximate") == "tanh":
        return "tanh_gelu"
    return "silu" if op_name(node) == "silu" else None


def _fuse_rotary(node: fx.Node, kernel: str) -> _Fusion | None:
    matches = (
        (x, cos, sin)
        for direct, crossed in _either_order(node, "add")
        for x, cos in _either_order(direct, "mul")
        for turned, sin in _either_order(crossed, "mul")
        if is_plain(x) and _is_half_turn(turned, x) and _pass_gradients(x, direct, crossed)
    )
    for x, cos, sin in matches:
        shape = type_of(x).shape
        fit = (
            is_plain(t) and _is_frozen(t) and type_of(t).shape[-1:] == shape[-1:]
            for t in (cos, sin)
        )
        if all(fit) and len(shape) == 4 and shape == type_of(node).shape:
            return Rotary(kernel), (x, cos, sin)
    return None


def _is_half_turn(node: Any, x: fx.Node) -> bool:
    """Whether it is `cat((-x2, x1), -1)`."""
    if op_name(node) != "cat" or not is_plain(node) or not is_last_dim(argument(node, 1, "dim"), x):
        return False
    parts = argument(node, 0, "tensors")
    if not isinstance(parts, list | tuple) or len(parts) != 2:
        return False
    (second,) = _operands(parts[0], "neg", 1)
    return (_which_half(second, x), _which_half(parts[1], x)) == (1, 0) and _pass_gradients(
        x, *parts
    )


def _which_half(node: Any, x: fx.Node) -> int | None:
    source, index = _operands(node, "getitem", 2)
    *leading, width = type_of(x).shape
    if source is None or not isinstance(width, int) or width % 2 or not width:
        return None
    if type_of(node).shape != (*leading, width // 2):
        return None
    if op_name(source) in ("chunk", "split") and source.args[0] is x and len(value_of(source)) == 2:
        return index if index in (0, 1) else None
    if source is not x or not isinstance(index, tuple) or not isinstance(index[-1], slice):
        return None
    if (
        any(each not in (Ellipsis, slice(None)) for each in index[:-1])
        or index[-1].step is not None
    ):
        return None
    return {None: 0, 0: 0, width // 2: 1}.get(value_of(index[-1].start))
