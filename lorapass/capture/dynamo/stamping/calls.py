"""A module's arguments and results, as Dynamo holds them while it traces."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo import variables
from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.lists import SizeVariable

from lorapass.capture.dynamo.stamping.conditions import NoTemplate
from lorapass.capture.dynamo.stamping.examples import formula, memory_of, signature
from lorapass.capture.dynamo.stamping.history import ITERATORS, History
from lorapass.capture.dynamo.stamping.paths import Path

_SEQUENCES = (variables.TupleVariable, variables.ListVariable, SizeVariable)


class Arguments:
    """The arguments of one call. Calls with equal `key`s differ only in the nodes in `inputs`."""

    def __init__(self, history: History, args: Any, kwargs: Any) -> None:
        self.inputs: list[VariableTracker] = []
        self.nodes: list[fx.Node] = []
        # Values that the module may also reach in another way. They must be the very same.
        self.fixed: list[fx.Node] = []
        self.paths: list[Path] = []
        self.variable_ids: set[int] = set()
        # Constants that are in the key, but have no guard yet. A stamp must add one.
        self.unread_settings: list[VariableTracker] = []
        self._history = history
        self._memories: dict[int | None, int] = {}
        named = tuple((name, self._key(value)) for name, value in kwargs.items())
        self.modes = _modes()
        self.key = (tuple(map(self._key, args)), named, self.modes)
        if not set(self.nodes).isdisjoint(self.fixed):
            raise NoTemplate("an argument is also a part of another")

    def _key(self, variable: VariableTracker) -> Hashable:
        variable = variable.unwrap()
        source = variable.source
        is_setting = source is not None and source.guard_source.is_unspecialized_nn_module()
        self.variable_ids.add(id(variable))
        kind = type(variable)
        if is_setting and kind is variables.LazyConstantVariable:
            # Reading it would tie the caller's template to an index that is only passed on.
            self.unread_settings.append(variable)
            return repr(variable.peek_value())  # type: ignore[attr-defined]
        if kind is variables.ConstantVariable and (is_setting or source is None):
            return repr(variable.as_python_constant())
        if source is not None:
            # Looking at the value would add guards for arguments that are only passed on.
            self.paths.append(self._history.paths.of(source))
            return self.paths[-1]
        if kind in _SEQUENCES:
            return kind, *map(self._key, variable.items)  # type: ignore[attr-defined]
        if kind is variables.ConstDictVariable:
            pairs = variable.items.items()  # type: ignore[attr-defined]
            return kind, *((self._key(key.vt), self._key(value)) for key, value in pairs)
        if kind is variables.SymNodeVariable:
            return self._position(variable), formula(variable.sym_num)  # type: ignore[attr-defined]
        if kind is variables.TensorVariable:
            return self._tensor_key(variable)
        if issubclass(kind, variables.UserDefinedObjectVariable):
            return self._object_key(variable)
        raise NoTemplate(f"an argument is a {kind.__name__}")

    def _object_key(self, variable: VariableTracker) -> Hashable:
        """An object that the trace made must be the very same, with nothing in it changed."""
        parts: list[VariableTracker] = []
        VariableTracker.visit(parts.append, variable, side_effects=self._history.side_effects)
        for part in parts:
            self.variable_ids.add(id(part))
            if issubclass(type(part), ITERATORS):
                raise NoTemplate("an argument holds an iterator")
            if part.source is not None:
                self.paths.append(self._history.paths.of(part.source))
            if issubclass(type(part), variables.TensorVariable):
                self.fixed.append(part.as_proxy().node)
        self._history.keep(variable)
        return id(variable), sum(self._history.changes[id(part)] for part in parts)

    def _tensor_key(self, variable: VariableTracker) -> Hashable:
        node = variable.as_proxy().node
        example = plain_example(variable, self._history)
        if node.op == "placeholder" or node in self._history.escaped_nodes:
            self.fixed.append(node)
            return node, signature(example)
        memory = self._memories.setdefault(memory_of(example), len(self._memories))
        return self._position(variable), memory, signature(example)

    def _position(self, variable: VariableTracker) -> int:
        node = variable.as_proxy().node
        if node not in self.nodes:
            self.nodes.append(node)
            self.inputs.append(variable)
        return self.nodes.index(node)


def _modes() -> Hashable:
    """The state of torch that a forward may set around the call of a module."""
    devices = ("cpu", "cuda")
    autocast = tuple((torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices)
    return torch.is_grad_enabled(), autocast, torch.get_default_dtype()


def plain_example(variable: VariableTracker, history: History) -> Any:
    """The fake value of a tensor of which Dynamo knows no more than its `signature`."""
    example = variable.as_proxy().node.meta["example_value"]
    if (
        memory_of(example) is None
        or example.is_inference()
        or getattr(example, "constant", True) is not None
        or history.side_effects.has_pending_mutation(variable)
    ):
        raise NoTemplate("a tensor has attributes, a known value or no memory")
    return example


Builder = Callable[[list[VariableTracker], Iterator[VariableTracker]], VariableTracker]


def result_builder(
    result: VariableTracker, arguments: Arguments, history: History, made: list[fx.Node]
) -> Builder:
    """A function that makes a result like this from a stamp's inputs and the tensors it makes.

    The nodes of those tensors are added to `made`.
    """
    result = result.realize()
    kind = type(result)
    if kind is variables.ConstantVariable:
        value = result.as_python_constant()
        return lambda inputs, outputs: variables.ConstantVariable.create(value)
    if kind is variables.TensorVariable and result.source is None:
        node = result.as_proxy().node
        if node in arguments.nodes:
            position = arguments.nodes.index(node)
            return lambda inputs, outputs: inputs[position]
        example = plain_example(result, history)
        if node not in made and not (example.requires_grad and example.is_leaf):
            made.append(node)
            return lambda inputs, outputs: next(outputs)
    is_new = result.source is None and id(result) not in arguments.variable_ids
    if kind in _SEQUENCES[:2] and is_new and id(result) not in history.escaped:
        parts = [result_builder(item, arguments, history, made) for item in result.items]  # type: ignore[attr-defined]
        return lambda inputs, outputs: kind(
            [part(inputs, outputs) for part in parts], mutation_type=ValueMutationNew()
        )
    raise NoTemplate(f"a result is a {kind.__name__} that cannot be made anew")
