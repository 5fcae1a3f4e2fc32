"""Which op a node calls, however it is spelt, and what that op declares."""

import functools
import inspect
from typing import Any

from torch import fx

from lorapass.passes.ir.torch_ops import ALIASES, ATTRIBUTE_OPS, is_torch_name, torch_op
from lorapass.runtime.core.op import Op, declaration_of
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.lowering.spellings import is_grouped_mm

_TORCH_MODULES = {
    *("torch", "torch.functional", "torch.nn.functional", "torch._C", "torch._C._nn"),
    *("torch._tensor", "torch.amp.autocast_mode", "_operator", "builtins", None),
    *("torch.autograd.grad_mode", "torch._C._autograd"),
}
_NOWHERE = 2**31


def op_of(node: Any) -> Op | None:
    """The declaration of the op that a node calls. None for a function that nobody declared."""
    if not isinstance(node, fx.Node) or node.op not in ("call_function", "call_method"):
        return None
    target = node.target
    if isinstance(target, Op):
        return target
    if target is getattr:
        return torch_op(str(node.args[1]))
    op, inplace_position = _op_of_function(target)
    if inplace_position is None or (len(node.args) <= inplace_position and not node.kwargs):
        return op
    inplace = node.kwargs.get("inplace") or any(node.args[inplace_position:][:1])
    return torch_op(f"{op.__name__}_") if inplace or node.kwargs.get("out") is not None else op


def op_name(node: Any) -> str:
    """The name of the op that `node` calls, however the model spells it.

    It is `"add"` for `+`, `Tensor.add` and `torch.add` alike. In-place forms end in `_`.

    Empty for an undeclared function, whatever it calls itself. An op of a user's own that has the
    name of one of torch's is called `custom_` and that.

    Example:
        sums = [node for node in program.nodes if op_name(node) == "add"]
    """
    if (op := op_of(node)) is None:
        return ""
    name = op.__name__
    return f"custom_{name}" if is_torch_name(name) and op is not torch_op(name) else name


def traits_of(node: Any) -> Trait:
    """The traits of a node's op, with those that they imply. A constant or an input has none."""
    op = op_of(node)
    return Trait.NONE if op is None else op.all_traits


def has_trait(node: Any, traits: Trait) -> bool:
    """Whether the op that `node` calls has any of the `traits`.

    Example:
        has_trait(node, Trait.CAST | Trait.RESHAPE)
    """
    return traits_of(node)._value_ & traits._value_ != 0


def is_opaque(node: fx.Node) -> bool:
    """Whether nothing is known of a node's op: it is undeclared, or declares no trait."""
    return not traits_of(node)


def switches_gradients(node: fx.Node) -> bool:
    """Whether it begins or ends a block such as `no_grad` or `inference_mode`."""
    return has_trait(node, Trait.MODE_SWITCH) and "autocast" not in op_name(node)


def is_checkpoint(node: fx.Node) -> bool:
    """Whether it is what Dynamo makes of `torch.utils.checkpoint`: a subgraph and its inputs."""
    return getattr(node.target, "__name__", "") == "tag_activation_checkpoint"


def applies_autograd_function(node: Any) -> bool:
    """Whether it is what Dynamo makes of an `autograd.Function`: two subgraphs and their inputs."""
    name = getattr(node.target, "__name__", "") if isinstance(node, fx.Node) else ""
    return name == "autograd_function_apply"


def subgraph_of(node: fx.Node) -> fx.GraphModule | None:
    """The graph that a node's op holds, such as a recomputed region."""
    field = node.target.subgraph_field if isinstance(node.target, Op) else None
    return None if field is None else getattr(node.target, field)


def write_targets(node: fx.Node) -> list[fx.Node]:
    """The inputs that the op could change."""
    if not node.op.startswith("call"):
        return []
    if is_opaque(node) or has_trait(node, Trait.WRITES_ANY) or "out" in node.kwargs:
        return node.all_input_nodes
    return node.all_input_nodes[:1] if has_trait(node, Trait.IN_PLACE) else []


@functools.cache
def _op_of_function(target: Any) -> tuple[Any, int | None]:
    """The op of a function or method. For one of torch's, also where it takes `inplace`."""
    if (declaration := declaration_of(target)) is not None:
        return declaration, None
    if is_grouped_mm(target):
        return torch_op("grouped_mm"), _NOWHERE
    if (attribute := ATTRIBUTE_OPS.get(str(target))) is not None:
        return torch_op(attribute), None
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    module = None if isinstance(target, str) else getattr(target, "__module__", None)
    if not name or module not in _TORCH_MODULES:
        return None, None
    if name.startswith("__"):
        name = name.strip("_")
    is_python = inspect.isfunction(inspect.unwrap(target))
    parameters = list(inspect.signature(target).parameters) if is_python else []
    position = parameters.index("inplace") if "inplace" in parameters else _NOWHERE
    return torch_op(ALIASES.get(name, name)), position
