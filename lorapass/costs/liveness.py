"""Liveness: follow a graph's memory through forward and backward, and sum it up by block.

Blocks are the graph's segments, such as each attention and each MLP. They are what a pipeline deals
out and what is recomputed, so any plan's cost is a sum over them.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from lorapass.costs.ops import cost_of
from lorapass.costs.values import Values, item_index
from lorapass.passes.analysis.residual_blocks import segments
from lorapass.passes.ir.ops import has_trait
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, needs_gradient, tensor_inputs, type_of
from lorapass.passes.pipeline_parallel.crossings import find_crossings
from lorapass.passes.recompute import can_recompute, last_linears
from lorapass.passes.tensor_parallel.bucket_gradients import is_bucket
from lorapass.passes.tensor_parallel.traffic import collectives_of_node
from lorapass.runtime.core.op import Op
from lorapass.runtime.core.op_costs import OpCost, Work, total
from lorapass.runtime.core.rules import FORWARD, Collective
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.ops.packing import Repack


class Exchange(NamedTuple):
    """A collective, with the work that MC2 could hide it behind."""

    collective: Collective
    beside: Work
    is_recomputed: bool


@dataclass(frozen=True)
class Block:
    """The memory, work and traffic of one block, for one micro-batch.

    Sizes are in bytes, and peaks include what the block itself has saved.

    `weights` names what it reads. `mark` is that of the model's own checkpoint around it. `trained`
    is its parameters' bytes, and `summed` those of them that tensor-parallel ranks sum at the end
    of graph number `graph`. `sent` has what would cross a cut after it: bytes, and whether a
    gradient returns. `shared` is what all blocks read, such as masks, and `shared_saved` the part
    that backward needs. `freed` is what torch's ops have made and it drops in forward, and `again`
    the work of recomputing it at the end of a region. `decoded` is what a GPU needs to keep its
    quantized weights decoded.
    """

    weights: tuple[str, ...]
    graph: int
    ops: int
    mark: Any
    can_recompute: bool
    received: float
    saved: float
    freed: float
    forward_peak: float
    backward_peak: float
    shared: float
    shared_saved: float
    trained: float
    summed: int
    sent: tuple[tuple[int, bool], ...]
    forward: Work
    again: Work
    backward: Work
    exchanges: tuple[Exchange, ...]
    decoded: float = 0


@dataclass(eq=False)
class _Memory:
    """One allocation. `saver` is the first op that saves it, whose backward frees it.

    Our ops' results lie in a heap that leaves no holes.
    """

    bytes: float
    made_in: int
    is_activation: bool
    is_ours: bool = False
    last_reader: fx.Node | None = None
    last_block: int = 0
    saver: fx.Node | None = None


class Outline:
    """What the blocks of a program that is not recomputed yet are, whatever the batch."""

    def __init__(self, program: Program) -> None:
        self.program, self.segments = program, segments(program)
        inputs = program.graph.find_nodes(op="placeholder")
        self.weights = {
            node
            for node in inputs
            if node in program.names or (is_tensor(node) and type_of(node).is_parameter)
        }
        self._matrices = {n for n in self.weights if n in program.names or type_of(n).ndim > 1}
        frozen = {n for n in self._matrices if n in program.names or not needs_gradient(n)}
        self.crossings = find_crossings(program.graph, frozen, ())
        self.activations = set(self.crossings.activations)
        self.recomputable = [can_recompute(segment) for segment in self.segments]
        self.cuts = self._cuts(frozen)

    def _cuts(self, weights: set[fx.Node]) -> list[Sequence[fx.Node]]:
        """What crosses the narrowest point between each block's weights and the next one's."""
        position = {node: index for index, node in enumerate(self.crossings.activations)}
        uses = [
            [position[n] for n in nodes if n in position and weights & {*n.all_input_nodes}]
            for nodes in self.segments
        ]
        cuts: list[Sequence[fx.Node]] = []
        for before, after in itertools.pairwise([*uses, []]):
            gap = range(before[-1], after[0]) if before and after else ()
            cuts.append(
                self.crossings.live[min(gap, key=self.crossings.bytes_after)] if gap else ()
            )
        return cuts

    def blocks(
        self, values: Values, names: Mapping[fx.Node, str] | None = None, graph: int = 0
    ) -> list[Block]:
        walk = _Walk(self, values, self.program.names if names is None else names)
        return [walk.block(number, graph) for number in range(len(self.segments))]


class _Walk:
    """Follows the allocations of an outline's program, for one batch shape on one rank."""

    def __init__(self, outline: Outline, values: Values, names: Mapping[fx.Node, str]) -> None:
        self._outline, self._values, self._names = outline, values, names
        self._costs: dict[fx.Node, OpCost] = {}
        self._memory: dict[fx.Node, list[_Memory]] = {}
        # The trained parameter that a value is a view of.
        self._parameter = {node: node for node in outline.weights if needs_gradient(node)}
        self._counted: set[fx.Node] = set()
        self._summed: set[fx.Node] = set()
        for node in outline.program.graph.find_nodes(op="placeholder"):
            sizes = [] if node in outline.weights else values.bytes_of_items(node)
            self._memory[node] = [_Memory(size, -1, needs_gradient(node)) for size in sizes]
        for number, segment in enumerate(outline.segments):
            for node in segment:
                self._follow(node, number)
        everything = {memory for memories in self._memory.values() for memory in memories}
        self._shared = {m for m in everything if not m.is_activation and m.last_block > m.made_in}
        self._shared_bytes = _bytes(self._shared)
        self._shared_saved = _bytes(m for m in self._shared if m.saver is not None)
        self._streams = [m for m in everything - self._shared if m.last_block > m.made_in]

    def _follow(self, node: fx.Node, number: int) -> None:
        self._values.admit(node)
        cost = self._costs[node] = cost_of(node, self._values)
        sources = tensor_inputs(node)
        if is_bucket(node):
            self._summed.update(sources)
            self._parameter.update((user, sources[item_index(user) or 0]) for user in node.users)
        if cost.is_view and sources:
            held, index = self._memory[sources[0]], item_index(node)
            self._memory[node] = held if index is None or len(held) < 2 else [held[index]]
        else:
            is_own = node in self._outline.activations or needs_gradient(node)
            sizes, is_ours = self._values.bytes_of_items(node), isinstance(node.target, Op)
            self._memory[node] = [_Memory(size, number, is_own, is_ours) for size in sizes]
        for source in (node, *([] if item_index(node) is not None else sources)):
            for memory in self._memory[source]:
                memory.last_reader, memory.last_block = node, number
        for saved in cost.saves if needs_gradient(node) else ():
            for memory in self._memory[saved]:
                memory.saver = memory.saver or node

    def block(self, number: int, graph: int) -> Block:
        nodes = self._outline.segments[number]
        trains = [node for node in nodes if needs_gradient(node)]
        own = {m for node in nodes for s in (node, *tensor_inputs(node)) for m in self._memory[s]}
        own -= self._shared
        inside = set(nodes)
        kept = {memory for memory in own if memory.saver in inside}
        saved = _bytes(kept) + sum(self._costs[node].extra for node in trains)
        # Charged to its last reader, a layer's figure does not depend on the layer after it.
        dropped = [m for m in own if m.made_in >= 0 and m.last_block == number]
        received = [m for m in self._streams if m.made_in < number <= m.last_block]
        reads = [s for node in nodes if not self._is_plumbing(node) for s in node.all_input_nodes]
        parameters = {self._parameter[s] for s in reads if s in self._parameter} - self._counted
        self._counted |= parameters
        marks = (node.meta.get("recompute") for node in trains if self._costs[node].forward.flops)
        weights = tuple(dict.fromkeys(self._names[s] for s in reads if s in self._names))
        spared = set(last_linears(nodes))
        return Block(
            weights=weights,
            graph=graph,
            # Only the last layer repacks, and it may stand for others.
            ops=sum(not (self._is_plumbing(n) or isinstance(n.target, Repack)) for n in nodes),
            mark=next(marks, None),
            can_recompute=self._outline.recomputable[number],
            received=_bytes(memory for memory in received if memory in own),
            saved=saved,
            freed=_bytes(m for m in dropped if not (m.saver or m.is_ours)),
            forward_peak=self._forward_peak(nodes, received, kept),
            backward_peak=self._backward_peak(nodes, saved, kept),
            shared=self._shared_bytes,
            shared_saved=self._shared_saved,
            trained=sum(map(self._values.bytes, parameters)),
            summed=4 * round(sum(map(self._values.elements, parameters & self._summed))),
            sent=tuple(
                (round(self._values.bytes(value)), needs_gradient(value))
                for value in self._outline.cuts[number]
            ),
            forward=total([self._costs[node].forward for node in nodes]),
            again=total([Work(), *(self._costs[n].forward for n in nodes if n not in spared)]),
            backward=total([Work(), *(self._costs[node].backward for node in trains)]),
            exchanges=tuple(self._exchanges(nodes, weights)),
            decoded=sum(self._costs[node].decoded for node in nodes),
        )

    def _is_plumbing(self, node: fx.Node) -> bool:
        """Whether it serves all layers, so that one that stands for others must not count it."""
        return is_bucket(node) or node in self._parameter or has_trait(node, Trait.METADATA)

    def _forward_peak(
        self, nodes: Sequence[fx.Node], received: Sequence[_Memory], kept: set[_Memory]
    ) -> float:
        live, extra, peak = set(received), 0.0, 0.0
        for node in nodes:
            cost = self._costs[node]
            if cost.is_view:
                continue
            live.update(m for m in self._memory[node] if m not in self._shared)
            extra += cost.extra if needs_gradient(node) else 0
            peak = max(peak, _bytes(live) + extra + cost.scratch[0])
            live = {m for m in live if m in kept or _is_read_after(m, node)}
        return peak

    def _backward_peak(self, nodes: Sequence[fx.Node], saved: float, kept: set[_Memory]) -> float:
        """The most bytes at a time. A gradient is a `_Memory` too, as values may share one."""
        inside, output = set(nodes), self._outline.program.output
        leaving = [n for n in nodes if needs_gradient(n) and not inside.issuperset(n.users)]
        # Logits that are returned beside a loss get no gradient of their own.
        has_loss = any(self._values.elements(node) == 1 for node in leaving)
        grads = {
            node: {_Memory(self._values.bytes(node), 0, True)}
            for node in leaving
            if not self._is_plumbing(node)
            and not (has_loss and output in node.users and self._values.elements(node) > 1)
        }
        peak = 0.0
        for node in reversed(nodes):
            if node not in grads:
                continue
            cost = self._costs[node]
            sources = [
                s for s in tensor_inputs(node) if needs_gradient(s) and not self._is_plumbing(s)
            ]
            made = {
                s: grads[node]
                if cost.passes_gradient
                else {_Memory(self._values.bytes(s), 0, True)}
                for s in sources
            }
            live = set().union(*grads.values(), *made.values())
            peak = max(peak, saved + _bytes(live) + cost.scratch[1])
            del grads[node]
            for source, grad in made.items():
                earlier = grads.get(source, set())
                # The gradients of a tuple's items lie side by side, and a tensor's are summed.
                grads[source] = (earlier or grad) if is_tensor(source) else earlier | grad
            saved -= cost.extra + _bytes(memory for memory in kept if memory.saver is node)
        return peak

    def _exchanges(self, nodes: Sequence[fx.Node], weights: Sequence[str]) -> Iterable[Exchange]:
        # Recomputation stops at the last op that saves something.
        savers = (
            index
            for index, node in enumerate(nodes)
            if needs_gradient(node) and (self._costs[node].saves or self._costs[node].extra)
        )
        last = max(savers, default=-math.inf)
        for index, node in enumerate(nodes):
            for each in () if is_bucket(node) else collectives_of_node(node, self._names):
                cost, is_forward = self._costs[node], each.phase == FORWARD
                each = each._replace(bytes=self._values.number(each.bytes))
                if weights and node.all_input_nodes[0].name == each.name:
                    each = each._replace(name=f"beside {weights[-1]}")
                work = cost.forward if is_forward else cost.backward
                yield Exchange(each, work, is_forward and index <= last)


def _is_read_after(memory: _Memory, node: fx.Node) -> bool:
    return memory.last_reader is not None and memory.last_reader > node


def _bytes(memories: Iterable[_Memory]) -> float:
    return sum(memory.bytes for memory in memories)
