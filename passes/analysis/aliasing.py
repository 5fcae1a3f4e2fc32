"""Who else can see a value: through views, writes in place, or the graph's results."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait, op_name, write_targets
from lorapass.passes.ir.values import is_tensor, needs_gradient, tensor_inputs, type_of, types_in
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.torch_internals import storage_id


def may_alias(node: fx.Node) -> bool:
    """Whether its result may share memory with its first input."""
    return has_trait(node, Trait.MOVES_DATA | Trait.IN_PLACE)


def writes_to(value: fx.Node) -> list[fx.Node]:
    """The later ops that write to it, also by way of the ops that may give a view of it."""
    if not is_tensor(value) or not type_of(value).mutated:
        return []
    found = [user for user in value.users if value in write_targets(user)]
    return found + [write for user in value.users if may_alias(user) for write in writes_to(user)]


def can_bypass(step: fx.Node) -> bool:
    """Whether a later op may read the input of this view or copy in its place."""
    is_written = any(each.mutated for source in step.all_input_nodes for each in types_in(source))
    return not is_written and not outlives_no_grad(step)


def outlives_no_grad(step: fx.Node) -> bool:
    """Whether it is computed under `no_grad` and read afterwards, so that gradients end there.

    Its type does not tell: a view that is taken under `no_grad` says that it requires a gradient.
    """
    last = max(step.users, default=step)
    while step < last and op_name(step) != "_set_grad_enabled":
        step = step.next
    return step < last and bool(operands(step).enabled)


def is_copy_beside_a_write(node: fx.Node) -> bool:
    """Whether it copies only for the strides in the trace, and a write to either side tells."""
    if not has_trait(node, Trait.RESHAPE) and op_name(node) not in ("contiguous", "reshape_as"):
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
