"""One name for every spelling of an op, and the classes of ops that passes reason about."""

import functools
import inspect
from typing import Any

from torch import fx

from lorapass.runtime.core.op import Op
from lorapass.runtime.eager.lazy_experts import is_grouped_mm

_TORCH_MODULES = {
    *("torch", "torch.functional", "torch.nn.functional", "torch._C", "torch._C._nn"),
    *("torch._tensor", "torch.amp.autocast_mode", "_operator", "builtins", None),
}
_ALIASES = {
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("multiply", "rmul"), "mul"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    "radd": "add",
    "subtract": "sub",
    "negative": "neg",
    "clip": "clamp",
    "iadd": "add_",
    "isub": "sub_",
    "imul": "mul_",
    "itruediv": "div_",
    "swapaxes": "transpose",
    "swapdims": "transpose",
    "broadcast_to": "expand",
    "scaled_dot_product_attention": "attention",
    "masked_attention": "attention",
}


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
_WRITE_WITHOUT_SAYING = _names("setitem iand ior ixor ipow imod ifloordiv ilshift irshift")
# Unused, they can be erased.
PURE = (LAYOUT | POINTWISE | CASTS) | _names(
    "size shape numel floordiv arange _log_api_usage_once site_weight gather_features "
    "copy_to_region adapted_norms detach"
)


def op_name(node: Any) -> str:
    """`"add"` for `+`, `Tensor.add` and `torch.add` alike. In-place forms end in `_`.

    Empty for whatever is neither torch's nor ours, whatever it calls itself.
    """
    if not isinstance(node, fx.Node) or node.op not in ("call_function", "call_method"):
        return ""
    if node.target is getattr:
        return str(node.args[1])
    if isinstance(node.target, Op):
        return node.target.__name__
    name, inplace_position = _name_of_target(node.target)
    inplace = node.kwargs.get("inplace") or any(node.args[inplace_position:][:1])
    return f"{name}_" if inplace or node.kwargs.get("out") is not None else name


def is_linear(node: Any) -> bool:
    return op_name(node) in MATMUL_OPS


def write_targets(node: fx.Node) -> list[fx.Node]:
    """The inputs that the op could change."""
    name = op_name(node)
    if not node.op.startswith("call"):
        return []
    if (
        not name
        or name in ("batch_norm", "instance_norm")
        or "out" in node.kwargs
        or "foreach" in name
    ):
        return node.all_input_nodes
    return node.all_input_nodes[:1] if name.endswith("_") or name in _WRITE_WITHOUT_SAYING else []


@functools.cache
def _name_of_target(target: Any) -> tuple[str, int]:
    """The op's name, and the position of its `inplace` argument."""
    nowhere = 2**31
    if is_grouped_mm(target):
        return "grouped_mm", nowhere
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    module = None if isinstance(target, str) else getattr(target, "__module__", None)
    if module is not None and "lorapass" in module.split("."):
        name = name.removesuffix(".default")
    elif module not in _TORCH_MODULES:
        return "", nowhere
    if name.startswith("__"):
        name = name.strip("_")
    is_python = inspect.isfunction(inspect.unwrap(target))
    parameters = list(inspect.signature(target).parameters) if is_python else []
    position = parameters.index("inplace") if "inplace" in parameters else nowhere
    return _ALIASES.get(name, name), position
