"""Recognise a LoRA that a graph spells out, as PEFT's does, and move it into its base's op."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

from torch import fx

from lorapass.passes.analysis.aliasing import can_bypass, has_result_between
from lorapass.passes.ir.edit import call, erase_unused, item
from lorapass.passes.ir.operands import sites_of
from lorapass.passes.ir.ops import has_trait
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of
from lorapass.passes.pattern import (
    ANY,
    Match,
    Pattern,
    capture,
    op,
    switches_mode,
    through,
)
from lorapass.passes.rewrite import Rule, apply_rules
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.ops.linear.lora_linears import LoraLinears
from lorapass.runtime.ops.linear.site import Operands


def _is_float(node: Any) -> bool:
    return is_tensor(node) and type_of(node).dtype.is_floating_point


def _stays_on_its_device(match: Match) -> bool:
    device = match.root.meta.get("device")
    return bool(match.source.meta.get("device", device) == device)


_COPY = (
    (op(Trait.CAST, capture("source"), ...) | op("clone", capture("source"), ...))
    .where(_is_float, can_bypass)
    .given(_stays_on_its_device)
)


def _input(name: str) -> Pattern:
    """Any tensor, as it was before its casts."""
    return through(_COPY, capture(name, _is_float, lambda node: not _COPY.match(node)))


def _read_once(value: Pattern) -> Pattern:
    """`value` or a cast of it, where each step has one reader."""
    return through(_COPY.used_once(), value.used_once())


def _linear(name: str, x: Pattern, *predicates: Any) -> Pattern:
    group = op(LoraLinears, ..., x=x).where(lambda n: type(n.target) is LoraLinears, *predicates)
    result = op("getitem", group.named(name), ANY)
    return _read_once(result.where(lambda node: not type_of(node).mutated))


def _operands(linear: fx.Node) -> Operands:
    return sites_of(linear)[0][1]


def _is_bare(linear: fx.Node) -> bool:
    """Whether it multiplies by a plain `[out, in]` matrix, and does no more."""
    site, (_, *others) = sites_of(linear)[0]
    return not (site.format.is_quantized or site.transposed or any(others))


_DOWN = _linear("down", _input("adapter_input"), _is_bare)
_SCALE = capture("scale", lambda scale: isinstance(scale, int | float))
_LOW_RANK = _read_once(_linear("up", _DOWN, _is_bare) * _SCALE)
_LORA = _linear("base", _input("x"), lambda linear: _operands(linear).a is None) + _LOW_RANK


@dataclass(frozen=True)
class AbsorbAdapters:
    """Makes one op of `linear(x, W) + linear(linear(x, A), B) * s`, with any casts in between."""

    name = "absorb-adapters"

    def apply(self, program: Program) -> None:
        absorb = functools.partial(self._absorb, program)
        apply_rules(program, [Rule(_LORA, absorb, hazard=None)], self)
        erase_unused(program, also=lambda node: isinstance(node.target, LoraLinears))
        is_reported = any(skip.by == self.name for skip in program.skipped)
        if not is_reported and any(map(_LOW_RANK.match, program.nodes)):
            program.skip("adapters", self, "some are no plain LoRA, and run op by op (slower)")

    def _absorb(self, program: Program, match: Match) -> fx.Node | None:
        if has_trait(match.adapter_input, Trait.DROPOUT):
            reason = "their dropout draws torch's masks, so they run beside their base's op"
            program.skip("adapters", self, f"{reason} (slower)")
            return None
        total, result, (site, base) = match.root, type_of(match.root), sites_of(match.base)[0]
        a, b = _operands(match.down).weight, _operands(match.up).weight
        is_whole = type_of(b).shape[0] == site.format.rows == result.shape[-1]
        if match.x is not match.adapter_input or not is_whole or type_of(match.x).mutated:
            return None
        if base.bias is not None and type_of(base.bias).mutated:
            return None
        first = min(match.base, match.down)
        if has_result_between([match.x, *base, a, b], total) or switches_mode(first, total):
            return None
        site = dataclasses.replace(site, scale=float(match.scale))
        linear = LoraLinears((site,), match.base.target.compute_dtype)
        arguments = (match.x, [tuple(Operands(base.weight, base.bias, a, b))], [result.dtype])
        return item(total, call(total, linear, arguments, (result,)), 0)
