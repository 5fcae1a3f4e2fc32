"""Who else can see a value: through views, writes in place, or the graph's results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait, op_name, switches_gradients, write_targets
from lorapass.passes.ir.values import needs_gradient, tensor_inputs, type_of, types_in
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.torch_internals import storage_id


def may_alias(node: fx.Node) -> bool:
    """Whether its result may share memory with its first input."""
    return has_trait(node, Trait.MOVES_DATA | Trait.IN_PLACE) or op_name(node) in ("detach", "data")


def shares_memory(node: fx.Node, other: fx.Node) -> bool:
    """Whether two tensors did so in the trace."""
    examples: list[Any] = [each.meta.get("example_value") for each in (node, other)]
    are_dense = all(isinstance(each, Tensor) and each.layout == torch.strided for each in examples)
    return are_dense and len(set(map(storage_id, examples))) == 1


def writes_to(value: fx.Node) -> list[fx.Node]:
    """The later ops that write to it, also by way of its views or of what it is a view of."""
    aliases, waiting = set[fx.Node](), [value]
    while waiting:
        node = waiting.pop()
        if node not in aliases and any(each.mutated for each in types_in(node)):
            aliases.add(node)
            waiting += (user for user in node.users if _may_be_view_of(user, node))
            waiting += (each for each in node.all_input_nodes if _may_be_view_of(node, each))
    users = {user for alias in aliases for user in alias.users if user > value}
    return sorted(user for user in users if aliases.intersection(write_targets(user)))


def _may_be_view_of(node: fx.Node, source: fx.Node) -> bool:
    if all(isinstance(each.meta.get("example_value"), Tensor) for each in (node, source)):
        return shares_memory(node, source)
    return may_alias(node) and source is node.all_input_nodes[0]


def can_bypass(step: fx.Node) -> bool:
    """Whether a later op may read the input of this view or copy in its place."""
    is_written = any(each.mutated for source in step.all_input_nodes for each in types_in(source))
    return not is_written and not outlives_no_grad(step)


def outlives_no_grad(step: fx.Node) -> bool:
    """Whether it is computed under `no_grad` and read afterwards, so that gradients end there.

    Its type does not tell: a view that is taken under `no_grad` says that it requires a gradient.
    """
    return end_of_no_grad(step, max(step.users, default=step)) is not None


def end_of_no_grad(node: fx.Node, last: fx.Node) -> fx.Node | None:
    """The op before `last` that turns gradients on again, if they are off after `node`."""
    if node >= last:
        return None
    step = node.next
    while step < last and not switches_gradients(step):
        step = step.next
    if step is last:
        return None
    if op_name(step) == "_set_grad_enabled":
        return step if operands(step).enabled else None
    return None if op_name(step) == "_enter_inference_mode" and operands(step).enabled else step


def stops_gradient(step: fx.Node) -> bool:
    """Whether it gives a new tensor without a gradient, from one that has one."""
    return not needs_gradient(step) and any(map(needs_gradient, step.all_input_nodes))


def depends_on_strides(node: fx.Node) -> bool:
    """Whether its input's strides decide if it gives a view or a copy."""
    return has_trait(node, Trait.RESHAPE) or op_name(node) in ("contiguous", "reshape_as")


def is_copy_beside_a_write(node: fx.Node) -> bool:
    """Whether it copies only for the strides in the trace, and a write to either side tells."""
    if not depends_on_strides(node):
        return False
    sides = node, tensor_inputs(node)[0]
    if not all(written := [type_of(each).mutated for each in sides]):
        return any(written)
    examples = [each.meta["example_value"] for each in sides if "example_value" in each.meta]
    return len(set(map(storage_id, examples))) > 1


def is_inserted_copy(node: fx.Node) -> bool:
    """Whether it converts or gathers a value that the traced graph had whole and in one form."""
    is_cast = op_name(node) == "to" and "example_value" not in node.meta
    return is_cast or has_trait(node, Trait.GATHERS)


def is_returned(node: fx.Node) -> bool:
    """Whether the graph returns it, or a copy of it that a pass has made."""
    users = node.users
    return any(u.op == "output" or (is_inserted_copy(u) and is_returned(u)) for u in users)


def has_result_between(inputs: Sequence[Any], last: fx.Node) -> bool:
    """Whether a returned value would lose its gradient if one op on `inputs` replaced `last`."""
    seen, waiting = set(inputs), [last]
    while waiting:
        for source in waiting.pop().all_input_nodes:
            if source not in seen and needs_gradient(source):
                if is_returned(source):
                    return True
                seen.add(source)
                waiting.append(source)
    return False
