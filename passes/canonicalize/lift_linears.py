"""Lift every spelling of "input times weight" to one op."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from lorapass.passes.analysis.aliasing import is_returned
from lorapass.passes.ir.edit import call, erase_unused, replace
from lorapass.passes.ir.operands import argument
from lorapass.passes.ir.ops import CASTS, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of
from lorapass.runtime.quant.format import FLOAT_DTYPES


def lifted_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, dtype: torch.dtype
) -> Tensor:
    """`weight` is `[out, in]`, or `[in, out]` if `transposed`."""
    weight = (weight.T if transposed else weight).to(dtype)
    return F.linear(x.to(dtype), weight, None if bias is None else bias.to(dtype))


class _Product(NamedTuple):
    x: Any
    matrix: Any
    transposed: bool
    bias: Any = None


@dataclass(frozen=True)
class LiftLinears:
    """`linear`, `addmm`, `matmul` and `einsum` on a weight become `lifted_linear`.

    It absorbs transposes and casts of the weight, a bias added apart, and flattening around it.
    """

    name = "lift-linears"

    def apply(self, program: Program) -> None:
        for node in program.nodes:
            product = _as_product(node)
            if product is not None and (product := _on_weight(product)) is not None:
                _lift(node, product)
        erase_unused(program)


def _as_product(node: fx.Node) -> _Product | None:
    name = op_name(node)
    if name == "linear":
        x, weight = argument(node, 0, "input"), argument(node, 1, "weight")
        return _Product(x, weight, False, argument(node, 2, "bias"))
    if node.kwargs:
        return None
    if name in ("matmul", "mm"):
        return _Product(node.args[0], node.args[1], True)
    if name == "addmm":
        return _Product(node.args[1], node.args[2], True, node.args[0])
    if name == "einsum" and len(node.args) == 3 and isinstance(node.args[0], str):
        operands, _, result = node.args[0].replace(" ", "").partition("->")
        x, _, weight = operands.partition(",")
        inner, outer = x[-1:], result[-1:]
        if x[:-1] == result[:-1] and inner not in result and outer not in x:
            layouts = {outer + inner: False, inner + outer: True}
            if weight in layouts:
                return _Product(node.args[1], node.args[2], layouts[weight])
    return None


def _on_weight(product: _Product) -> _Product | None:
    """The same product on the weight itself, if its matrix is one."""
    matrix, transposed = product.matrix, product.transposed
    while is_tensor(matrix) and type_of(matrix).ndim == 2 and not type_of(matrix).mutated:
        name, tensor_type = op_name(matrix), type_of(matrix)
        if name == "site_weight" or tensor_type.is_parameter:
            outputs = tensor_type.shape[1 if transposed else 0]
            fits = product.bias is None or type_of(product.bias).shape == (outputs,)
            supported = tensor_type.dtype in FLOAT_DTYPES
            lifted = product._replace(matrix=matrix, transposed=transposed)
            return lifted if fits and supported else None
        if name in ("t", "T", "mT") or (name == "transpose" and _swaps(matrix)):
            transposed = not transposed
        elif name != "contiguous" and not (name in CASTS and tensor_type.dtype.is_floating_point):
            break
        matrix = matrix.args[0]
    return None


def _swaps(transpose: fx.Node) -> bool:
    return bool((argument(transpose, 1, "dim0") - argument(transpose, 2, "dim1")) % 2)


def _lift(node: fx.Node, product: _Product) -> None:
    x, bias, absorbed = product.x, product.bias, [node]
    if type_of(node).dtype == torch.float64:
        return
    if bias is None and (addition := _only_user(node, "add")) and _adds_bias(addition, node):
        bias = next(source for source in addition.all_input_nodes if source is not node)
        absorbed.append(addition)
    unflatten = _only_user(absorbed[-1], "view") or _only_user(absorbed[-1], "reshape")
    if unflatten and op_name(x) in ("view", "reshape") and not type_of(x).mutated:
        before, after = type_of(x.args[0]), type_of(unflatten)
        same_dtype = before.dtype == type_of(x).dtype and after.dtype == type_of(node).dtype
        only_flattens = before.shape == (*after.shape[:-1], type_of(x).shape[-1])
        if same_dtype and only_flattens and not is_returned(x):
            x = x.args[0]
            absorbed.append(unflatten)
    result = type_of(absorbed[-1])
    arguments = (x, product.matrix, bias, product.transposed, result.dtype)
    replace(absorbed.pop(), call(node, lifted_linear, arguments, result))
    for leftover in reversed(absorbed):
        node.graph.erase_node(leftover)


def _only_user(node: fx.Node, name: str) -> fx.Node | None:
    users = list(node.users)
    return users[0] if len(users) == 1 and op_name(users[0]) == name else None


def _adds_bias(addition: fx.Node, product: fx.Node) -> bool:
    others = [source for source in addition.all_input_nodes if source is not product]
    if addition.kwargs or len(others) != 1 or not is_tensor(others[0]):
        return False
    bias = type_of(others[0])
    return bias.is_parameter and not bias.mutated and bias.shape == type_of(product).shape[-1:]
