"""The IR: an FX graph of torch-level ops whose tensors carry a `TensorType`."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import fx, nn

from lorapass.passes.ir.ops import LAYOUT, PURE, op_name, write_targets
from lorapass.passes.ir.types import TensorType


@dataclass(frozen=True)
class Skip:
    """Something that a pass left alone."""

    name: str
    by: str
    reason: str


@dataclass
class Program:
    """A graph under rewriting. `names` maps the inputs that are weights to their site's name.

    A pipeline stage's inputs and results may be shards; those of any other graph are whole.
    """

    module: fx.GraphModule
    names: Mapping[fx.Node, str] = field(default_factory=dict)
    skipped: list[Skip] = field(default_factory=list)
    is_stage: bool = False
    # The stages that have each weight, under a pipeline.
    holders: Mapping[fx.Node, tuple[int, ...]] = field(default_factory=dict)

    @property
    def graph(self) -> fx.Graph:
        return self.module.graph

    @property
    def nodes(self) -> list[fx.Node]:
        """A snapshot, safe to iterate while rewriting."""
        return list(self.graph.nodes)

    @property
    def output(self) -> fx.Node:
        return next(iter(reversed(self.graph.nodes)))

    def name_of(self, node: fx.Node) -> str:
        return self.names.get(node, node.name)

    def skip(self, name: str, by: "Pass", reason: str) -> None:
        skip = Skip(name, by.name, reason)
        if skip not in self.skipped:
            self.skipped.append(skip)


class Pass(Protocol):
    """A frozen dataclass that rewrites a program in place."""

    @property
    def name(self) -> str: ...

    def apply(self, program: Program) -> None: ...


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


def annotate(examples: Mapping[fx.Node, Any]) -> None:
    """Describe a graph's nodes by the values, real or fake, that they had while it was traced."""

    def memory_of(tensor: Any) -> Any:
        is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
        # Under vmap, a tensor only wraps the one that has memory.
        has_memory = is_dense and torch._C._has_storage(tensor)
        return tensor.untyped_storage()._cdata if has_memory else None

    targets = (examples.get(target) for node in examples for target in write_targets(node))
    writers = Counter(map(memory_of, targets))

    def writes_to(tensor: torch.Tensor) -> int:
        # A version also counts the writes of the op that made the tensor.
        version = 2**31 if tensor.is_inference() else tensor._version
        return min(version, writers[memory_of(tensor)])

    for node, example in examples.items():
        node.meta["value"] = describe_value(example, writes_to)
        if isinstance(example, torch.Tensor):
            node.meta.update(device=example.device, writes=writes_to(example))


def value_of(node: Any) -> Any:
    """What `describe_value` gave for this node. Constants stand for themselves."""
    return node.meta.get("value") if isinstance(node, fx.Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(value_of(node), TensorType)


def type_of(node: Any) -> TensorType:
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


def argument(node: fx.Node, index: int, name: str, default: Any = None) -> Any:
    """An argument, given by position or by name. A method's `self` has position 0."""
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def listed_arguments(node: fx.Node) -> list[Any]:
    """The sizes or dims of `x.view(a, b)`, `x.view((a, b))` and `torch.reshape(x, shape=...)`."""
    rest = [*node.args[1:], *node.kwargs.values()]
    return list(rest[0]) if len(rest) == 1 and isinstance(rest[0], Sequence) else rest


def call(
    before: fx.Node,
    target: Callable[..., Any] | str,
    args: Sequence[Any],
    value: Any,
    kwargs: Mapping[str, Any] | None = None,
) -> fx.Node:
    """Insert a call of a function, or of a method by name, whose result is described by `value`."""
    kind = "call_method" if isinstance(target, str) else "call_function"
    with before.graph.inserting_before(before):
        node = before.graph.create_node(kind, target, tuple(args), dict(kwargs or {}))
    node.meta["value"] = value
    for key in ("recompute", "nn_module_stack"):
        if key in before.meta:
            node.meta[key] = before.meta[key]
    return node


def item(before: fx.Node, source: fx.Node, index: int) -> fx.Node:
    """Insert `source[index]`, for a tuple."""
    return call(before, operator.getitem, (source, index), value_of(source)[index])


def cast(before: fx.Node, source: fx.Node, dtype: torch.dtype) -> fx.Node:
    if type_of(source).dtype == dtype:
        return source
    return call(before, "to", (source, dtype), type_of(source).but(dtype=dtype))


def after(node: fx.Node) -> fx.Node:
    """Insert before this to stand right behind `node`, in its gradient mode."""
    following = node.next
    while following.op == "placeholder":
        following = following.next
    return following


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


def replace(old: fx.Node, new: fx.Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def erase_unused(program: Program, also: Callable[[fx.Node], bool] = lambda node: False) -> None:
    """Erase the unused nodes that are known to have no effect, and those that `also` accepts."""
    for node in reversed(program.nodes):
        if not node.users and (op_name(node) in PURE or also(node)):
            program.graph.erase_node(node)


def extract(
    program: Program, nodes: Sequence[fx.Node], results: Any, first: Sequence[fx.Node] = ()
) -> tuple[fx.GraphModule, list[fx.Node]]:
    """Copy `nodes` into a module that returns `results`. Also give the nodes that it takes.

    Those begin with `first`.
    """
    inside = set(nodes)
    sources = (source for node in nodes for source in node.all_input_nodes)
    inputs = list(dict.fromkeys([*first, *(source for source in sources if source not in inside)]))
    graph = fx.Graph()
    copies = {source: graph.placeholder(source.name) for source in inputs}
    for source, placeholder in copies.items():
        placeholder.meta["value"] = value_of(source)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(fx.map_arg(results, copies.__getitem__))
    return fx.GraphModule(program.module, graph), inputs
