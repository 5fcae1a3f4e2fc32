"""Lift bitsandbytes' 4-bit matmuls, as a PEFT model's graph has them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorapass.passes.canonicalize.lift_linears import lifted_linear
from lorapass.passes.ir.edit import after, call, erase_unused, replace
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import type_of
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.ops.linear.site import Site
from lorapass.runtime.quant.bitsandbytes import JoinPacked
from lorapass.runtime.quant.format import WeightFormat

_GEMM = "bitsandbytes.gemm_4bit.default"


@dataclass(frozen=True)
class LiftBitsandbytes:
    """Each run copies the codes and scales into our format, so the model's tensors stay its own."""

    name = "lift-bitsandbytes"

    def apply(self, program: Program) -> None:
        for node in program.nodes:
            if str(node.target) == _GEMM:
                _lift(node, node, node.args, node.kwargs)
            elif (gemm := _gemm_inside(program, node)) is not None:
                for result in list(node.users):
                    _lift(node, result, *_arguments_outside(gemm, node))
                if not node.users:
                    program.graph.erase_node(node)
        erase_unused(program, also=lambda node: node.op == "get_attr")
        if any(str(node.target).startswith("bitsandbytes.") for node in program.nodes):
            program.skip(
                "bitsandbytes", self, "some of its ops are not recognised, and run as theirs"
            )


def _gemm_inside(program: Program, node: Any) -> fx.Node | None:
    """The matmul of `MatMul4Bit`, whose backward is that of any frozen linear."""
    if getattr(node.target, "__name__", "") != "autograd_function_apply":
        return None
    forward: Any = program.module.get_submodule(node.args[0].target)
    backward: Any = program.module.get_submodule(node.args[1].target)
    steps = [
        step
        for step in forward.graph.nodes
        if step.op.startswith("call") and op_name(step) not in ("view", "_set_grad_enabled")
    ]
    decodes = any("dequantize_4bit" in str(step.target) for step in backward.graph.nodes)
    unpacks = all(op_name(user) == "getitem" and user.args[1] == 0 for user in node.users)
    return steps[0] if decodes and unpacks and [str(s.target) for s in steps] == [_GEMM] else None


def _arguments_outside(gemm: fx.Node, function: fx.Node) -> Any:
    outside = dict(zip(gemm.graph.find_nodes(op="placeholder"), function.args[2:], strict=True))
    return fx.map_arg((gemm.args, gemm.kwargs), lambda node: outside[_unviewed(node)])


def _unviewed(node: Any) -> Any:
    return _unviewed(node.args[0]) if op_name(node) == "view" else node


def _lift(before: fx.Node, result: fx.Node, args: Any, kwargs: Any) -> None:
    x, codes, shape, absmax, block_size, quant = args
    small_scales, codes = kwargs.get("absmax_8bit"), _unviewed(codes)
    if codes.op != "placeholder" or not all(type(size) is int for size in (*shape, block_size)):
        return
    format = WeightFormat(quant, shape[0], shape[1], block_size, small_scales is not None)
    sections = (absmax, None, None)
    if small_scales is not None:
        sections = (small_scales, absmax, kwargs["absmax_offset"])
    # At the top, where siblings find it.
    is_input = all(section is None or section.op == "placeholder" for section in sections)
    kind = TensorType((format.sections.end,), torch.uint8)
    stored = call(
        after(codes) if is_input else before, JoinPacked(format), (codes, *sections), kind
    )
    if is_input:
        stored.meta.pop("recompute", None)
    dtype = type_of(result).dtype
    arguments = (stored, None, None, None, Site(format).encode(), dtype, None)
    site_weight = torch.ops.lorapass.site_weight.default
    weight = call(before, site_weight, arguments, TensorType(tuple(shape), dtype))
    linear = call(
        before, lifted_linear, (x, weight, kwargs.get("bias"), False, dtype), type_of(result)
    )
    replace(result, linear)
