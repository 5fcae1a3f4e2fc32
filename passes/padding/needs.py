"""Which tokens of each value can the loss depend on? Found from the loss backwards."""

from typing import Any, NamedTuple

import torch
from torch import fx

from lorapass.passes.ir.operands import argument
from lorapass.passes.ir.ops import PURE, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of, types_in, value_of
from lorapass.passes.padding.token_dims import Dims, dims_in_source, leading_dims, token_count
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.ops.linear.lora_linears import LoraLinears

# Each includes the one before: tokens with a label, those that they attend to at any depth, all.
LABELLED, SEEN, ALL = range(3)
# The operand that must not be 0.
_DIVISOR = {
    **dict.fromkeys(("rsqrt", "sqrt", "reciprocal", "log", "rdiv", "rtruediv", "pow"), 0),
    "div": 1,
}
_EPSILON_AT = {"layer_norm": 4, "rms_norm": 3, "normalize": 3}


class Need(NamedTuple):
    """`cause` is the op that first needed all tokens."""

    level: int
    dims: Dims = ()
    cause: fx.Node | None = None


class Needs:
    """`attentions` are those through which a need for only some tokens has passed."""

    def __init__(self, program: Program, loss: Any) -> None:
        self.of: dict[fx.Node, Need] = {}
        self.attentions: list[fx.Node] = []
        self._tokens = token_count(type_of(loss.args[0]))
        self._after_linears: set[fx.Node] = set()
        for node in program.nodes:
            if is_linear(node) or self._after_linears.intersection(node.all_input_nodes):
                self._after_linears.add(node)
        for node in reversed(program.nodes):
            if node is loss:
                x: Any = loss.args[0]
                self._pass_on(node, Need(ALL), {x: Need(LABELLED, leading_dims(type_of(x)))})
            elif node in self._after_linears and not _is_read_later(node):
                self._visit(node)

    def _visit(self, node: Any) -> None:
        has_effect = not node.users and op_name(node) not in PURE
        if has_effect or any(tensor_type.mutated for tensor_type in types_in(node)):
            self.of[node] = Need(ALL, cause=node)
        if (need := self.of.get(node)) is None:
            return
        if need.level == ALL:
            self._pass_on(node, need, {})
        elif is_linear(node):
            self._through_linears(node, need)
        elif op_name(node) == "attention":
            self._pass_on(node, need, self._through_attention(node, need))
        elif op_name(node) == "getitem" and isinstance(value_of(node.args[0]), tuple):
            self._through_item(node, need)
        elif is_tensor(node) and not self._may_divide_by_zero(node):
            self._through_op(node, type_of(node), need, tensor_inputs(node))
        else:
            self._pass_on(node, need, {})

    def _pass_on(self, node: fx.Node, need: Need, found: dict[fx.Node, Need]) -> None:
        for source in node.all_input_nodes:
            self._add(source, found.get(source) or Need(ALL, cause=need.cause or node), node)

    def _add(self, node: fx.Node, need: Need, reader: fx.Node) -> None:
        known = self.of.setdefault(node, need)
        if ALL not in (known.level, need.level) and known.dims != need.dims:
            need = Need(ALL, cause=reader)
        if need.level > known.level:
            self.of[node] = need

    def _through_op(self, op: Any, result: TensorType, need: Need, sources: list[fx.Node]) -> None:
        for source in sources:
            dims = dims_in_source(op, result, need.dims, source)
            self._add(source, Need(ALL, cause=op) if dims is None else Need(need.level, dims), op)

    def _through_item(self, node: Any, need: Need) -> None:
        group, index = node.args
        if is_linear(group):
            self._add(group, need, node)
        elif is_tensor(node) and op_name(group) in ("copy_to_region", "split", "chunk"):
            source = (
                group.args[index] if op_name(group) == "copy_to_region" else tensor_inputs(group)[0]
            )
            self._through_op(group, type_of(node), need, [source])
        else:
            self._add(group, Need(ALL, cause=group), node)

    def _through_linears(self, node: Any, need: Need) -> None:
        x, result = node.args[0], value_of(node)[0]
        has_all_tokens = self._tokens in (token_count(type_of(x)), token_count(result))
        if has_all_tokens and need.dims == leading_dims(result):
            self._pass_on(node, need, {x: Need(need.level, leading_dims(type_of(x)))})
        else:
            self.of[node] = Need(ALL, cause=node)
            self._pass_on(node, need, {})

    def _through_attention(self, node: Any, need: Need) -> dict[fx.Node, Need]:
        query, *shared = (argument(node, i, n) for i, n in enumerate(("query", "key", "value")))
        shape = type_of(node).shape
        if len(shape) != 4 or need.dims != tuple(dim for dim in (0, 2) if shape[dim] != 1):
            return {}
        grids = {type_of(each).shape[:-1][::2] for each in (node, query, *shared)}
        if len(grids) > 1 or not _hides_keys(node, self._after_linears):
            return {}
        self.attentions.append(node)
        return {query: need} | dict.fromkeys(shared, Need(SEEN, need.dims))

    def _may_divide_by_zero(self, node: Any) -> bool:
        """Linears may give zeros for the other tokens, and a NaN there would reach gradients."""
        name = op_name(node)
        if name == "frozen_rms_norm":
            return not node.target.epsilon
        if name in _EPSILON_AT:
            return argument(node, _EPSILON_AT[name], "eps") == 0
        if name not in _DIVISOR:
            return False
        if len(node.args) <= _DIVISOR[name] or node.kwargs:
            return True
        if name == "pow" and isinstance(node.args[1], int | float) and node.args[1] >= 1:
            return False
        divisor = node.args[_DIVISOR[name]]
        divisor = divisor.args[0] if op_name(divisor) == "sqrt" else divisor
        has_epsilon = op_name(divisor) in ("add", "clamp", "clamp_min") and any(
            isinstance(each, float) and each > 0
            for each in (*divisor.args[:2], divisor.kwargs.get("min"))
        )
        return divisor in self._after_linears and not has_epsilon


def is_linear(node: Any) -> bool:
    return isinstance(getattr(node, "target", None), LoraLinears)


def mask_of(attention: fx.Node) -> Any:
    """None for a causal one."""
    return argument(attention, 3, "attn_mask")


def _hides_keys(attention: Any, after_linears: set[fx.Node]) -> bool:
    if (mask := mask_of(attention)) is None:
        is_causal = getattr(attention.target, "is_causal", None)
        return (argument(attention, 5, "is_causal") if is_causal is None else is_causal) is True
    return type_of(mask).dtype == torch.bool and mask not in after_linears


def _is_read_later(node: fx.Node) -> bool:
    """Lazy logits. `LiveTokens` counts the tokens at which they are specified as labelled."""
    return op_name(node) == "deferred" and all(user.op == "output" for user in node.users)
