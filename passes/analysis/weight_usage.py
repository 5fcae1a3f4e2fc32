"""What each linear of a canonical graph is for, judged by where its result goes."""

from dataclasses import dataclass, field

from torch import fx

from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import tensor_inputs, types_in
from lorapass.runtime.core.traits import Trait

# They rescale or reshape scores, which stay scores.
_SCORING = Trait.CAST | Trait.MOVES_DATA | Trait.POINTWISE | Trait.SOFTMAX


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


def parameter_usage(program: Program) -> dict[str, Usage]:
    """The usage of each parameter that the graph reads, by name."""
    feeds_matmul, picks = _nodes_before_a_matmul(program), _nodes_that_pick_experts(program)
    usages = {}
    for weight, name in program.names.items():
        usage = usages[name] = Usage()
        for user in weight.users:
            if has_trait(user, Trait.EMBEDDING) and operands(user).max_norm is None:
                usage.is_looked_up = True
                continue
            if not has_trait(user, Trait.LIFTED_LINEAR) or operands(user).weight is not weight:
                usage.has_other_use = True
                continue
            usage.layouts.add(bool(operands(user).transposed))
            ends = _readers_of_scores(user)
            usage.feeds_loss |= any(has_trait(end, Trait.LOSS) for end in ends)
            usage.is_returned |= program.output in ends and user not in feeds_matmul
            usage.routes |= any(
                has_trait(end, Trait.SELECTS) and end in feeds_matmul for end in ends
            )
            # The choice may come from a table, or from detached scores.
            gathers = (end for end in ends if op_name(end) == "gather")
            usage.routes |= any(operands(end).index in picks for end in gathers)
    return usages


def _nodes_that_pick_experts(program: Program) -> set[fx.Node]:
    """What the routing of experts is computed from, back to the nearest linears."""
    picks: set[fx.Node] = set()
    for node in reversed(program.nodes):
        if has_trait(node, Trait.EXPERTS):
            fx.map_arg(operands(node).routing, picks.add)
        elif node in picks and not has_trait(node, Trait.LIFTED_LINEAR):
            picks.update(node.all_input_nodes)
    return picks


def _readers_of_scores(linear: fx.Node) -> set[fx.Node]:
    """The first ops that do more than rescale or reshape the linear's result."""
    scores, frontier, ends = {linear}, [linear], set()
    while frontier:
        for user in frontier.pop().users:
            mixes = any(s not in scores and _is_activation(s) for s in tensor_inputs(user))
            if not has_trait(user, _SCORING) or mixes:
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
        if node in before or has_trait(node, Trait.LIFTED_LINEAR | Trait.MATMUL | Trait.EINSUM):
            before.update(node.all_input_nodes)
    return before
