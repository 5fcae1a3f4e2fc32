"""Lift bitsandbytes' 4-bit matmuls, as a PEFT model's graph has them."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorapass.passes.ir.edit import after, call, erase_unused
from lorapass.passes.ir.ops import applies_autograd_function
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import type_of
from lorapass.passes.pattern import ANY, Match, Pattern, capture, op, through
from lorapass.passes.rewrite import Rule, apply_rules
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.ops.linear.lifted import lifted_linear
from lorapass.runtime.ops.linear.site import Site
from lorapass.runtime.quant.bitsandbytes import JoinPacked, format_of


def _target_has(text: str) -> Pattern:
    """A node by its target's name: bitsandbytes is optional, so its ops are not declared."""
    return ANY.where(lambda node: isinstance(node, fx.Node) and text in str(node.target))


_GEMM = _target_has("bitsandbytes.gemm_4bit.default")
_DECODING = _target_has("dequantize_4bit")
_FUNCTION = capture("function", applies_autograd_function)
_RESULT = op("getitem", _FUNCTION, 0)
_VIEWED = through(op("view", ...), capture("source"))
# With dynamic sizes, its test for an empty input stays in the trace too.
_INCIDENTAL = op({"view", "_set_grad_enabled", "numel", "eq"}, ...)


@dataclass(frozen=True)
class LiftBitsandbytes:
    """Turns each 4-bit matmul into a `lifted_linear` on a bound weight.

    Each run copies the codes and scales into our format, so the model's tensors stay its own.
    """

    name = "lift-bitsandbytes"

    def apply(self, program: Program) -> None:
        lifted: set[fx.Node] = set()
        rules = [
            Rule(_GEMM, _lift_gemm, hazard=None),
            Rule(_RESULT, functools.partial(_lift_function, program, lifted), hazard=None),
        ]
        apply_rules(program, rules, self)
        erase_unused(program, also=lambda node: node in lifted or node.op == "get_attr")
        if any(str(node.target).startswith("bitsandbytes.") for node in program.nodes):
            reason = "some of its ops are not recognised, and run as they are (slower)"
            program.skip("bitsandbytes", self, reason)


def _lift_gemm(match: Match) -> fx.Node | None:
    return _lift(match.root, match.root, match.root.args, match.root.kwargs)


def _lift_function(program: Program, lifted: set[fx.Node], match: Match) -> fx.Node | None:
    """Lift `MatMul4Bit`, whose backward is that of any frozen linear. Add it to `lifted`."""
    function = match.function
    forward: Any
    backward: Any
    forward, backward = (program.module.get_submodule(half.target) for half in function.args[:2])
    calls = (node for node in forward.graph.nodes if node.op.startswith("call"))
    gemm, *others = [node for node in calls if not _INCIDENTAL.match(node)] or [None]
    if others or not _GEMM.match(gemm) or not any(map(_DECODING.match, backward.graph.nodes)):
        return None
    if not all(map(_RESULT.match, function.users)):
        return None
    outside = dict(zip(forward.graph.find_nodes(op="placeholder"), function.args[2:], strict=True))
    args, kwargs = fx.map_arg((gemm.args, gemm.kwargs), lambda node: outside[_unviewed(node)])
    lifted.add(function)
    return _lift(function, match.root, args, kwargs)


def _unviewed(node: Any) -> Any:
    return next(_VIEWED.matches(node)).source


def _lift(before: fx.Node, result: fx.Node, args: Any, kwargs: Any) -> fx.Node | None:
    """The linear that gives `result`, for these arguments of `gemm_4bit`."""
    x, codes, shape, absmax, block_size, quant = args
    small_scales, codes = kwargs.get("absmax_8bit"), _unviewed(codes)
    cls, has_sizes = format_of(quant), all(type(size) is int for size in (*shape, block_size))
    if codes.op != "placeholder" or cls is None or not has_sizes:
        return None
    format = cls(shape[0], shape[1], block_size, small_scales is not None)
    sections = (absmax, None, None)
    if small_scales is not None:
        sections = (small_scales, absmax, kwargs["absmax_offset"])
    # At the top, where siblings find it.
    is_input = all(section is None or section.op == "placeholder" for section in sections)
    place = after(codes) if is_input else before
    packed = TensorType(format.stored_shape, torch.uint8)
    stored = call(place, JoinPacked(format), (codes, *sections), packed)
    if is_input:
        stored.meta.pop("recompute", None)
    dtype = type_of(result).dtype
    arguments = (stored, None, None, None, Site(format).encode(), dtype, None)
    site_weight = torch.ops.lorapass.site_weight.default
    weight = call(before, site_weight, arguments, TensorType(tuple(shape), dtype))
    product = (x, weight, kwargs.get("bias"), False, dtype)
    return call(before, lifted_linear, product, type_of(result))
