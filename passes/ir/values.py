"""The type of each node's value: how it is found from a trace, and how passes read it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch import fx, nn

from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait, op_name, write_targets
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.torch_internals import storage_id

# Under vmap or `func.grad` a tensor only wraps another. It counts as written to, so that no pass
# gives it to one of our ops, which cannot take it. So does one whose writes cannot be counted.
_UNKNOWN_WRITES = 2**31
_WITH_STATISTICS = ("batch_norm", "instance_norm")


def describe_value(value: Any, is_written: Callable[[Any], Any] = lambda tensor: False) -> Any:
    """A `TensorType`, a size, or a tuple of these; None for anything else."""
    if isinstance(value, torch.Tensor):
        shape = tuple(describe_value(size) for size in value.shape)
        mutated, is_parameter = bool(is_written(value)), isinstance(value, nn.Parameter)
        return TensorType(shape, value.dtype, value.requires_grad, mutated, is_parameter)
    if isinstance(value, torch.SymInt):
        expression = value.node.expr
        return int(expression) if expression.is_number else expression
    if isinstance(value, tuple | list):
        return tuple(describe_value(item, is_written) for item in value)
    return value if type(value) is int else None


def is_row_major(example: torch.Tensor) -> bool:
    """Whether a traced tensor has its dims in memory in their own order. It adds no guard."""
    pairs = zip(describe_value(example.stride()), describe_value(example.shape), strict=True)
    strides = [sympy.sympify(stride) for stride, size in pairs if size != 1]
    numbers = [each.subs(dict.fromkeys(each.free_symbols, 2**10)) for each in strides]
    return numbers == sorted(numbers, reverse=True)


def annotate(examples: Mapping[fx.Node, Any]) -> None:
    """Describe a graph's nodes by the values, real or fake, that they had while it was traced."""

    def memory_of(tensor: Any) -> Any:
        is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
        return storage_id(tensor) if is_dense else None

    targets = (examples.get(target) for node in examples for target in write_targets(node))
    writers = Counter(map(memory_of, targets))
    changed = {memory_of(examples.get(each)) for node in examples for each in _changed_by(node)}
    # `.data` has a version of its own, and these ops raise none. Assigning to it is `set_`.
    uncounted = changed & {
        memory_of(examples.get(each))
        for node in examples
        if op_name(node) in ("data", "detach_", "set_", *_WITH_STATISTICS)
        for each in (node.all_input_nodes if op_name(node) == "data" else _changed_by(node))
    }

    def writes_to(tensor: torch.Tensor) -> int:
        if tensor.layout == torch.strided and memory_of(tensor) in (None, *uncounted):
            return _UNKNOWN_WRITES
        # A version also counts the writes of the op that made the tensor.
        version = 2**31 if tensor.is_inference() else tensor._version
        return min(version, writers[memory_of(tensor)])

    for node, example in examples.items():
        node.meta["value"] = describe_value(example, writes_to)
        if isinstance(example, torch.Tensor):
            node.meta.update(device=example.device, writes=writes_to(example))


def _changed_by(node: fx.Node) -> list[fx.Node]:
    """The inputs that an op is known to write to. Of a norm's vectors, any may be a statistic."""
    if op_name(node) in _WITH_STATISTICS:
        given = operands(node)
        vectors = (each for each in node.all_input_nodes if each is not given.x)
        return list(vectors) if given.training else []
    return write_targets(node) if has_trait(node, Trait.IN_PLACE) else []


def value_of(node: Any) -> Any:
    """What `describe_value` gave for this node. Constants stand for themselves."""
    return node.meta.get("value") if isinstance(node, fx.Node) else node


def is_tensor(node: Any) -> bool:
    """Whether `node` gives one tensor, and is no constant, size or tuple.

    Example:
        tensors = [each for each in node.args if is_tensor(each)]
    """
    return isinstance(value_of(node), TensorType)


def is_unwritten(node: Any) -> bool:
    """Whether it is a tensor that nothing in the graph writes to."""
    return is_tensor(node) and not type_of(node).mutated


def type_of(node: Any) -> TensorType:
    """The `TensorType` of `node`, which must give one tensor.

    Example:
        is_half = type_of(node).dtype == torch.bfloat16
    """
    value = value_of(node)
    assert isinstance(value, TensorType), f"{node} is no tensor"
    return value


def types_in(node: fx.Node) -> Iterator[TensorType]:
    """The type of a tensor, or those in a tuple."""
    value = value_of(node)
    items = value if isinstance(value, tuple) else (value,)
    return (item for item in items if isinstance(item, TensorType))


def tensor_inputs(node: fx.Node) -> list[fx.Node]:
    """The inputs that are tensors or tuples of tensors."""
    return [source for source in node.all_input_nodes if any(types_in(source))]


def needs_gradient(node: Any) -> bool:
    """Whether it is a tensor that requires a gradient, or a tuple that has one."""
    return isinstance(node, fx.Node) and any(each.requires_grad for each in types_in(node))


def tuple_item(node: Any) -> tuple[Any, int] | None:
    """The node whose tuple this node takes one result of, and the index. Or else None."""
    if not has_trait(node, Trait.INDEX):
        return None
    source, index = node.args
    is_item = isinstance(index, int) and isinstance(value_of(source), tuple)
    return (source, index) if is_item else None
