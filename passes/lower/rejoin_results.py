"""Put what a graph returns back on the way of the gradients, where hooks expect it."""

from dataclasses import dataclass
from typing import Any

from torch import fx

from lorapass.passes.analysis.aliasing import end_of_no_grad, is_inserted_copy, writes_to
from lorapass.passes.fuse.fuse_loss import HEAD
from lorapass.passes.graph_builder import entered
from lorapass.passes.ir.edit import after, call, replace
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, type_of
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.lowering.linears import take_own_features
from lorapass.runtime.ops.collectives import GatherTokens, SplitTokens
from lorapass.runtime.ops.loss.lazy_logits import ThroughLogits
from lorapass.runtime.ops.rejoin import Rejoin


@dataclass(frozen=True)
class RejoinResults:
    """Lets the later readers of a returned value take it from what the caller gets.

    Other passes return a rounded, gathered or lazy copy of a value, and go on without it.
    """

    name = "rejoin-results"

    def apply(self, program: Program) -> None:
        for result in program.output.all_input_nodes:
            if not is_tensor(result) or not type_of(result).requires_grad:
                continue
            if has_trait(result, Trait.LAZY):
                _rejoin_loss(program, result)
            for copy in _copies_up_to(result):
                if set(operands(copy).x.users) - {copy, program.output}:
                    _rejoin(program, copy)


def _rejoin_loss(program: Program, logits: fx.Node) -> None:
    """Give each fused loss of these lazy `logits` a way for its gradient through them."""
    for loss in program.nodes:
        if has_trait(loss, Trait.FUSED_LOSS) and loss.meta[HEAD] == logits.meta[HEAD]:
            readers = set(loss.users)
            joined = _behind(loss, ThroughLogits(), (loss, logits), like=loss)
            loss.replace_all_uses_with(joined, readers.__contains__)


def _copies_up_to(result: Any) -> list[Any]:
    """The conversions that passes have put between a value and its return, first to last."""
    if is_inserted_copy(result):
        return [*_copies_up_to(operands(result).x), result]
    return []


def _rejoin(program: Program, copy: Any) -> None:
    """Let the later readers of the value that was copied take it from the `copy`."""
    value = operands(copy).x
    writes = writes_to(value)
    # An op in place returns the tensor that it was given.
    names = [value, *(each for each in writes if each.args[:1] == (value,) and is_tensor(each))]
    readers = {user for name in names for user in name.users} - {copy, program.output}
    if has_trait(copy, Trait.CAST):
        last = max([value, *writes])
        while writes and (end := end_of_no_grad(last, program.output)):
            last = end
        rounded = _behind(last, "to", copy.args, like=copy)
        replace(copy, rounded)
        again = _behind(rounded, Rejoin(), (value, rounded), like=value)
    elif isinstance(copy.target, GatherTokens):
        split = SplitTokens(copy.target.tp_group)
        again = _behind(copy, split, (copy, operands(copy).leading), like=value)
    else:
        sharding = copy.target.sharding
        (whole,) = entered(after(copy), sharding.tp_group, [copy])
        take = take_own_features(sharding, type_of(copy).ndim)
        again = _behind(whole, take, (whole,), like=value)
    for name in names:
        name.replace_all_uses_with(again, lambda user: user in readers and again < user)


def _behind(node: fx.Node, target: Any, arguments: Any, like: fx.Node) -> fx.Node:
    """A call right after `node`, and in its recomputed region, with a result `like` another."""
    new = call(after(node), target, arguments, type_of(like).but())
    new.meta.pop("recompute", None)
    if "recompute" in node.meta:
        new.meta["recompute"] = node.meta["recompute"]
    return new
