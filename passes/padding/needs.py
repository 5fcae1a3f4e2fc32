"""Which tokens of each value the loss can depend on, found from the loss backwards."""

from typing import Any, NamedTuple

import torch
from torch import fx

from lorapass.passes.analysis.dim_maps import op_behind, sources_of
from lorapass.passes.analysis.token_dims import (
    has_attention_tokens,
    has_leading_tokens,
    is_tokenwise,
)
from lorapass.passes.ir.operands import operands, signature_at
from lorapass.passes.ir.ops import has_trait, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of, types_in, value_of
from lorapass.passes.pattern import ANY, either_order, op, through
from lorapass.runtime.core.op import Op
from lorapass.runtime.core.traits import Trait

# Each includes the one before: tokens with a label, those that they attend to at any depth, all.
LABELLED, SEEN, ALL = range(3)
_EPSILON = ANY.where(lambda number: isinstance(number, float) and number > 0)
_NEVER_ZERO = through(
    op("sqrt", ANY),
    either_order("add", ANY, _EPSILON) | op({"clamp", "clamp_min"}, ANY, ..., min=_EPSILON),
)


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
        self._tokens = type_of(operands(loss).x).rows
        self._after_linears: set[fx.Node] = set()
        for node in program.nodes:
            if is_dense_linear(node) or self._after_linears.intersection(node.all_input_nodes):
                self._after_linears.add(node)
        for node in reversed(program.nodes):
            if node is loss:
                self._pass_on(node, Need(ALL), _by_row(operands(loss).x, Need(LABELLED)))
            elif node in self._after_linears and not _is_read_later(node):
                self._visit(node)

    def _visit(self, node: Any) -> None:
        has_effect = not node.users and not has_trait(node, Trait.PURE)
        if has_effect or any(tensor_type.mutated for tensor_type in types_in(node)):
            self.of[node] = Need(ALL, cause=node)
        if (need := self.of.get(node)) is None:
            return
        if need.level == ALL:
            self._pass_on(node, need, {})
        elif is_dense_linear(node):
            self._through_linears(node, need)
        elif has_trait(node, Trait.ATTENTION):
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
        group, sources = op_behind(node), sources_of(node)
        if is_dense_linear(group):
            self._add(group, need)
        elif len(sources) == 1 and is_tokenwise(node, sources[0]):
            self._add(sources[0], need)
        else:
            self._add(group, Need(ALL, cause=group))

    def _through_linears(self, node: Any, need: Need) -> None:
        x = operands(node).x
        # Under sequence parallelism, one side is a shard.
        if self._tokens in (type_of(x).rows, value_of(node)[0].rows):
            self._pass_on(node, need, _by_row(x, need))
        else:
            self.of[node] = Need(ALL, cause=node)
            self._pass_on(node, need, {})

    def _through_attention(self, node: Any, need: Need) -> dict[fx.Node, Need]:
        query, *shared = operands(node).query, operands(node).key, operands(node).value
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
        if not has_trait(node, Trait.DIVIDES):
            return not has_trait(node, Trait.FINITE) or has_trait(node, Trait.EMBEDDING)
        given = operands(node)
        if "eps" in signature_at(node):
            return given.eps == 0
        exponent = given.exponent if op_name(node) == "pow" else None
        if isinstance(exponent, int | float) and exponent >= 1:
            return False
        return given.divisor in self._after_linears and not _NEVER_ZERO.match(given.divisor)


def is_dense_linear(node: Any) -> bool:
    """Whether it is a lowered linear that all tokens pass through, as they do not an expert."""
    return has_trait(node, Trait.LINEAR) and not has_trait(node, Trait.EXPERTS)


def _by_row(x: fx.Node, need: Need) -> dict[fx.Node, Need]:
    """The need of an op that takes each row of `x` for a token."""
    return {x: need} if has_leading_tokens(type_of(x)) else {}


def _hides_keys(attention: Any, after_linears: set[fx.Node]) -> bool:
    """Whether it is causal or has a boolean mask, or its layout, which the batch alone decides."""
    if (mask := operands(attention).mask) is None:
        is_op = isinstance(attention.target, Op)
        return (attention.target if is_op else operands(attention)).is_causal is True
    is_boolean = not is_tensor(mask) or type_of(mask).dtype == torch.bool
    return is_boolean and mask not in after_linears


def _is_read_later(node: fx.Node) -> bool:
    """Whether it gives lazy logits. `LiveTokens` counts the tokens that they need as labelled."""
    return has_trait(node, Trait.LAZY) and all(user.op == "output" for user in node.users)
