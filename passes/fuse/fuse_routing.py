"""Let the experts' op gather its tokens and sum its results, so that neither is formed."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorapass.passes.analysis.aliasing import is_returned
from lorapass.passes.ir.edit import call, erase_unused, replace
from lorapass.passes.ir.operands import argument
from lorapass.passes.ir.ops import MODE_SWITCHES, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of
from lorapass.runtime.ops.linear.lora_experts import Routing


@dataclass(frozen=True)
class FuseRouting:
    """With `k` experts for each token, both would be `k` times the size of the residual stream."""

    name = "fuse-routing"

    def apply(self, program: Program) -> None:
        for node in program.nodes:
            if op_name(node) == "lifted_expert_linear" and _routing(node).ends is not None:
                _absorb_gather(node)
                _absorb_weighted_sum(node)
        erase_unused(program)


def _routing(node: Any) -> Routing:
    return Routing(*node.args[2])


def _absorb_gather(node: Any) -> None:
    """`matrix[indices]`."""
    gather = node.args[0]
    if op_name(gather) != "getitem" or not all(map(is_tensor, gather.args)) or is_returned(gather):
        return
    kinds = result, matrix, indices = type_of(gather), *map(type_of, gather.args)
    fits = (matrix.ndim, indices.ndim, indices.dtype) == (2, 1, torch.int64)
    if not fits or result.requires_grad != matrix.requires_grad or any(k.mutated for k in kinds):
        return
    x, sources = gather.args
    node.update_arg(0, x)
    node.update_arg(2, tuple(_routing(node)._replace(sources=sources)))
    # Where tokens are split, the router then shares the experts' all-gather.
    for user in list(x.users):
        if (
            op_name(user) in ("view", "reshape")
            and type_of(user) == type_of(x)
            and not is_returned(user)
        ):
            replace(user, x)


def _absorb_weighted_sum(node: Any) -> None:
    """`(empty_like(y).index_copy_(0, order, y).view(tokens, k, -1) * weights).sum(1)`."""
    if [op_name(user) for user in sorted(node.users)] != ["empty_like", "index_copy_"]:
        return
    steps: list[Any] = sorted(node.users)
    for names in (("view", "reshape"), ("mul",), ("sum",)):
        if len(steps[-1].users) != 1 or op_name(user := next(iter(steps[-1].users))) not in names:
            return
        steps.append(user)
    room, unsorted, by_token, product, total = steps
    slots = argument(unsorted, 2, "index")
    weights = next((each for each in product.args if each is not by_token), None)
    is_unsorting = unsorted.args == (room, 0, slots, node) and len(room.users) == 1
    if not is_unsorting or not _is_permutation(slots) or not is_tensor(weights):
        return
    shape = type_of(by_token).shape
    fits = shape[2:] == type_of(node).shape[1:] and type_of(weights).shape == (*shape[:2], 1)
    sums_choices = argument(total, 1, "dim") in (1, -2) and type_of(total).ndim == 2
    if fits and sums_choices and total.prev is product and _can_wait(node, total):
        x, stack, _, transposed, _ = node.args
        routing = tuple(_routing(node)._replace(slots=slots, weights=weights))
        arguments = (x, stack, routing, transposed, type_of(total).dtype)
        replace(total, call(total, node.target, arguments, type_of(total)))
        for step in (product, by_token, unsorted, room, node):
            node.graph.erase_node(step)


def _is_permutation(node: Any) -> bool:
    is_sorted = op_name(node) == "getitem" and (op_name(node.args[0]), node.args[1]) == ("sort", 1)
    return (is_sorted or op_name(node) == "argsort") and not type_of(node).mutated


def _can_wait(node: fx.Node, until: fx.Node) -> bool:
    """Whether `node` would give the same if it ran just before `until`."""
    if any(type_of(source).mutated for source in node.all_input_nodes):
        return False
    while node is not until and op_name(node) not in MODE_SWITCHES:
        node = node.next
    return node is until
