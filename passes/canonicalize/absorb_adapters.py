"""Recognise a LoRA that a graph spells out, as PEFT's does, and move it into its base's op."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from lorapass.passes.analysis.aliasing import has_result_between
from lorapass.passes.ir.edit import call, erase_unused, item, replace
from lorapass.passes.ir.ops import CASTS, MODE_SWITCHES, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of
from lorapass.runtime.ops.linear.lora_linears import LoraLinears


class _LowRank(NamedTuple):
    x: fx.Node
    a: fx.Node
    b: fx.Node
    scale: float


@dataclass(frozen=True)
class AbsorbAdapters:
    """`linear(x, W) + linear(linear(x, A), B) * s`, with any casts between the steps."""

    name = "absorb-adapters"

    def apply(self, program: Program) -> None:
        switches = [node for node in program.nodes if op_name(node) in MODE_SWITCHES]
        node: Any
        for node in program.nodes:
            if op_name(node) != "add" or len(node.args) != 2 or node.kwargs:
                continue
            for left, right in (node.args, node.args[::-1]):
                base, adapter = _sole_linear(left), _low_rank(right)
                if base is None or adapter is None or base.args[1][0][2] is not None:
                    continue
                if op_name(adapter.x) == "dropout":
                    reason = "their dropout draws torch's masks, so they run beside their base's op"
                    program.skip("adapters", self, f"{reason} (slower)")
                elif _fits(base, adapter, node) and not any(base < s < node for s in switches):
                    _absorb(base, adapter, node)
                    break
        erase_unused(program, also=lambda node: isinstance(node.target, LoraLinears))
        if not program.skipped and any(map(_low_rank, program.nodes)):
            program.skip("adapters", self, "some are no plain LoRA, and run op by op (slower)")


def _before_casts(node: Any, sole: bool) -> Any:
    """With `sole`, None unless each step has one reader."""
    while is_tensor(node) and type_of(node).dtype.is_floating_point:
        if sole and len(node.users) != 1:
            return None
        is_copy = op_name(node) in CASTS or op_name(node) == "clone"
        device = node.meta.get("device")
        if not is_copy or node.args[0].meta.get("device", device) != device:
            return node
        node = node.args[0]
    return None


def _sole_linear(node: Any) -> Any:
    result = _before_casts(node, sole=True)
    is_linear = op_name(result) == "getitem" and type(result.args[0].target) is LoraLinears
    return result.args[0] if is_linear and not type_of(result).mutated else None


def _low_rank(node: Any) -> _LowRank | None:
    scaled = _before_casts(node, sole=True)
    if op_name(scaled) != "mul" or len(scaled.args) != 2:
        return None
    product, scale = sorted(scaled.args, key=lambda argument: isinstance(argument, int | float))
    up = _sole_linear(product) if isinstance(scale, int | float) else None
    down = up and _sole_linear(up.args[0])
    if up is None or down is None or not all(map(_is_bare, (down, up))):
        return None
    return _LowRank(
        _before_casts(down.args[0], sole=False), down.args[1][0][0], up.args[1][0][0], scale
    )


def _is_bare(linear: Any) -> bool:
    site, (_, *others) = linear.target.sites[0], linear.args[1][0]
    return not (site.format.is_quantized or site.transposed or any(others))


def _fits(base: Any, adapter: _LowRank, total: fx.Node) -> bool:
    format, x = base.target.sites[0].format, _before_casts(base.args[0], sole=False)
    is_whole = type_of(adapter.b).shape[0] == format.rows == type_of(total).shape[-1]
    if x is not adapter.x or not is_whole or type_of(x).mutated:
        return False
    return not has_result_between([x, *base.args[1][0], adapter.a, adapter.b], total)


def _absorb(base: Any, adapter: _LowRank, total: fx.Node) -> None:
    weight, bias, *_ = base.args[1][0]
    site = dataclasses.replace(base.target.sites[0], scale=float(adapter.scale))
    operands, result = (weight, bias, adapter.a, adapter.b, None), type_of(total)
    op = LoraLinears((site,), base.target.compute_dtype)
    replace(
        total, item(total, call(total, op, (adapter.x, [operands], [result.dtype]), (result,)), 0)
    )
