"""Which op a node calls, however it is spelt, and what that op declares."""

import functools
import inspect
from typing import Any

from torch import fx

from lorapass.passes.ir.torch_ops import ALIASES, torch_op
from lorapass.runtime.core.op import Declaration, Op, declaration_of, signature_of
from lorapass.runtime.core.traits import Trait, with_implied
from lorapass.runtime.lowering.spellings import is_grouped_mm

_TORCH_MODULES = {
    *("torch", "torch.functional", "torch.nn.functional", "torch._C", "torch._C._nn"),
    *("torch._tensor", "torch.amp.autocast_mode", "_operator", "builtins", None),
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
    """`"add"` for `+`, `Tensor.add` and `torch.add` alike. In-place forms end in `_`.

    Empty for an undeclared function, whatever it calls itself.
    """
    op = op_of(node)
    return "" if op is None else op.__name__


def traits_of(node: Any) -> Trait:
    """The traits of a node's op, with those that they imply. A constant or an input has none."""
    op = op_of(node)
    if op is not None and op.traits is Trait.NONE and op.__name__ in _PENDING:
        return with_implied(_PENDING[op.__name__])
    return Trait.NONE if op is None else op.all_traits


def has_trait(node: Any, traits: Trait) -> bool:
    """Whether a node's op has any of these: `has_trait(node, Trait.CAST | Trait.RESHAPE)`."""
    return traits_of(node)._value_ & traits._value_ != 0


def is_opaque(node: fx.Node) -> bool:
    """Whether nothing is known of a node's op: it is undeclared, or declares no trait."""
    return not traits_of(node)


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
    if (declaration := declaration_of(target) or _pending(target)) is not None:
        return declaration, None
    if is_grouped_mm(target):
        return torch_op("grouped_mm"), _NOWHERE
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


# Everything below goes once each op is declared and each pass asks traits.

_PENDING = {
}


@functools.cache
def _pending(target: Any) -> Op | None:
    if "lorapass" not in str(getattr(target, "__module__", "")).split("."):
        return None
    name = getattr(target, "__name__", "").removesuffix(".default")
    if hasattr(target, "_schema"):
        from lorapass.runtime.core.op import Operand

        names = [each.name for each in target._schema.arguments]
        signature: Any = {each: Operand(at, (each,)) for at, each in enumerate(names)}
    else:
        signature = signature_of(target) if inspect.isfunction(target) else {}
    if "stack" in signature:
        signature = {**signature, "weight": signature["stack"]}
    return Declaration(name, signature, _PENDING.get(name, Trait.RANK_LOCAL))


def _names(words: str) -> frozenset[str]:
    return frozenset(words.split())


CASTS = _names("to float bfloat16 half double type type_as")
RESHAPES = _names("view reshape flatten unflatten squeeze unsqueeze")
PERMUTES = _names("transpose permute t T mT")
# They move or repeat elements and compute nothing.
LAYOUT = RESHAPES | PERMUTES | _names(
    "getitem narrow select expand contiguous clone split chunk unbind cat stack repeat_interleave "
    "take_shard"
)  # fmt: skip
ACTIVATIONS = _names(
    "relu relu6 gelu silu mish elu selu celu leaky_relu softplus sigmoid tanh hardswish hardtanh"
)
# Each element of the result depends on the same element of each operand, after broadcasting.
POINTWISE = ACTIVATIONS | _names(
    "add sub rsub mul div rtruediv rdiv neg pow square sqrt rsqrt reciprocal exp log log1p erf abs "
    "sin cos clamp clamp_min clamp_max maximum minimum where masked_fill expm1 sign logsigmoid"
)
# They combine elements along the dims in an argument: its position, its name and its default.
ALONG_DIMS: dict[str, tuple[int, str, Any]] = {
    **dict.fromkeys(_names("mean sum amax amin var std logsumexp"), (1, "dim", None)),
    **dict.fromkeys(_names("softmax log_softmax cumsum"), (1, "dim", None)),
    **dict.fromkeys(_names("layer_norm rms_norm"), (1, "normalized_shape", None)),
    "normalize": (2, "dim", 1),
}
LIFTED = _names("lifted_linear lifted_expert_linear")
MATMUL_OPS = _names("lora_linears lora_experts")
# They change how the ops after them run.
MODE_SWITCHES = _names("_set_grad_enabled _enter_autocast _exit_autocast")
# Unused, they can be erased.
PURE = (LAYOUT | POINTWISE | CASTS) | _names(
    "size shape numel floordiv arange _log_api_usage_once site_weight gather_features "
    "copy_to_region adapted_norms detach"
)


def is_linear(node: Any) -> bool:
    return op_name(node) in MATMUL_OPS
