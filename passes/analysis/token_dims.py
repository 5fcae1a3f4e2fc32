"""Which dims of each tensor number its tokens: the analysis behind `TensorType.token_dims`.

Linears and attention fix them for their own operands and results. From there they spread through
each op that carries those dims, first to results and then to operands. A mark says where tokens
are, and not that an op leaves them apart: `is_tokenwise` says that.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from torch import fx

from lorapass.passes.analysis.dim_maps import dim_map, sources_of
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, tuple_item, type_of, value_of
from lorapass.runtime.core.tensor_type import Dims, TensorType
from lorapass.runtime.core.traits import Trait

_FIXING = Trait.ATTENTION | Trait.LINEAR | Trait.LIFTED_LINEAR
# The key in a node's `meta` for its call and its type, as the analysis last saw them.
_EXAMINED = "examined_for_tokens"


def mark_token_dims(program: Program) -> None:
    """Give token dims to the tensors that have none yet, such as those that a pass has inserted.

    It starts from the nodes that have changed since its last run, so it is cheap after a pass.
    """
    nodes = program.nodes
    if changed := [node for node in nodes if not _is_examined(node)]:
        _Marking(nodes, changed).run()


def is_tokenwise(node: fx.Node, operand: fx.Node) -> bool:
    """Whether each token of the tensor `node` depends on the same token of `operand` alone."""
    dims, operand_dims = type_of(node).token_dims, type_of(operand).token_dims
    if dims is None or operand_dims is None or (carried := dim_map(node, operand)) is None:
        return False
    return carried.to_operand(dims) == operand_dims


def has_leading_tokens(tensor_type: TensorType) -> bool:
    """Whether it is `[*tokens, features]`, so that a token is a row of its matrix."""
    return tensor_type.token_dims == tensor_type.leading_dims


def _attention_dims(tensor_type: TensorType) -> Dims:
    """Those of `[rows, heads, length, features]`."""
    return tuple(dim for dim in (0, 2) if tensor_type.shape[dim] != 1)


def _fixes_dims(node: fx.Node) -> bool:
    """Whether it is an attention, or a linear that takes each row for a token."""
    if has_trait(node, _FIXING):
        return not has_trait(node, Trait.EXPERTS)
    return op_name(node) == "linear"


def _dims_fixed_by(op: fx.Node, tensor_type: TensorType) -> Dims | None:
    """The token dims of a result of `op`, or of one of its `_operands_with_tokens`."""
    if has_trait(op, Trait.ATTENTION):
        return _attention_dims(tensor_type) if tensor_type.ndim == 4 else None
    return tensor_type.leading_dims


def _operands_with_tokens(op: fx.Node) -> list[fx.Node]:
    given = operands(op)
    return [given.query, given.key, given.value] if has_trait(op, Trait.ATTENTION) else [given.x]


def _is_examined(node: fx.Node) -> bool:
    """Passes replace a node's arguments and its type, and never change them in place."""
    if (examined := node.meta.get(_EXAMINED)) is None:
        return False
    target, args, kwargs, value = examined
    is_same_call = target is node.target and args is node.args and kwargs is node.kwargs
    return is_same_call and value is node.meta.get("value")


class _Marking:
    """One run of the analysis. It looks at the nodes that change, and at their readers."""

    def __init__(self, nodes: list[fx.Node], changed: list[fx.Node]) -> None:
        self._nodes = nodes
        self._affected: set[fx.Node] = set()
        for node in changed:
            self._affect(node)

    def run(self) -> None:
        fixing = list(filter(_fixes_dims, self._among(self._nodes)))
        for node in fixing:
            results = filter(tuple_item, node.users) if not is_tensor(node) else [node]
            for result in results:
                self._mark(result, _dims_fixed_by(node, type_of(result)))
        self._spread_to_results()
        for node in fixing:
            for operand in filter(_lacks_dims, _operands_with_tokens(node)):
                self._mark(operand, _dims_fixed_by(node, type_of(operand)))
        self._spread_to_operands()
        self._spread_to_results()
        for node in self._affected:
            node.meta[_EXAMINED] = node.target, node.args, node.kwargs, value_of(node)

    def _among(self, nodes: Iterable[fx.Node]) -> Iterator[fx.Node]:
        """The affected ones. That includes those that become so on the way."""
        return filter(self._affected.__contains__, nodes)

    def _affect(self, node: fx.Node) -> None:
        self._affected.update((node, *node.users))
        for user in node.users:
            if isinstance(value_of(user), tuple):
                self._affected.update(user.users)

    def _spread_to_results(self) -> None:
        for node in filter(_lacks_dims, self._among(self._nodes)):
            offered = (_carried_dims(node, operand) for operand in sources_of(node))
            # An operand with one value for each row, such as a gate, has only some of them.
            self._mark(node, max((d for d in offered if d is not None), key=len, default=None))

    def _spread_to_operands(self) -> None:
        for node in filter(is_tensor, self._among(reversed(self._nodes))):
            if (dims := type_of(node).token_dims) is None:
                continue
            for operand in filter(_lacks_dims, sources_of(node)):
                if carried := dim_map(node, operand):
                    self._mark(operand, carried.to_operand(dims))

    def _mark(self, node: fx.Node, dims: Dims | None) -> None:
        """Set a tensor's token dims, if they are known, also in the tuple whose item it is."""
        if dims is None:
            return
        if dims != type_of(node).token_dims:
            node.meta["value"] = dataclasses.replace(type_of(node), token_dims=dims)
            self._affect(node)
        if item := tuple_item(node):
            group, index = item
            items = list(value_of(group))
            if items[index].token_dims != dims:
                items[index] = dataclasses.replace(items[index], token_dims=dims)
                group.meta["value"] = tuple(items)
                self._affected.add(group)


def _carried_dims(node: fx.Node, operand: fx.Node) -> Dims | None:
    """The dims of `node` in which the token dims of its `operand` end up, if they get through."""
    if (dims := type_of(operand).token_dims) is None or (carried := dim_map(node, operand)) is None:
        return None
    return carried.to_result(dims)


def _lacks_dims(node: Any) -> bool:
    """Whether it is a tensor that may have tokens, and has no mark yet."""
    value = value_of(node)
    return isinstance(value, TensorType) and value.token_dims is None and not value.is_parameter
