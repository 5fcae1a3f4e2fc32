"""Which dims of each tensor number its tokens: the analysis behind `TensorType.token_dims`.

Linears and attention fix them for their own operands and results. From there they spread through
each op that carries those dims, first to results and then to operands. A mark says where tokens
are, and not that an op leaves them apart: `is_tokenwise` says that.
"""

import dataclasses
from typing import Any

from torch import fx

from lorapass.passes.analysis.dim_maps import dim_map, op_behind, operands_of
from lorapass.passes.ir.operands import argument
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of, value_of
from lorapass.runtime.core.tensor_type import Dims, TensorType

_LINEARS = {"linear", "lifted_linear", "lora_linears"}


def mark_token_dims(program: Program) -> None:
    """Give token dims to the tensors that have none yet, such as those that a pass has inserted."""
    tensors = list(filter(is_tensor, program.graph.nodes))
    for node in tensors:
        if (dims := _dims_fixed_by(op_behind(node), type_of(node))) is not None:
            _mark(node, dims)
    _spread_to_results(tensors)
    for node in program.graph.nodes:
        for operand in _operands_with_tokens(node):
            if type_of(operand).token_dims is None:
                _mark(operand, _dims_fixed_by(node, type_of(operand)))
    _spread_to_operands(tensors)
    _spread_to_results(tensors)


def is_tokenwise(node: fx.Node, operand: fx.Node) -> bool:
    """Whether each token of the tensor `node` depends on the same token of `operand` alone."""
    dims, operand_dims = type_of(node).token_dims, type_of(operand).token_dims
    if dims is None or operand_dims is None or (carried := dim_map(node, operand)) is None:
        return False
    return carried.to_operand(dims) == operand_dims


def has_leading_tokens(tensor_type: TensorType) -> bool:
    """Whether it is `[*tokens, features]`, so that a token is a row of its matrix."""
    return tensor_type.token_dims == tensor_type.leading_dims


def has_attention_tokens(tensor_type: TensorType) -> bool:
    """Whether it is `[rows, heads, length, features]`."""
    return tensor_type.ndim == 4 and tensor_type.token_dims == _attention_dims(tensor_type)


def _attention_dims(tensor_type: TensorType) -> Dims:
    return tuple(dim for dim in (0, 2) if tensor_type.shape[dim] != 1)


def _dims_fixed_by(op: fx.Node, tensor_type: TensorType) -> Dims | None:
    """The token dims of a result of `op`, or of one of its `_operands_with_tokens`."""
    if (name := op_name(op)) in _LINEARS:
        return tensor_type.leading_dims
    return _attention_dims(tensor_type) if name == "attention" and tensor_type.ndim == 4 else None


def _operands_with_tokens(op: fx.Node) -> list[fx.Node]:
    if (name := op_name(op)) in _LINEARS:
        return [argument(op, 0, "input")]
    names = ("query", "key", "value") if name == "attention" else ()
    return [argument(op, index, name) for index, name in enumerate(names)]


def _spread_to_results(tensors: list[fx.Node]) -> None:
    for node in tensors:
        if type_of(node).token_dims is not None:
            continue
        for operand in operands_of(node):
            dims = type_of(operand).token_dims
            carried = None if dims is None else dim_map(node, operand)
            if dims is not None and carried and (found := carried.to_result(dims)) is not None:
                _mark(node, found)
                break


def _spread_to_operands(tensors: list[fx.Node]) -> None:
    for node in reversed(tensors):
        if (dims := type_of(node).token_dims) is None:
            continue
        for operand in operands_of(node):
            if type_of(operand).token_dims is None and (carried := dim_map(node, operand)):
                _mark(operand, carried.to_operand(dims))


def _mark(node: Any, dims: Dims | None) -> None:
    """Set a tensor's token dims, also in the tuple of which it is an item."""
    tensor_type = type_of(node)
    if dims == tensor_type.token_dims or tensor_type.is_parameter:
        return
    node.meta["value"] = dataclasses.replace(tensor_type, token_dims=dims)
    if (group := op_behind(node)) is not node:
        items, index = list(value_of(group)), node.args[1]
        items[index] = dataclasses.replace(items[index], token_dims=dims)
        group.meta["value"] = tuple(items)
