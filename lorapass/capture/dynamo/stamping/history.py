"""What one trace has read and changed so far."""

import collections
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

from torch import fx
from torch._dynamo import graph_bytecode_inputs
from torch._dynamo.source import CallMethodItemSource
from torch._dynamo.variables import (
    ConstantVariable,
    IteratorVariable,
    LocalGeneratorObjectVariable,
    TensorVariable,
    VariableTracker,
)
from torch._dynamo.variables.base import (
    AttributeMutationExisting,
    AttributeMutationNew,
    ValueMutationNew,
)
from torch._guards import Guard, Source

from lorapass.capture.dynamo.stamping.conditions import Question
from lorapass.capture.dynamo.stamping.paths import Path, Paths

# Dynamo advances some of these without noting a change.
ITERATORS = (IteratorVariable, LocalGeneratorObjectVariable)


class History:
    """The reads and the side effects of the trace into Dynamo's `output`.

    A module can reach the objects that were there before the trace, its arguments, and what has
    *escaped* by being stored in an older object. A template serves only the calls that find all of
    those in the same `state`.
    """

    def __init__(self, output: Any) -> None:
        self.output = output
        self.paths = Paths()
        # A tree of the paths that were read or guarded, with Dynamo's sources for each.
        self._sources: dict[Path, set[Source]] = {}
        self._children: dict[Path, list[Path]] = collections.defaultdict(list)
        self._guarded: tuple[Any, int] = None, 0
        self.aliases: list[tuple[Path, Path]] = []
        self.questions: list[Question] = []
        self.changed: list[VariableTracker] = []
        self.changes = collections.Counter[int]()
        self.escaped: dict[int, VariableTracker] = {}
        self.escaped_nodes: set[fx.Node] = set()
        self._with_attributes: dict[int, VariableTracker] = {}
        self._containers: dict[int, VariableTracker] = {}
        self._era = 0
        self._state: Hashable = None
        self._kept: list[VariableTracker] = []

    @property
    def side_effects(self) -> Any:
        return self.output.side_effects

    def note_read(self, source: Source, value: Any) -> None:
        self._sources_at(self.paths.of(source)).add(source)
        if value in self.side_effects and (first := self.side_effects[value].source) is not None:
            pair = self.paths.of(source), self.paths.of(first)
            if pair[0] != pair[1]:
                self.aliases.append(pair)

    def note_identities(self, *variables: VariableTracker) -> None:
        """Note that objects were compared or hashed. Their types decide that against a constant."""
        variables = tuple(each.unwrap() for each in variables)
        if not any(type(each) is ConstantVariable for each in variables):
            sources = (each.source for each in variables if each.source is not None)
            self.questions += (Question(self.paths.of(each), "identity") for each in sources)

    def note_lookup(self, holder: VariableTracker, name: str | None) -> None:
        """Note that an object's `__dict__` was searched for `name`, or with None was listed."""
        if holder.source is not None:
            self.questions.append(Question(self.paths.of(holder.source), "attributes", name))

    def _sources_at(self, path: Path) -> set[Source]:
        if path not in self._sources:
            self._sources[path] = set()
            if len(path) > 1:
                self._sources_at(path[:-1])
                self._children[path[:-1]].append(path)
        return self._sources[path]

    def reads_below(self, root: Path) -> Iterator[tuple[Path, list[Guard]]]:
        """Each path from `root` down that the trace has read or guarded, with its guards."""
        guards = self.output.guards.source_to_guards
        seen = self._guarded[1] if self._guarded[0] is guards else 0
        for source in itertools.islice(guards, seen, None):
            self._sources_at(self.paths.of(source)).add(source)
        self._guarded = guards, len(guards)
        waiting = [root]
        while waiting:
            path = waiting.pop()
            yield path, [guard for each in self._sources_at(path) for guard in guards.get(each, ())]
            waiting += self._children[path]

    def note_change(self, variable: VariableTracker, sets_attribute: bool) -> None:
        self.changed.append(variable)
        self.changes[id(variable)] += 1
        is_new = isinstance(variable.mutation_type, AttributeMutationNew | ValueMutationNew)
        if not is_new or id(variable) in self.escaped:
            self._state = None
            if sets_attribute:
                self._with_attributes[id(variable)] = variable
            else:
                self._containers[id(variable)] = variable
                self._era += 1

    def keep(self, variable: VariableTracker) -> None:
        """Keep a variable alive, so that its id stands for no other."""
        self._kept.append(variable)

    def forget_state(self) -> None:
        """Make `state` differ from all earlier ones."""
        self._state, self._era = None, self._era + 1

    def state(self) -> Hashable:
        """What the trace has changed of all that a module can reach. It updates `escaped`.

        An attribute that was set and then set back, as a context variable is, counts as unchanged.
        """
        if self._state is None:
            stored = [
                (holder, name, value.unwrap())
                for holder in self._with_attributes.values()
                for name, value in self.side_effects.store_attr_mutations.get(holder, {}).items()
            ]
            self.escaped, self.escaped_nodes = {}, set()
            roots = [*self._containers.values(), *(value for _, _, value in stored)]
            VariableTracker.visit(self._note_escape, roots, side_effects=self.side_effects)
            self._state = self._era, *filter(None, (self._difference(*each) for each in stored))
            if any(issubclass(type(each), ITERATORS) for each in self.escaped.values()):
                self._state = None
                return object()
        return self._state

    def _difference(self, holder: Any, name: str, value: VariableTracker) -> Hashable:
        if type(value) is not ConstantVariable:
            self.keep(value)
            return id(holder), name, id(value)
        constant = value.as_python_constant()
        is_real = type(holder.mutation_type) is AttributeMutationExisting
        real = getattr(vars(holder).get("value"), "__dict__", {}) if is_real else {}
        if name in real and real[name] is constant:
            return None
        return id(holder), name, repr(constant)

    def _note_escape(self, variable: VariableTracker) -> None:
        self.escaped[id(variable)] = variable
        if issubclass(type(variable), TensorVariable):
            self.escaped_nodes.add(variable.as_proxy().node)

    def has_changed(self, value: Any) -> bool:
        """Whether the trace has changed an object, so that its real state is out of date."""
        effects = self.side_effects
        return value in effects and effects.is_modified(effects[value])

    @property
    def item_symbols(self) -> dict[Any, Source]:
        """The symbols that Dynamo makes for the values of 0-dim tensors, whether used or not."""
        known = self.output.shape_env.var_to_sources.items()
        return {
            symbol: sources[0]
            for symbol, sources in known
            if sources and isinstance(sources[0], CallMethodItemSource)
        }

    def effects(self) -> Hashable:
        """Counts of all that Dynamo keeps outside the graph. A template adds to none of them."""
        output, effects = self.output, self.side_effects
        kept = (
            output.random_calls,
            output.backward_state,
            output.real_value_cache,
            output.register_finalizer_fns,
            output.root_tx.debug_locals,
            output.shape_env.var_to_range.keys() - self.item_symbols.keys(),
            effects.tensor_hooks,
            graph_bytecode_inputs.index_to_bytecode_constructor,
        )
        return self.state(), *map(len, kept)
