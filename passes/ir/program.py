"""The IR: an FX graph of torch-level ops whose tensors carry a `TensorType`."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Protocol

from torch import fx

from lorapass.passes.ir.target import Target


@dataclass(frozen=True)
class Skip:
    """Something that a pass left alone."""

    name: str
    by: str
    reason: str


@dataclass(frozen=True)
class Variant:
    """One way to run a graph. Passes read it as `program.variant`.

    Attributes:
        loss: Which of the graph's results a pipeline's stages compute. None for the first scalar.
        recomputed: Where `recompute="auto"` is short of memory: the names of the weights whose
            blocks run again in backward. The compiler changes this set before each call.
        scales_gradients: Whether nobody has scaled the loss, so that fp16 needs scales of its own.
    """

    loss: int | None = None
    recomputed: Set[str] | None = None
    scales_gradients: bool = False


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
    target: Target = field(default_factory=Target)
    variant: Variant = field(default_factory=Variant)
    # Set by `cut-stages`: then these programs run, one after another, in place of this one.
    stages: list["Program"] = field(default_factory=list)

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

    def copy(self) -> "Program":
        """A copy, which rewriting the original leaves as it is."""
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        graph.output(graph.graph_copy(self.graph, copies))
        names = {copies[node]: name for node, name in self.names.items()}
        holders = {copies[node]: stages for node, stages in self.holders.items() if node in copies}
        # FX gives each module a subclass of its own. Dynamo's base class puts off generating code.
        module = type(self.module).__bases__[0](self.module, graph)
        skipped = list(self.skipped)
        return replace(self, module=module, names=names, holders=holders, skipped=skipped)

    def name_of(self, node: fx.Node) -> str:
        """The name of a weight's site, or else the node's own."""
        return self.names.get(node, node.name)

    def skip(self, name: str, by: "Pass", reason: str) -> None:
        """Report that the pass `by` leaves `name` alone. The user gets `reason` as a notice."""
        skip = Skip(name, by.name, reason)
        if skip not in self.skipped:
            self.skipped.append(skip)


class Pass(Protocol):
    """A rewrite of a program: any object with a `name`, whose `apply` works in place.

    Example:
        class CountOps:
            name = "count-ops"

            def apply(self, program):
                print(len(program.nodes))
    """

    @property
    def name(self) -> str: ...

    def apply(self, program: Program) -> None: ...
