"""The class of a graph module once it is normalized."""

import functools
import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._ops import OperatorBase, OpOverloadPacket
from torch.fx.graph_module import _forward_from_src

from lorapass.capture.graph_modules.inputs import RecordedInputs

# What `recompile` makes from the graph.
_GENERATED = ("_run_graph", "_check_inputs", "_in_spec", "_out_spec")


class NormalizedGraphModule(fx.GraphModule):
    """A `GraphModule` whose generated code lives on the instance, and that copies like any module.

    torch's own has a new class for each instance, drops attributes and hooks in a copy, and is
    traced again when it is unpickled. A transformed model would survive none of that.
    """

    # None unless the graph holds only for the inputs that it was exported for.
    recorded_inputs: RecordedInputs | None
    _run_graph: Callable[..., Any]
    _check_inputs: Callable[..., None] | None
    _own_forward: Any

    __copy__ = __deepcopy__ = None  # type: ignore[assignment]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._check_inputs is not None:
            self._check_inputs(*args, **kwargs)
        return self._run_graph(self, *args, **kwargs)

    def recompile(self) -> Any:
        """Generate the code again. Dynamo guards on it, so a transformed model traces anew."""
        if pytree_info := getattr(self._graph._codegen, "pytree_info", None):
            self._in_spec, self._out_spec = pytree_info.in_spec, pytree_info.out_spec
        code = self._graph.python_code(root_module="self")
        self._code, self._run_graph = code.src, _forward_from_src(code.src, code.globals)
        _, *parameters = inspect.signature(self._run_graph).parameters.values()
        signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        self._own_forward.__signature__ = signature
        inputs = self.recorded_inputs
        self._check_inputs = None if inputs is None else inputs.checker(signature)
        return code

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_module, (_users_class(type(self)),), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: v for name, v in super().__getstate__().items() if name not in _GENERATED}
        return state | {"_graph": _StoredGraph.of(self._graph)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.graph = state["_graph"].restored()


class _Forward(functools.partial[Any]):
    """`forward` as an attribute of the instance, where it can show the graph's own signature."""

    # Dynamo reads this, and takes a frame with that code for the graph's, line by line.
    __code__ = (lambda: None).__code__


def make_normalized(module: Any, graph: fx.Graph, inputs: RecordedInputs | None) -> None:
    """Turn `module` into a `NormalizedGraphModule` that runs `graph`."""
    module.__class__ = _normalized_class(_users_class(type(module)))
    blank = vars(fx.GraphModule(torch.nn.Module(), fx.Graph()))
    vars(module).update({name: value for name, value in blank.items() if name not in vars(module)})
    module._own_forward = _Forward(NormalizedGraphModule.forward, module)
    vars(module).setdefault("forward", module._own_forward)
    module.recorded_inputs, module.graph = inputs, graph


def make_stock(model: torch.nn.Module) -> None:
    """Give torch's own class back to each graph module that has no exported conditions to check."""
    for module in model.modules():
        if isinstance(module, NormalizedGraphModule) and module.recorded_inputs is None:
            state = vars(module)
            if state["forward"] is module._own_forward:
                del state["forward"]
            for name in "recorded_inputs", "_own_forward", *_GENERATED:
                state.pop(name, None)
            stock = _users_class(type(module)) or fx.GraphModule
            module.__class__ = type(fx.GraphModule.__new__(stock))
            module.__class__.__name__ = stock.__name__
            module.recompile()


def code_meta(node: fx.Node) -> dict[str, Any]:
    """The part of a node's `meta` that its code depends on: whether `fx.wrap` made it a leaf."""
    return {"is_wrapped": True} if node.meta.get("is_wrapped") else {}


def _users_class(cls: type) -> type | None:
    """The user's own subclass of `GraphModule` among the bases of `cls`, if there is one."""
    subclasses = (each for each in cls.__mro__ if issubclass(each, fx.GraphModule))
    libraries = ("torch.", "lorapass.")
    return next((each for each in subclasses if not each.__module__.startswith(libraries)), None)


@functools.cache
def _normalized_class(users_class: type | None) -> type:
    if users_class is None:
        return NormalizedGraphModule
    bases = (NormalizedGraphModule, users_class)
    return type(users_class.__name__, bases, {"__module__": __name__})


def _new_module(users_class: type | None) -> Any:
    return object.__new__(_normalized_class(users_class))


@dataclass(frozen=True)
class _NodeName:
    name: str


def _name_of(node: fx.Node) -> Any:
    return _NodeName(node.name)


@dataclass(frozen=True)
class _OpName:
    """The path of an op below `torch.ops`. The op itself cannot be pickled."""

    path: str


@dataclass(frozen=True)
class _StoredGraph:
    """A graph as a flat list. Pickling its linked nodes would exceed the recursion limit."""

    nodes: list[tuple[str, str, Any, Any, dict[str, Any]]]
    codegen: Any

    @classmethod
    def of(cls, graph: fx.Graph) -> "_StoredGraph":
        def stored(node: fx.Node) -> tuple[str, str, Any, Any, dict[str, Any]]:
            target: Any = node.target
            if isinstance(target, OpOverloadPacket):
                target = _OpName(str(target))
            elif isinstance(target, OperatorBase):
                target = _OpName(f"{target.namespace}.{target.__name__}")  # type: ignore[attr-defined]
            arguments = fx.map_arg((node.args, node.kwargs), _name_of)
            return node.name, node.op, target, arguments, code_meta(node)

        return cls(list(map(stored, graph.nodes)), graph._codegen)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_StoredGraph":
        return self

    def restored(self) -> fx.Graph:
        graph, nodes = fx.Graph(), dict[str, fx.Node]()
        graph.set_codegen(self.codegen)
        for name, op, target, arguments, meta in self.nodes:
            if isinstance(target, _OpName):
                target = operator.attrgetter(target.path)(torch.ops)
            args, kwargs = fx.node.map_aggregate(
                arguments, lambda each: nodes[each.name] if isinstance(each, _NodeName) else each
            )
            nodes[name] = graph.create_node(op, target, args, kwargs, name)
            nodes[name].meta.update(meta)
        return graph
