"""Put what a graph returns back on the way of the gradients, where hooks expect it."""

from dataclasses import dataclass
from typing import Any

from torch import fx

from lorapass.passes.ir import Program, after, call, is_tensor, type_of
from lorapass.passes.loss import HEAD
from lorapass.passes.parallel.lowering import entered
from lorapass.passes.vocabulary import op_name, write_targets
from lorapass.runtime.lazy_logits import Deferred, ThroughLogits
from lorapass.runtime.loss import HeadLoss
from lorapass.runtime.parallel.collectives import SplitTokens, TakeShard
from lorapass.runtime.rejoin import Rejoin
from lorapass.runtime.sharding import indices_in


@dataclass(frozen=True)
class RejoinResults:
    """Other passes return a rounded, gathered or lazy copy of a value, and go on without it."""

    name = "rejoin-results"

    def apply(self, program: Program) -> None:
        for result in program.output.all_input_nodes:
            if not is_tensor(result) or not type_of(result).requires_grad:
                continue
            if isinstance(result.target, Deferred):
                _rejoin_loss(program, result)
            for copy in _copies_up_to(result):
                if not (readers := set(copy.args[0].users) - {copy, program.output}):
                    continue
                if type_of(copy.args[0]).mutated and _is_written_later(copy.args[0]):
                    reason = "it is changed in place, so a hook on it misses later ops' gradients"
                    program.skip(copy.args[0].name, self, reason)
                else:
                    _rejoin(copy, readers)


def _rejoin_loss(program: Program, logits: fx.Node) -> None:
    for loss in program.nodes:
        if isinstance(loss.target, HeadLoss) and loss.meta[HEAD] == logits.meta[HEAD]:
            readers = set(loss.users)
            joined = _behind(loss, ThroughLogits(), (loss, logits), like=loss)
            loss.replace_all_uses_with(joined, readers.__contains__)


def _copies_up_to(result: Any) -> list[Any]:
    """The conversions that passes have put between a value and its return, first to last."""
    is_ours = "example_value" not in result.meta
    is_gather = op_name(result) in ("gather_tokens", "gather_features")
    if is_gather or (is_ours and op_name(result) == "to"):
        return [*_copies_up_to(result.args[0]), result]
    return []


def _is_written_later(value: fx.Node) -> bool:
    """By way of the ops that may give a view of it."""
    users = (user for user in value.users if is_tensor(user) or write_targets(user))
    return any(
        value in write_targets(user) or (type_of(user).mutated and _is_written_later(user))
        for user in users
    )


def _rejoin(copy: Any, readers: set[fx.Node]) -> None:
    """Let the `readers` of the value that was copied take it from the `copy`."""
    value = copy.args[0]
    if op_name(copy) == "to":
        rounded = _behind(value, "to", copy.args, like=copy)
        copy.replace_all_uses_with(rounded)
        copy.graph.erase_node(copy)
        again = _behind(rounded, Rejoin(), (value, rounded), like=value)
    elif op_name(copy) == "gather_tokens":
        again = _behind(copy, SplitTokens(copy.target.peers), (copy, copy.args[1]), like=value)
    else:
        sharding = copy.target.sharding
        (whole,) = entered(after(copy), sharding.peers, [copy])
        own = tuple(indices_in(sharding.own_ranges).tolist())
        take = TakeShard(type_of(copy).ndim - 1, sharding.features, own)
        again = _behind(whole, take, (whole,), like=value)
    value.replace_all_uses_with(again, lambda user: user in readers and again < user)


def _behind(node: fx.Node, target: Any, arguments: Any, like: fx.Node) -> fx.Node:
    """A call right after `node`, and in its recomputed region, with a result `like` another."""
    new = call(after(node), target, arguments, type_of(like).but())
    new.meta.pop("recompute", None)
    if "recompute" in node.meta:
        new.meta["recompute"] = node.meta["recompute"]
    return new
