"""Fuse norms, gated activations and rotary embeddings, found by what they compute."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from lorapass.passes.analysis import activations
from lorapass.passes.analysis.aliasing import depends_on_strides, has_result_between, stops_gradient
from lorapass.passes.analysis.kernel_operands import is_kernel_operand, is_last_dim, relax_views
from lorapass.passes.analysis.slices import features_of
from lorapass.passes.canonicalize.simplify import SAME_DTYPE_CAST
from lorapass.passes.fuse.spellings import rotations
from lorapass.passes.fuse.spellings.norms import RMS_NORM, SPELT_OUT_LAYER_NORM, is_frozen
from lorapass.passes.ir.edit import call, cast, erase_unused, replace
from lorapass.passes.ir.ops import has_trait, op_name
from lorapass.passes.ir.program import Pass, Program
from lorapass.passes.ir.values import (
    is_row_major,
    is_tensor,
    tensor_inputs,
    type_of,
)
from lorapass.passes.pattern import ANY, Match, capture, op
from lorapass.passes.rewrite import Rule, apply_rules
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.kernels.cpu.operations import Pairing
from lorapass.runtime.ops.pointwise import FrozenRmsNorm, GatedActivation, Rotary

_X = capture("x", is_tensor)
_WEIGHTED_NORM = (
    op(FrozenRmsNorm, _X, None, ANY).used_once().named("norm") * capture("weight", is_frozen)
).given(lambda match: type_of(match.weight).shape == type_of(match.x).shape[-1:])
_WIDENED = op("to", capture("source"), torch.float32)

_GATE = capture("gate", is_tensor)
_ACTIVATED = (
    op("silu", ..., x=_GATE).tagged("activation", "silu")
    | op("gelu", ..., x=_GATE, approximate="tanh").tagged("activation", "tanh_gelu")
).used_once()


def _is_elementwise_gate(match: Match) -> bool:
    shapes = {type_of(each).shape for each in (match.root, match.gate, match.up)}
    return len(shapes) == 1 and () not in shapes


_GATED = (_ACTIVATED * capture("up", is_tensor)).given(_is_elementwise_gate)

_TURNED = op(Rotary, _X, capture("cos"), capture("sin")).used_once().named("turned")
_REST = capture("rest", is_tensor)
_PARTLY_TURNED = (
    op("cat", ..., parts=[_TURNED, _REST], dim=capture("dim")).tagged("comes_first", True)
    | op("cat", ..., parts=[_REST, _TURNED], dim=capture("dim")).tagged("comes_first", False)
).given(lambda match: is_last_dim(match.dim, match.root))

# Steps that are not declared pure, and go with what they were steps of.
_ERASED_TOO = ("mean", "var", "view_as_complex", "view_as_real")


@dataclass(frozen=True)
class FusePointwise:
    """Replaces each RMS norm, gate and rotary embedding by one kernel, where the target has those.

    A layer norm or an activation that is written out becomes torch's own op for it. A matched
    step that something else reads stays in the graph for that reader.
    """

    name = "fuse-pointwise"

    def apply(self, program: Program) -> None:
        if not program.target.has_pointwise_kernels:
            return
        _drop_idle_casts(program)
        if apply_rules(program, _Fusions(program, self).rules(), self):
            erase_unused(program, also=lambda node: op_name(node) in _ERASED_TOO)
            relax_views(program)


@dataclass(frozen=True)
class _Fusions:
    """The rewrites for one program. Each declines what the target's kernels cannot read."""

    program: Program
    by: Pass
    written_out: activations.Activations = field(default_factory=activations.Activations)

    def rules(self) -> list[Rule]:
        rewrites = (
            (SPELT_OUT_LAYER_NORM, self._layer_norm),
            (RMS_NORM, self._norm),
            (_WEIGHTED_NORM, self._weighted_norm),
            (activations.LAST_STEP, self._activation),
            (_GATED, self._gate),
            (rotations.LAST_STEP, self._rotary),
            (_PARTLY_TURNED, self._partial_rotary),
        )
        return [Rule(pattern, rewrite, hazard=None) for pattern, rewrite in rewrites]

    def _layer_norm(self, match: Match) -> fx.Node | None:
        x = type_of(match.x)
        # A GPU's autocast gives torch's layer norm another dtype than the steps have.
        if x.dtype != torch.float32 or type(x.shape[-1]) is not int:
            return None
        return self._fused(match.root, F.layer_norm, match.x, x.shape[-1:], eps=match.epsilon)

    def _norm(self, match: Match) -> fx.Node | None:
        epsilon = torch.finfo(torch.float32).eps if match.epsilon is None else match.epsilon
        norm, root = FrozenRmsNorm(self.program.target.kernel, epsilon), match.root
        return self._fused(root, norm, match.x, match.get("weight"), type_of(root).dtype)

    def _weighted_norm(self, match: Match) -> fx.Node | None:
        root, norm = match.root, match.norm.target
        if not self._can_replace(root, norm, match.x, match.weight):
            return None
        # The norm widens its weight itself.
        widened = _WIDENED.match(match.weight)
        is_readable = widened and is_kernel_operand(widened.source, self.program.target)
        weight = widened.source if widened and is_readable else match.weight
        return call(root, norm, (match.x, weight, type_of(root).dtype), type_of(root))

    def _activation(self, match: Match) -> fx.Node | None:
        found = self.written_out.at(match.root)
        if found is None or type_of(found.x).dtype != type_of(match.root).dtype:
            return None
        return self._fused(match.root, found.function, found.x, **found.options)

    def _gate(self, match: Match) -> fx.Node | None:
        gate = GatedActivation(self.program.target.kernel, match.activation)
        return self._fused(match.root, gate, match.gate, match.up)

    def _rotary(self, match: Match) -> fx.Node | None:
        root, found = match.root, rotations.rotation_at(match.root)
        if found is None or not 1 < type_of(root).ndim <= 4:
            return None
        x, cos, sin, pairing, sign = found
        rotary = self._rotary_op(pairing, x)
        if rotary is None or type_of(root).dtype.is_complex:
            return None
        if not self._can_replace(root, rotary, x, cos, sin):
            return None
        if type_of(cos).dtype.is_complex:
            part_type = type_of(cos).but(dtype=torch.float32)
            cos, sin = (call(root, part, (cos,), part_type) for part in (torch.real, torch.imag))
        if sign < 0:
            sin = call(root, torch.neg, (sin,), type_of(sin).but())
        if rotary.pairing is None and type_of(cos).shape[-1] == pairing.pairs:
            if self.program.target.has_cpu_kernels:
                rotary = Rotary(rotary.kernel, pairing)
            else:
                cos, sin = _twice(root, cos), _twice(root, sin)
        return call(root, rotary, (cast(root, x, type_of(root).dtype), cos, sin), type_of(root))

    def _partial_rotary(self, match: Match) -> fx.Node | None:
        root, inner, rest = match.root, features_of(match.x), features_of(match.rest)
        if inner is None or rest is None or inner.source is not rest.source:
            return None
        x, order = inner.source, 1 if match.comes_first else -1
        first, second = (inner.indices, rest.indices)[::order]
        if [*first, *second] != [*range(type_of(x).shape[-1])] or inner.indices.step != 1:
            return None
        rotary = match.turned.target
        if rest.indices:
            pairing = rotary.pairing or Pairing(0, len(inner.indices) // 2)
            rotary = self._rotary_op(pairing._replace(start=pairing.start + inner.indices.start), x)
        if rotary is None or type_of(x).dtype != type_of(root).dtype:
            return None
        return self._fused(root, rotary, x, match.cos, match.sin)

    def _rotary_op(self, pairing: Pairing, x: fx.Node) -> Rotary | None:
        """Triton only turns the two halves of all features."""
        target = self.program.target
        if pairing == Pairing(0, pairing.pairs) and 2 * pairing.pairs == type_of(x).shape[-1]:
            return Rotary(target.kernel)
        return Rotary(target.kernel, pairing) if target.has_cpu_kernels else None

    def _fused(
        self, root: fx.Node, fused: Callable[..., Any], *arguments: Any, **options: Any
    ) -> fx.Node | None:
        if not self._can_replace(root, fused, *filter(is_tensor, arguments)):
            return None
        return call(root, fused, arguments, type_of(root), options)

    def _can_replace(self, root: fx.Node, fused: Callable[..., Any], *inputs: fx.Node) -> bool:
        """Whether one op gives the gradients of the steps from `inputs` to `root`, and can run.

        A step that the graph returns is reported.
        """
        steps = _steps_between(inputs, root)
        is_readable = all(self._can_read(fused, node) for node in (*inputs, *steps))
        if not is_readable or any(map(stops_gradient, steps)):
            return False
        if _needs_its_strides(root):
            reason = "it runs op by op, as a later write in place depends on its strides"
            self.program.skip(fused.__name__, self.by, reason)
            return False
        if is_returned := has_result_between(inputs, root):
            reason = "it runs op by op, as one of them is returned"
            self.program.skip(fused.__name__, self.by, reason)
        return not is_returned

    def _can_read(self, fused: Callable[..., Any], node: fx.Node) -> bool:
        if not is_tensor(node):  # The tuple of a split.
            return True
        if isinstance(fused, Rotary) and type_of(node).dtype == torch.complex64:
            return not type_of(node).mutated
        return is_kernel_operand(node, self.program.target)


def _steps_between(inputs: Sequence[fx.Node], last: fx.Node) -> set[fx.Node]:
    steps, waiting = set(), [last]
    while waiting:
        if (node := waiting.pop()) not in steps and node not in inputs:
            steps.add(node)
            waiting += tensor_inputs(node)
    return steps


def _needs_its_strides(node: fx.Node) -> bool:
    """Whether it is permuted in memory, and a write goes through a reshape that follows from it.

    A kernel's result is not, so that reshape might copy.
    """
    example = node.meta.get("example_value")
    seen = set[fx.Node]()
    waiting = [] if example is None or is_row_major(example) else [node]
    while waiting:
        for user in waiting.pop().users:
            if user not in seen and has_trait(user, Trait.ELEMENTWISE | Trait.MOVES_DATA):
                seen.add(user)
                waiting.append(user)
    return any(depends_on_strides(each) and type_of(each).mutated for each in seen)


def _twice(before: fx.Node, table: fx.Node) -> fx.Node:
    *leading, width = type_of(table).shape
    doubled = type_of(table).but(shape=(*leading, 2 * width))
    return call(before, torch.cat, ([table, table], -1), doubled)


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
