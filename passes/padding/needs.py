"""Which tokens of each value the loss can depend on, found from the loss backwards."""

from typing import Any, NamedTuple

import torch
from torch import fx

from lorapass.passes.analysis.dim_maps import op_behind, operands_of
from lorapass.passes.analysis.token_dims import (
    has_attention_tokens,
    has_leading_tokens,
    is_tokenwise,
)
from lorapass.passes.ir.operands import argument
from lorapass.passes.ir.ops import PURE, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of, types_in, value_of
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
    """The tokens of a value that are needed. `cause` is the op that first needed them all."""

    level: int
    cause: fx.Node | None = None


class Needs:
    """The `Need` of each value that comes from a linear, in `of`.

    A level below `ALL` also says that the value's token dims number the tokens as the loss does.
    `attentions` are those through which such a need has passed.
    """

    def __init__(self, program: Program, loss: Any) -> None:
        self.of: dict[fx.Node, Need] = {}
        self.attentions: list[fx.Node] = []
        self._tokens = type_of(loss.args[0]).rows
        self._after_linears: set[fx.Node] = set()
        for node in program.nodes:
            if is_linear(node) or self._after_linears.intersection(node.all_input_nodes):
                self._after_linears.add(node)
        for node in reversed(program.nodes):
            if node is loss:
                self._pass_on(node, Need(ALL), _by_row(loss.args[0], Need(LABELLED)))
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
        elif op_behind(node) is not node:
            self._through_item(node, need)
        elif is_tensor(node) and not self._may_fail_at_dead_tokens(node):
            for source in tensor_inputs(node):
                is_apart = is_tensor(source) and is_tokenwise(node, source)
                self._add(source, need if is_apart else Need(ALL, cause=node))
        else:
            self._pass_on(node, need, {})

    def _pass_on(self, node: fx.Node, need: Need, found: dict[fx.Node, Need]) -> None:
        """Give the node's inputs the needs in `found`. Of any other, it needs all tokens."""
        for source in node.all_input_nodes:
            self._add(source, found.get(source) or Need(ALL, cause=need.cause or node))

    def _add(self, node: fx.Node, need: Need) -> None:
        if need.level > self.of.setdefault(node, need).level:
            self.of[node] = need

    def _through_item(self, node: fx.Node, need: Need) -> None:
        group, operands = op_behind(node), operands_of(node)
        if is_linear(group):
            self._add(group, need)
        elif len(operands) == 1 and is_tokenwise(node, operands[0]):
            self._add(operands[0], need)
        else:
            self._add(group, Need(ALL, cause=group))

    def _through_linears(self, node: Any, need: Need) -> None:
        x = node.args[0]
        # Under sequence parallelism, one side is a shard.
        if self._tokens in (type_of(x).rows, value_of(node)[0].rows):
            self._pass_on(node, need, _by_row(x, need))
        else:
            self.of[node] = Need(ALL, cause=node)
            self._pass_on(node, need, {})

    def _through_attention(self, node: Any, need: Need) -> dict[fx.Node, Need]:
        query, *shared = (argument(node, i, n) for i, n in enumerate(("query", "key", "value")))
        types = [type_of(each) for each in (node, query, *shared)]
        if not all(map(has_attention_tokens, types)):
            return {}
        is_self_attention = len({(each.shape[0], each.shape[2]) for each in types}) == 1
        if not is_self_attention or not _hides_keys(node, self._after_linears):
            return {}
        self.attentions.append(node)
        return {query: need} | dict.fromkeys(shared, Need(SEEN))

    def _may_fail_at_dead_tokens(self, node: Any) -> bool:
        """Whether the zeros that linears give there could make a NaN, or an index out of range."""
        name = op_name(node)
        if name == "embedding":
            return True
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


def _by_row(x: fx.Node, need: Need) -> dict[fx.Node, Need]:
    """The need of an op that takes each row of `x` for a token."""
    return {x: need} if has_leading_tokens(type_of(x)) else {}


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
