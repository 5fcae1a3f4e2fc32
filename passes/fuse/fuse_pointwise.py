"""Fuse RMS norms, gated activations and rotary embeddings, found by what they compute."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorapass.passes.analysis.aliasing import has_result_between
from lorapass.passes.analysis.kernel_operands import is_kernel_operand, is_last_dim, relax_views
from lorapass.passes.canonicalize.simplify import SAME_DTYPE_CAST
from lorapass.passes.ir.edit import call, cast, erase_unused, replace
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.program import Pass, Program
from lorapass.passes.ir.values import is_tensor, type_of, value_of
from lorapass.passes.pattern import ANY, Match, Pattern, capture, one_of, op
from lorapass.passes.rewrite import Rule, apply_rules
from lorapass.runtime.core.op import Op
from lorapass.runtime.ops.pointwise import FrozenRmsNorm, GatedActivation, Rotary


def _is_frozen(node: Any) -> bool:
    return is_tensor(node) and not type_of(node).requires_grad


def _pass_gradients(source: fx.Node, *steps: fx.Node) -> bool:
    """False if one of the steps from `source` ran under `no_grad`."""
    return all(type_of(step).requires_grad >= type_of(source).requires_grad for step in steps)


_X = capture("x", is_tensor)
_WEIGHT = capture("weight", _is_frozen)
_EPSILON = capture("epsilon", lambda epsilon: isinstance(epsilon, float))

_TORCH_NORM = op(
    "rms_norm",
    ...,
    x=_X,
    normalized_shape=[ANY],
    weight=None | _WEIGHT,
    eps=_EPSILON | one_of(None).named("epsilon"),
).given(lambda match: match.epsilon is not None or type_of(match.x).dtype == torch.float32)

_SQUARE = _X**2 | _X * _X | op("square", _X)
_MEAN_SQUARE = op("mean", ..., x=_SQUARE, dim=capture("dim"), keepdim=True).given(
    lambda match: type_of(match.x).ndim > 0 and is_last_dim(match.dim, match.x)
)
_VARIANCE = _MEAN_SQUARE + _EPSILON
_SPELT_OUT_NORM = (
    _X * (op("rsqrt", _VARIANCE) | _VARIANCE**-0.5).named("factor")
    | _X / (op("sqrt", _VARIANCE) | _VARIANCE**0.5).named("factor")
).given(lambda match: _pass_gradients(match.x, match.factor))

_WEIGHTED_NORM = (op(FrozenRmsNorm, _X, None, ANY).used_once().named("norm") * _WEIGHT).given(
    lambda match: (
        type_of(match.weight).shape == type_of(match.x).shape[-1:]
        and _pass_gradients(match.x, match.norm)
    )
)
_WIDENED = op("to", capture("source"), torch.float32)

_GATE = capture("gate", is_tensor)
_ACTIVATED = (
    op("silu", ..., x=_GATE).tagged("activation", "silu")
    | op("gelu", ..., x=_GATE, approximate="tanh").tagged("activation", "tanh_gelu")
).used_once()


def _is_elementwise_gate(match: Match) -> bool:
    shapes = {type_of(each).shape for each in (match.root, match.gate, match.up)}
    return len(shapes) == 1 and () not in shapes and _pass_gradients(match.gate, match.activated)


_GATED = (_ACTIVATED.named("activated") * capture("up", is_tensor)).given(_is_elementwise_gate)


def _half(which: int) -> Pattern:
    """The first or the second half of the last dim of `x`."""

    def is_sliced_there(match: Match) -> bool:
        *leading, last = match.captures[f"index{which}"]
        if not isinstance(last, slice) or last.step is not None:
            return False
        starts = (type_of(match.x).shape[-1] // 2,) if which else (None, 0)
        return value_of(last.start) in starts and all(i in (..., slice(None)) for i in leading)

    def has_half_the_width(match: Match) -> bool:
        *leading, width = type_of(match.x).shape
        return type_of(match.captures[f"half{which}"]).shape == (*leading, width // 2)

    halves = op({"chunk", "split"}, _X, ...).where(lambda parts: len(value_of(parts)) == 2)
    index = capture(f"index{which}", lambda index: isinstance(index, tuple) and index)
    half = op("getitem", halves, which) | op("getitem", _X, index).given(is_sliced_there)
    return half.named(f"half{which}").given(has_half_the_width)


def _has_even_heads(node: Any) -> bool:
    """Whether it is 4-D, with a known and even size in its last dim."""
    width = type_of(node).shape[-1] if type_of(node).ndim == 4 else None
    return isinstance(width, int) and width > 0 and width % 2 == 0


def _is_rotation(match: Match) -> bool:
    shape = type_of(match.x).shape
    steps = (match.direct, match.crossed, match.negated, match.half0)
    return (
        is_last_dim(match.dim, match.x)
        and type_of(match.root).shape == shape
        and all(type_of(table).shape[-1:] == shape[-1:] for table in (match.cos, match.sin))
        and _pass_gradients(match.x, *steps)
    )


_HALF_TURN = op("cat", ..., parts=[(-_half(1)).named("negated"), _half(0)], dim=capture("dim"))
_ROTARY = (
    (_X.where(_has_even_heads) * capture("cos", _is_frozen)).named("direct")
    + (_HALF_TURN * capture("sin", _is_frozen)).named("crossed")
).given(_is_rotation)


@dataclass(frozen=True)
class FusePointwise:
    """Replaces each norm, gate and rotary embedding by one kernel, where the target has those.

    A matched step that something else reads stays in the graph for that reader.
    """

    name = "fuse-pointwise"

    def apply(self, program: Program) -> None:
        if not program.target.has_pointwise_kernels:
            return
        _drop_idle_casts(program)
        if apply_rules(program, _Fusions(program, self).rules(), self):
            erase_unused(program, also=lambda node: op_name(node) == "mean")
            relax_views(program)


@dataclass(frozen=True)
class _Fusions:
    """The rewrites for one program. Each declines what the target's kernels cannot read."""

    program: Program
    by: Pass

    def rules(self) -> list[Rule]:
        rewrites = (
            (_TORCH_NORM | _SPELT_OUT_NORM, self._norm),
            (_WEIGHTED_NORM, self._weighted_norm),
            (_GATED, self._gate),
            (_ROTARY, self._rotary),
        )
        return [Rule(pattern, rewrite, hazard=None) for pattern, rewrite in rewrites]

    def _norm(self, match: Match) -> fx.Node | None:
        epsilon = torch.finfo(torch.float32).eps if match.epsilon is None else match.epsilon
        norm = FrozenRmsNorm(self.program.target.kernel, epsilon)
        arguments = (match.x, match.get("weight"), type_of(match.root).dtype)
        return self._fused(match, norm, arguments) if self._can_read(match, match.x) else None

    def _weighted_norm(self, match: Match) -> fx.Node | None:
        # The norm widens its weight itself.
        widened = _WIDENED.match(match.weight)
        weight = widened.source if widened and self._can_read(widened, widened.source) else None
        arguments = (match.x, weight or match.weight, type_of(match.root).dtype)
        return self._fused(match, match.norm.target, arguments) if self._can_read(match) else None

    def _gate(self, match: Match) -> fx.Node | None:
        gate = GatedActivation(self.program.target.kernel, match.activation)
        arguments = (match.gate, match.up)
        return self._fused(match, gate, arguments) if self._can_read(match, *arguments) else None

    def _rotary(self, match: Match) -> fx.Node | None:
        rotary, root = Rotary(self.program.target.kernel), match.root
        x, *tables = arguments = (match.x, match.cos, match.sin)
        if not self._can_read(match, *arguments) or self._is_returned(match, rotary, arguments):
            return None
        return call(root, rotary, (cast(root, x, type_of(root).dtype), *tables), type_of(root))

    def _can_read(self, match: Match, *inputs: fx.Node) -> bool:
        tensors = (*filter(is_tensor, match.steps), *inputs)
        return all(is_kernel_operand(tensor, self.program.target) for tensor in tensors)

    def _fused(self, match: Match, fused: Op, arguments: tuple[Any, ...]) -> fx.Node | None:
        if self._is_returned(match, fused, arguments):
            return None
        return call(match.root, fused, arguments, type_of(match.root))

    def _is_returned(self, match: Match, fused: Op, arguments: tuple[Any, ...]) -> bool:
        """Whether the graph returns one of the steps, which is then reported."""
        if is_returned := has_result_between(arguments, match.root):
            reason = "it runs op by op, as one of them is returned"
            self.program.skip(fused.__name__, self.by, reason)
        return is_returned


def _drop_idle_casts(program: Program) -> None:
    """Erase the model's own casts that widening has left, from fp32 to fp32."""
    for node in program.nodes:
        match = SAME_DTYPE_CAST.match(node)
        if match and (program.target.device == "cpu" or not _may_move(node, match.x)):
            replace(node, match.x)


def _may_move(cast: fx.Node, source: fx.Node) -> bool:
    """Whether a cast may also change the device. Only traced nodes know theirs."""
    if "device" in cast.meta and "device" in source.meta:
        return bool(cast.meta["device"] != source.meta["device"])
    arguments = (*cast.args[1:], *cast.kwargs.values())
    return not all(isinstance(each, torch.dtype) for each in arguments)
