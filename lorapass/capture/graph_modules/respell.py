"""Spell aten ops as the torch-level calls that the IR knows: `aten.slice` as `x[:, 1:]`.

Most have a method or a function of their own name, with the same arguments. The rest are listed
here. An op with neither stays as it is: it runs, and the passes treat it as unknown.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._ops import OpOverload

from lorapass.passes.ir.edit import replace

# The key in `meta` that marks an op as having no effect but its result.
IS_PURE = "is_pure"

_OPEN_END = 2**63 - 1
_REDUCTIONS = ("none", "mean", "sum")
_OPERATORS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys(("__and__", "bitwise_and"), operator.and_),
    **dict.fromkeys(("__or__", "bitwise_or"), operator.or_),
    "__xor__": operator.xor,
    "div": operator.truediv,
}
_METHODS = {
    **dict.fromkeys(("split", "split_with_sizes"), "split"),
    "sym_size": "size",
    "sym_numel": "numel",
    "lift_fresh_copy": "clone",
}
_FUNCTIONS = {
    "addmm": torch.addmm,
    "dropout": F.dropout,
    "pad": F.pad,
    "silu": F.silu,
    "_grouped_mm": torch._grouped_mm,
}


class Call(NamedTuple):
    """A call of a function, or of a method by name."""

    target: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = {}

    def put_into(self, node: fx.Node) -> fx.Node:
        """Make `node` this call. It keeps its place, its readers and its `meta`."""
        node.op = "call_method" if isinstance(self.target, str) else "call_function"
        node.target, node.args, node.kwargs = self.target, self.args, dict(self.kwargs)
        return node


def is_aten(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace == "aten"


def respell(graph: fx.Graph) -> None:
    """Rewrite each aten op in place, and drop those that only check or repeat their input."""
    for node in filter(is_aten, list(graph.nodes)):
        schema = node.target._schema
        name = schema.name.removeprefix("aten::")
        node.meta[IS_PURE] = bool(schema.returns) and not node.is_impure()
        if name == "_assert_tensor_metadata":  # It would refuse another device, or fp32.
            graph.erase_node(node)
            continue
        rule = _RULES.get(name)
        spelling = (rule and rule(**_named_arguments(node))) or _by_name(node, name)
        if isinstance(spelling, fx.Node):
            replace(node, spelling)
        elif spelling is not None:
            spelling.put_into(node)


def _named_arguments(node: Any) -> dict[str, Any]:
    """All of the op's arguments, by their names in its schema. `self` is called `x`."""
    arguments = node.target._schema.arguments
    values = {each.name: each.default_value for each in arguments}
    values |= dict(zip(values, node.args, strict=False)) | node.kwargs
    return {"x" if name == "self" else name: value for name, value in values.items()}


def _by_name(node: Any, name: str) -> Call | None:
    args, kwargs = node.args, node.kwargs
    if name in _OPERATORS and len(args) == 2 and not kwargs:
        return Call(_OPERATORS[name], args)
    if name in _METHODS or name in _FUNCTIONS:
        return Call(_METHODS.get(name) or _FUNCTIONS[name], args, kwargs)
    # Python's bindings take no None among indices, and read `add(x, y, alpha)` in another order.
    has_gaps = any(isinstance(each, list | tuple) and None in each for each in args)
    if name.startswith("_") or has_gaps or (name.rstrip("_") in ("add", "sub") and len(args) > 2):
        return None
    names = [each.name for each in node.target._schema.arguments]
    if "reduction" in names[len(args) :]:  # The bindings have another default than the ops.
        kwargs = {**kwargs, "reduction": _named_arguments(node)["reduction"]}
    is_on_tensor = bool(args) and isinstance(args[0], fx.Node) and _is_tensor_first(node)
    # Where torch wraps a binding in Python, the wrapper may take other arguments.
    is_method = callable(getattr(torch._C.TensorBase, name, None)) and name not in vars(Tensor)
    if is_on_tensor and is_method:
        return Call(name, args, kwargs)
    function = getattr(torch._C._VariableFunctions, name, None)
    if function is None or function is not getattr(torch, name, None):
        function = getattr(torch._C._nn, name, None)
    return Call(function, args, kwargs) if function else None


def _is_tensor_first(node: Any) -> bool:
    first = node.target._schema.arguments[0]
    is_size = isinstance(node.args[0].meta.get("val"), torch.SymInt | torch.SymFloat)
    return first.name == "self" and isinstance(first.type, torch.TensorType) and not is_size


def _indexed(x: fx.Node, dim: int, index: Any) -> Call:
    whole = slice(None)
    entries = (*[whole] * dim, index) if dim >= 0 else (..., index, *[whole] * (-dim - 1))
    return Call(operator.getitem, (x, entries))


def _slice(x: fx.Node, dim: int, start: Any, end: Any, step: Any) -> Call | fx.Node:
    index = slice(start or None, None if end == _OPEN_END else end, None if step == 1 else step)
    return x if index == slice(None) else _indexed(x, dim, index)


def _index(x: fx.Node, indices: Any) -> Call:
    return Call(operator.getitem, (x, tuple(slice(None) if i is None else i for i in indices)))


def _view(x: fx.Node, size: Any = None, **_: Any) -> Call | None:
    """`reshape` is a view wherever `view` is one, and also takes the strides that passes leave."""
    return None if size is None else Call("reshape", (x, size))


def _permute(x: fx.Node, dims: Any) -> Call | None:
    moved = [at for at, dim in enumerate(dims) if dim % len(dims) != at]
    return Call("transpose", (x, *moved)) if len(moved) == 2 else None


def _to(x: fx.Node, other: Any = None, memory_format: Any = None, **options: Any) -> Call | None:
    if other is not None:
        return None
    kwargs = {name: options[name] for name in ("device", "dtype", "copy") if options.get(name)}
    if memory_format not in (None, torch.preserve_format):
        kwargs["memory_format"] = memory_format
    return Call("to", (x, kwargs.pop("dtype")) if kwargs.keys() == {"dtype"} else (x,), kwargs)


def _to_copy(x: fx.Node, dtype: Any, **options: Any) -> Call | None:
    is_cast = dtype is not None and dtype != getattr(x.meta.get("val"), "dtype", dtype)
    return _to(x, dtype=dtype, copy=not is_cast, **options)


def copied_into(x: Tensor, source: Tensor) -> Tensor:
    """`aten.copy`, which itself has no derivative."""
    return x.clone().copy_(source)


def _embedding(weight: Any, indices: Any, padding_idx: int, **options: Any) -> Call:
    kwargs = {name: value for name, value in options.items() if value}
    return Call(F.embedding, (indices, weight, None if padding_idx < 0 else padding_idx), kwargs)


def _loss(function: Callable[..., Tensor]) -> Callable[..., Call]:
    def rule(x: Any, target: Any, reduction: int, **options: Any) -> Call:
        return Call(function, (x, target), {**options, "reduction": _REDUCTIONS[reduction]})

    return rule


def _softmax(method: str) -> Callable[..., Call]:
    def rule(x: Any, dim: int, half_to_float: bool) -> Call:
        return Call(method, (x, dim), {"dtype": torch.float32} if half_to_float else {})

    return rule


# By an op's name: from its named arguments, to a call, to the node that it repeats, or to None.
_RULES: dict[str, Callable[..., Call | fx.Node | None]] = {
    "alias": lambda x: x,
    "slice": _slice,
    "select": lambda x, dim, index: _indexed(x, dim, index) if type(index) is int else None,
    "index": _index,
    "view": _view,
    "_unsafe_view": _view,
    "permute": _permute,
    "numpy_T": lambda x: Call(getattr, (x, "T")),
    "mT": lambda x: Call(getattr, (x, "mT")),
    "to": _to,
    "_to_copy": _to_copy,
    "copy": lambda x, src, non_blocking: Call(copied_into, (x, src)),
    "constant_pad_nd": lambda x, pad, value: Call(F.pad, (x, pad, "constant", value)),
    "einsum": lambda equation, tensors, path: Call(torch.einsum, (equation, *tensors)),
    "embedding": _embedding,
    "cross_entropy_loss": _loss(F.cross_entropy),
    "nll_loss_nd": _loss(F.nll_loss),
    "_softmax": _softmax("softmax"),
    "_log_softmax": _softmax("log_softmax"),
}
