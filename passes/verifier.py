"""What must hold after every pass."""

from typing import Any

import torch
from torch import fx

from lorapass.errors import PassError
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.printer import format_node
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of, value_of
from lorapass.passes.tensor_parallel.layouts import LayoutError, check_layouts
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.ops.linear.lora_experts import LoraExperts
from lorapass.runtime.ops.linear.lora_linears import LoraLinears
from lorapass.runtime.ops.linear.site import Operands, Site
from lorapass.runtime.ops.loss.head_loss import HeadLoss


class Verifier:
    """Remembers what a program returns and trains, and holds each pass to it."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._results = _result_types(program)
        self._trained = _trained_inputs(program)

    def check(self, after: str) -> None:
        program = self._program
        try:
            program.graph.lint()
        except RuntimeError as error:
            raise PassError(f"after {after}: {error}") from None
        for node in program.nodes:
            if fault := _fault_of(node):
                raise PassError(f"after {after}: {fault}\n  {format_node(node)}")
        try:
            if not program.is_stage:
                check_layouts(program.graph)
        except LayoutError as error:
            raise PassError(f"after {after}: {error}\n  {format_node(error.node)}") from None
        if (results := _result_types(program)) != self._results:
            raise PassError(f"after {after}: the graph returns {results}, not {self._results}")
        if lost := self._trained - _trained_inputs(program):
            raise PassError(f"after {after}: {min(lost).name} no longer reaches any result")


def _result_types(program: Program) -> list[Any]:
    results: list[fx.Node] = []
    fx.map_arg(program.output.args, results.append)
    return [(type_of(r).shape, type_of(r).dtype) if is_tensor(r) else None for r in results]


def _trained_inputs(program: Program) -> set[fx.Node]:
    """The inputs that require a gradient and that a result requiring one depends on."""
    reached = set(program.output.all_input_nodes)
    for node in reversed(program.nodes):
        if node in reached and _may_carry_gradient(value_of(node)):
            reached.update(node.all_input_nodes)
    return {
        node
        for node in reached
        if node.op == "placeholder" and is_tensor(node) and type_of(node).requires_grad
    }


def _may_carry_gradient(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_may_carry_gradient, value))
    return isinstance(value, TensorType) and value.requires_grad


def _fault_of(node: Any) -> str | None:
    if isinstance(node.target, LoraLinears):
        return _linears_fault(node)
    if isinstance(node.target, LoraExperts):
        return _site_fault(node.target.site, node.args[0], Operands(*node.args[1][0]))
    if isinstance(node.target, HeadLoss):
        return _site_fault(node.target.site, node.args[0], Operands(*node.args[1]))
    if op_name(node) == "getitem" and isinstance(node.args[1], int):
        items = value_of(node.args[0])
        if isinstance(items, tuple) and isinstance(items[node.args[1]], TensorType):
            whole, part = items[node.args[1]], type_of(node)
            if (whole.shape, whole.dtype) != (part.shape, part.dtype):
                return "an item's type differs from its tuple's"
    return None


def _linears_fault(node: Any) -> str | None:
    x, operands, dtypes = node.args[:3]
    sites, results = node.target.sites, value_of(node)
    if not len(sites) == len(operands) == len(dtypes) == len(results):
        return "sites, operands, dtypes and results differ in number"
    for site, tensors, dtype, result in zip(sites, operands, dtypes, results, strict=True):
        if fault := _site_fault(site, x, Operands(*tensors)):
            return fault
        regroups = getattr(node.target, "splits_tokens", False)
        leading = (result if regroups else type_of(x)).shape[:-1]
        if (result.shape, result.dtype) != ((*leading, site.format.rows), dtype):
            return "a result's type does not follow from its site"
    return None


def _site_fault(site: Site, x: fx.Node, operands: Operands) -> str | None:
    format, weight = site.format, type_of(operands.weight)
    if isinstance(width := type_of(x).shape[-1], int) and width != format.cols:
        return f"the input has {width} features, and the weight {format.cols}"
    if format.is_quantized and (weight.shape, weight.dtype) != (
        (*site.leading, format.sections.end),
        torch.uint8,
    ):
        return "the stored weight is not of its format"
    whole = site.whole_format
    if operands.bias is not None and type_of(operands.bias).shape != (whole.rows,):
        return "the bias does not fit the weight"
    if (operands.a is None) != (operands.b is None):
        return "half of an adapter is missing"
    if operands.a is not None:
        (*leading, rank, cols), b_shape = type_of(operands.a).shape, type_of(operands.b).shape
        if (*leading, cols, b_shape) != (*site.leading, whole.cols, (*leading, whole.rows, rank)):
            return "the adapter does not fit the weight"
    return None
