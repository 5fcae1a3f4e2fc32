"""Who else can see a value: through views, writes in place, or the graph's results."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from lorapass.passes.ir.ops import LAYOUT, op_name, write_targets
from lorapass.passes.ir.values import is_tensor, type_of, types_in


def may_alias(node: fx.Node) -> bool:
    """Whether its result may share memory with its first input."""
    return op_name(node) in LAYOUT or op_name(node).endswith("_")


def writes_to(value: fx.Node) -> list[fx.Node]:
    """The later ops that write to it, also by way of the ops that may give a view of it."""
    if not is_tensor(value) or not type_of(value).mutated:
        return []
    found = [user for user in value.users if value in write_targets(user)]
    return found + [write for user in value.users if may_alias(user) for write in writes_to(user)]


def is_inserted_copy(node: fx.Node) -> bool:
    """Whether it converts or gathers a value that the traced graph had whole and in one form."""
    is_cast = op_name(node) == "to" and "example_value" not in node.meta
    return is_cast or op_name(node) in ("gather_tokens", "gather_features")


def is_returned(node: fx.Node) -> bool:
    users = node.users
    return any(u.op == "output" or (is_inserted_copy(u) and is_returned(u)) for u in users)


def has_result_between(inputs: Sequence[Any], last: fx.Node) -> bool:
    """Whether a returned value would lose its gradient if one op on `inputs` replaced `last`."""
    seen, waiting = set(inputs), [last]
    while waiting:
        for source in waiting.pop().all_input_nodes:
            if source not in seen and any(
                tensor_type.requires_grad for tensor_type in types_in(source)
            ):
                if is_returned(source):
                    return True
                seen.add(source)
                waiting.append(source)
    return False
