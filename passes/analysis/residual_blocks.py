"""Residual blocks: the parts of a graph between the points where only one activation is live."""

import itertools

from torch import fx

from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of
from lorapass.runtime.core.traits import Trait

# A value that outlives this many linears, like an encoder's output, is no part of the stream.
_LONG_LIFE = 8


def segments(program: Program) -> list[list[fx.Node]]:
    """Runs of nodes that cover the graph. In a transformer: each attention and each MLP."""
    body = [node for node in program.nodes if node.op not in ("placeholder", "output")]
    live = {node for node in program.graph.find_nodes(op="placeholder") if _is_stream_input(node)}
    last_use = _last_uses(body, live)
    cuts, has_linear, open_modes = [0], False, 0
    for index, node in enumerate(body):
        live = {value for value in live | {node} if last_use.get(value, 0) > index}
        has_linear = has_linear or has_trait(node, Trait.LINEAR)
        open_modes = _open_modes_after(node, open_modes)
        if has_linear and not open_modes and live == {node} and is_tensor(node):
            cuts.append(index + 1)
            has_linear = False
    return [body[a:b] for a, b in itertools.pairwise([*cuts, len(body)]) if a < b]


def _is_stream_input(node: fx.Node) -> bool:
    if not is_tensor(node) or type_of(node).is_parameter:
        return False
    readers = (user for user in node.users if has_trait(user, Trait.LINEAR))
    return type_of(node).requires_grad or any(operands(reader).x is node for reader in readers)


def _last_uses(body: list[fx.Node], inputs: set[fx.Node]) -> dict[fx.Node, int]:
    """For each activation, the position of its last reader."""
    position = {node: index for index, node in enumerate(body)}
    linears_until = list(itertools.accumulate(has_trait(node, Trait.LINEAR) for node in body))
    activations = set(inputs)
    for node in body:
        starts_stream = has_trait(node, Trait.EMBEDDING | Trait.LINEAR)
        if starts_stream or activations.intersection(tensor_inputs(node)):
            activations.add(node)
    last_use = {}
    for node in activations if body else ():
        first = position.get(node, 0)
        last = max((position.get(user, first) for user in node.users), default=first)
        if linears_until[last] - linears_until[first] <= _LONG_LIFE:
            last_use[node] = last
    return last_use


def _open_modes_after(node: fx.Node, count: int) -> int:
    """How many `no_grad` and autocast blocks are open after the node, if `count` were before."""
    if not has_trait(node, Trait.MODE_SWITCH):
        return count
    name = op_name(node)
    opens = name.startswith("_enter") or (
        name == "_set_grad_enabled" and not operands(node).enabled
    )
    return count + 1 if opens else max(count - 1, 0)
