"""What each linear of a canonical graph is for, judged by where its result goes."""

from dataclasses import dataclass, field

from torch import fx

from lorapass.passes.ir.operands import argument
from lorapass.passes.ir.ops import CASTS, LAYOUT, LIFTED, POINTWISE, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import tensor_inputs, types_in

_SCORING = CASTS | LAYOUT | POINTWISE | {"softmax", "log_softmax"}
_LOSSES = {"cross_entropy", "nll_loss"}
_CHOICES = {"topk", "sort", "argsort", "argmax", "max"}


@dataclass
class Usage:
    """How a graph uses one parameter."""

    # For each matmul on it, whether it stood as [in, out].
    layouts: set[bool] = field(default_factory=set)
    has_other_use: bool = False
    is_looked_up: bool = False
    feeds_loss: bool = False
    is_returned: bool = False
    routes: bool = False


@dataclass(frozen=True)
class Labelling:
    """The loss counts the labels under `key`, but for the first `shift` of each row.

    `mask` is the input by which the model itself drops labels, if it does.
    """

    key: str
    shift: int
    ignore_index: int
    mask: str | None = None


def parameter_usage(program: Program) -> dict[str, Usage]:
    """The usage of each parameter that the graph reads, by name."""
    feeds_matmul, picks = _nodes_before_a_matmul(program), _nodes_that_pick_experts(program)
    usages = {}
    for weight, name in program.names.items():
        usage = usages[name] = Usage()
        for user in weight.users:
            if op_name(user) == "embedding" and argument(user, 3, "max_norm") is None:
                usage.is_looked_up = True
                continue
            if op_name(user) not in LIFTED or user.args[1] is not weight:
                usage.has_other_use = True
                continue
            usage.layouts.add(bool(user.args[3]))
            ends = _readers_of_scores(user)
            usage.feeds_loss |= any(op_name(end) in _LOSSES for end in ends)
            usage.is_returned |= program.output in ends and user not in feeds_matmul
            usage.routes |= any(op_name(end) in _CHOICES and end in feeds_matmul for end in ends)
            # The choice may come from a table, or from detached scores.
            gathers = (end for end in ends if op_name(end) == "gather")
            usage.routes |= any(argument(end, 2, "index") in picks for end in gathers)
    return usages


def _nodes_that_pick_experts(program: Program) -> set[fx.Node]:
    """What the routing of a stack is computed from, back to the nearest linears."""
    picks: set[fx.Node] = set()
    for node in reversed(program.nodes):
        if op_name(node) == "lifted_expert_linear":
            fx.map_arg(node.args[2], picks.add)
        elif node in picks and op_name(node) not in LIFTED:
            picks.update(node.all_input_nodes)
    return picks


def _readers_of_scores(linear: fx.Node) -> set[fx.Node]:
    """The first ops that do more than rescale or reshape the linear's result."""
    scores, frontier, ends = {linear}, [linear], set()
    while frontier:
        for user in frontier.pop().users:
            mixes = any(s not in scores and _is_activation(s) for s in tensor_inputs(user))
            if op_name(user) not in _SCORING or mixes:
                ends.add(user)
            elif user not in scores:
                scores.add(user)
                frontier.append(user)
    return ends


def _is_activation(node: fx.Node) -> bool:
    """Anything but a vector or a scalar, such as a bias or a temperature."""
    return any(sum(size != 1 for size in tensor_type.shape) > 1 for tensor_type in types_in(node))


def _nodes_before_a_matmul(program: Program) -> set[fx.Node]:
    before: set[fx.Node] = set()
    for node in reversed(program.nodes):
        name = op_name(node)
        if node in before or name.endswith(("linear", "mm", "matmul", "einsum")):
            before.update(node.all_input_nodes)
    return before
