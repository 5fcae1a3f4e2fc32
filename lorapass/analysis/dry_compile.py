"""Trace a weightless model and run the passes, as a first step would, but compute nothing."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from lorapass.bind.bind import weight_names
from lorapass.capture.dynamo import Traced, own_size_history, placeholder_results
from lorapass.capture.example_inputs import call_on, is_exported
from lorapass.capture.repeated_layers import LayerPattern, leaving_out
from lorapass.capture.towers import tower_paths
from lorapass.capture.transformers_calls import adopt_checkpointing, prepare_router_outputs
from lorapass.compiler.compile import compile_program, program_from_dynamo, raising_when_called
from lorapass.compiler.foreign import foreign_plan
from lorapass.costs.liveness import Block, Outline
from lorapass.costs.values import Values
from lorapass.decide.decisions import Decisions
from lorapass.errors import PassError, PlanError
from lorapass.passes.analysis.snapshots import Graphs
from lorapass.passes.fuse.fuse_siblings import FuseSiblings, sibling_groups
from lorapass.passes.ir.program import Program, Skip, Variant
from lorapass.passes.ir.sizes import SizeValues, known_sizes
from lorapass.passes.ir.target import Target
from lorapass.runtime.core.tensor_type import PACKED_COUNTS
from lorapass.runtime.ops.linear.site_op import share_of
from lorapass.runtime.quant.bitsandbytes import JoinPacked
from lorapass.utils.loss_output import loss_or_output
from lorapass.utils.text import first_line
from lorapass.utils.wrapped_models import is_within

# No other size of a model is likely to be one of these, or to follow from them by chance.
_ODD_ROWS, _ODD_TOKENS = (5, 13), (11, 17)


class _Call(NamedTuple):
    """One run of a graph. `sizes` has what its symbols were, in a batch of `shape`."""

    outline: Outline
    names: Mapping[fx.Node, str]
    sizes: Mapping[Any, int]
    shape: tuple[int, int]
    number: int


class DryCompilation:
    """What the passes do to a model: its graphs, what they skip, and the blocks to cost.

    Args:
        weightless: A weightless copy of the model, bound under `decisions` unless it `is_foreign`.
        decisions: With the plan, the example and the user's passes.
        pattern: The model's layers. Those that repeat another are not traced: see `repeats`.
        target_for: The target to compile for, given a plan's `precision`.
        is_foreign: Whether the model keeps PEFT's adapters, as under `backend="lorapass"`.
        unpadded: The share of a batch's tokens that a packed graph is taken to compute.
    """

    def __init__(
        self,
        weightless: nn.Module,
        decisions: Decisions,
        pattern: LayerPattern,
        target_for: Callable[[str], Target],
        is_foreign: bool = False,
        unpadded: float = 1,
    ) -> None:
        self._weightless, self._decisions, self._layer_pattern = weightless, decisions, pattern
        self._target_for, self._is_foreign, self._unpadded = target_for, is_foreign, unpadded
        self.target = target_for(decisions.plan.precision)
        self._names = weight_names(weightless, decisions)
        self._blocks: dict[Hashable, list[Block]] = {}
        sites = {each.site for each in (*decisions.tables, *decisions.sites)}
        self._shares = [tuple(share_of(s, at) for s in sites) for at in range(decisions.plan.tp)]
        self.fused: list[list[str]] = []
        self.repeats = _repeats(weightless, decisions, pattern)
        has_ended = self._trace()
        if self.repeats and not (has_ended and self._has_separate_layers()):
            self.repeats = {}
            self._trace()
        self.fused = self._with_repeats(self.fused, lambda group: group[0], _renamed_all)
        self.skipped += (
            dataclasses.replace(skip, name=_renamed(skip.name, first, layer))
            for skip in list(self.skipped)
            for layer, first in self.repeats.items()
            if pattern.layer_of(skip.name) == first
        )

    @property
    def is_one_graph(self) -> bool:
        return len(self._calls) == 1

    @property
    def gaps(self) -> list[str]:
        """Why the estimates may be too low."""
        return [
            skip.reason
            for skip in self.skipped
            if skip.by == "trace" and skip.name in ("model", "example")
        ]

    @property
    def unreached_towers(self) -> list[str]:
        """A multimodal model's towers, unless the example has led through one."""
        towers = tower_paths(self._weightless)
        read = {name for call in self._calls for name in call.names.values()}
        return [] if any(is_within(name, path) for name in read for path in towers) else towers

    @property
    def has_tokens(self) -> bool:
        """Whether a row of the model's input is a sequence, unlike a vector or an image."""
        if not self._calls:
            return True
        main = next(_tensors(self._decisions.example or {}), torch.empty(0))
        is_traced_for_any = any(call.shape[1] in call.sizes.values() for call in self._calls)
        return bool(self._shape[1]) and (is_traced_for_any or not main.is_floating_point())

    def costed_shape(self, batch_shape: tuple[int, int]) -> tuple[int, int]:
        """The rows and tokens that such a batch has here. A static graph has only the example's."""
        if self._calls and not any(call.sizes for call in self._calls):
            batch_shape = max(self._shape[0], 1), self._shape[1]
        return batch_shape if self.has_tokens else (batch_shape[0], 1)

    def blocks(self, rows: int, tokens: int, tp_rank: int, on_gpu: bool) -> list[Block]:
        """The whole model's blocks, for a micro-batch of that shape on one rank."""
        plan = self._decisions.plan
        has_more_tokens = plan.sp and tp_rank < rows * tokens % plan.tp
        key = rows, tokens, self._shares[tp_rank], has_more_tokens, on_gpu
        if key not in self._blocks:
            blocks: list[Block] = []
            for number, call in enumerate(self._calls):
                values = Values(self._sizes(call, rows, tokens, tp_rank), rows * tokens, on_gpu)
                blocks += call.outline.blocks(values, call.names, number)
            self._blocks[key] = self._with_repeats(blocks, _last_weight, _renamed_block)
        return self._blocks[key]

    def record_sizes(self, rows: int, tokens: int) -> None:
        """Let the graphs show their symbolic sizes as they are in a micro-batch of that shape."""
        for call in self._shown_calls:
            self.graphs.sizes[call.number] = self._sizes(call, rows, tokens, 0)

    def _sizes(self, call: _Call, rows: int, tokens: int, tp_rank: int) -> SizeValues:
        """The values of a graph's symbolic sizes in a batch of that shape.

        A dynamic size that followed from the example's shape follows from the batch's.
        """

        def derived(rows: int, tokens: int) -> list[int]:
            return [rows * (tokens - 1), tokens + 1, tokens - 1, rows * tokens, tokens, rows]

        asked = dict(zip(derived(*call.shape), derived(rows, tokens), strict=True))
        known = {symbol: asked.get(size, size) for symbol, size in call.sizes.items()}
        count = math.ceil(self._unpadded * rows * tokens)
        counts = dict.fromkeys(PACKED_COUNTS, count) if self._unpadded < 1 else {}
        return SizeValues(known, self._decisions.plan.tp, tp_rank, counts)

    def _with_repeats(
        self, items: list[Any], name_of: Callable[[Any], str], renamed: Callable[..., Any]
    ) -> list[Any]:
        """The items, and among them a renamed copy for each layer that was left out."""
        if not self.repeats:
            return items
        layers = [self._layer_pattern.layer_of(name_of(item)) for item in items]
        own = defaultdict(list)
        for layer, item in zip(layers, items, strict=True):
            own[layer].append(item)
        following: dict[str, list[Any]] = defaultdict(list)
        previous = ""
        for layer in self._layer_pattern.layers:
            if (first := self.repeats.get(layer)) is not None:
                following[previous] += (renamed(item, first, layer) for item in own[first])
            elif own[layer]:
                previous = layer
        found = []
        for layer, item in zip(layers, items, strict=True):
            found.append(item)
            if layer is not None and item is own[layer][-1]:
                found += following[layer]
        return found

    def _has_separate_layers(self) -> bool:
        """Whether the blocks of the layers that stand for others hold nothing else."""
        repeats, self.repeats = self.repeats, {}
        blocks = self.blocks(2, 2, 0, on_gpu=False)
        self.repeats = repeats
        self._blocks.clear()
        owners = [
            {self._layer_pattern.layer_of(name) for name in block.weights} for block in blocks
        ]
        firsts = set(repeats.values())
        mixed = any(len(layers) > 1 and layers & firsts for layers in owners)
        return not mixed and firsts <= set().union(*owners)

    def _trace(self) -> bool:
        """Trace and compile the model afresh. Returns whether it has reached the end."""
        self.graphs = Graphs()
        self.skipped: list[Skip] = []
        self.fused = []
        self._calls: list[_Call] = []
        self._shown_calls: list[_Call] = []
        self._compiled = 0
        if (example := self._decisions.example) is None:
            reason = "no input is known, so the estimates lack activations and FLOPs; pass example="
            self.skipped.append(Skip("model", "trace", reason))
            return True
        self._weightless.train()
        if not self._is_foreign:
            adopt_checkpointing(self._weightless)
            prepare_router_outputs(self._weightless, {})
        # A user's torch.compile returns all that the model does, and `step` only the loss.
        keep = None if self._is_foreign else loss_or_output
        traced = Traced(self._weightless.forward, self._backend, self._decisions.plan.pp > 1, keep)
        try:
            with (
                torch.random.fork_rng(devices=[]),
                torch.enable_grad(),
                own_size_history(),
                leaving_out(self._weightless, self._layer_pattern, self.repeats),
            ):
                is_fixed = is_exported(self._weightless)
                self._run(traced, example if is_fixed else _distinguishable(example))
                if len(self._calls) > 1:
                    self._run_again(traced, example)
        except (PassError, PlanError):
            raise
        except Exception as error:
            reason = f"it stopped early, and the estimates lack the rest: {first_line(error)}"
            self.skipped.append(Skip("model", "trace", reason))
            return False
        return True

    def _run(self, traced: Traced, example: Mapping[str, Any]) -> None:
        self._calls, self._shape = [], _shape_of(example)
        self._shown_calls = self._shown_calls or self._calls
        call_on(traced, example)

    def _run_again(self, traced: Traced, example: Mapping[str, Any]) -> None:
        """Run the model on another shape.

        After a graph break, Dynamo makes a size dynamic only once it has seen it change.
        """
        shown = self.graphs, self.fused, self.skipped
        self.graphs, self.fused, self.skipped = Graphs(), [], []
        try:
            self._run(traced, _resized(example, _ODD_ROWS[1], _ODD_TOKENS[1]))
        except (PassError, PlanError):
            raise
        except Exception:
            self._calls = self._shown_calls
            reason = "it takes no other shape, so what follows a graph break is costed at this one"
            shown[2].append(Skip("example", "trace", reason))
        self.graphs, self.fused, self.skipped = shown

    def _backend(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        try:
            return self._compile(module, inputs)
        except PassError as error:
            return raising_when_called(error)

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """Run the passes. The function returned only records its call, and gives zeros."""
        stand_in, decisions = placeholder_results(module), self._decisions

        def observe(step: str, program: Program) -> None:
            for number, stage in enumerate(program.stages):
                self.graphs.record(step, stage, number)
            if not program.stages:
                self.graphs.record(step, program)
            if step == FuseSiblings.name:
                self.fused += _named_siblings(program)

        program, plan = program_from_dynamo(module, inputs, self._names), decisions.plan
        if self._is_foreign and plan.precision == "auto":
            plan = foreign_plan(program, recompute=plan.recompute)
        self.target = self._target_for(plan.precision)
        compilation = compile_program(
            program,
            plan,
            passes=decisions.passes,
            target=self.target,
            holders=decisions.holders_by_name,
            stages=len(decisions.pipeline.costs),
            is_foreign=self._is_foreign,
            observe=observe,
        )
        self.skipped += compilation.finished(Variant(scales_gradients=self._is_foreign)).skipped
        outline, number = Outline(compilation.shared), self._compiled
        self._compiled += 1

        def run(*values: Any) -> Any:
            # After a graph break, one graph may serve every layer.
            given = zip(outline.program.graph.find_nodes(op="placeholder"), values, strict=True)
            names = {node: self._names[id(v)] for node, v in given if id(v) in self._names}
            sizes = known_sizes(outline.program, values)
            self._calls.append(_Call(outline, names, sizes, self._shape, number))
            return stand_in(*values)

        return run


def _repeats(weightless: nn.Module, decisions: Decisions, pattern: LayerPattern) -> dict[str, str]:
    """A map from each layer that need not be traced to the one that stands for it."""
    treatments: dict[str | None, list[Hashable]] = defaultdict(list)
    for each in decisions.sites:
        treatments[pattern.layer_of(each.name)].append((each.site, each.rank))
    trained = {
        pattern.layer_of(path) for path, p in weightless.named_parameters() if p.requires_grad
    }
    for path in decisions.trained:
        if (layer := pattern.layer_of(path)) is not None:
            treatments[layer].append(path.removeprefix(layer))
    # Before the first trained weight, nothing has a backward pass.
    first = next((layer for layer in pattern.layers if layer in trained), None)
    before = {*itertools.takewhile(lambda layer: layer != first, pattern.layers), first}
    # Each stage needs a weight of its own for the graph to be cut.
    starts = {decisions.stage_of(site): site.name for site in reversed(decisions.sites)}

    def treatment(layer: str) -> Hashable:
        is_checkpointed = getattr(weightless.get_submodule(layer), "gradient_checkpointing", False)
        return *treatments[layer], layer in before, bool(is_checkpointed)

    return pattern.repeats(treatment, {pattern.layer_of(name) or "" for name in starts.values()})


def _named_siblings(program: Program) -> list[list[str]]:
    """The sites in each fused op. A weight of bitsandbytes' is named after its packed codes."""
    copied = {
        node.name: program.name_of(node.all_input_nodes[0])
        for node in program.nodes
        if isinstance(node.target, JoinPacked)
    }
    return [[copied.get(name, name) for name in group] for group in sibling_groups(program)]


def _last_weight(block: Block) -> str:
    """The weight that tells a block's layer: an embedding may come before a layer's own."""
    return block.weights[-1] if block.weights else ""


def _renamed(name: str, old: str, new: str) -> str:
    return name.replace(f"{old}.", f"{new}.")


def _renamed_all(names: Sequence[str], old: str, new: str) -> list[str]:
    return [_renamed(name, old, new) for name in names]


def _renamed_block(block: Block, old: str, new: str) -> Block:
    exchanges = tuple(
        each._replace(
            collective=each.collective._replace(name=_renamed(each.collective.name, old, new))
        )
        for each in block.exchanges
    )
    weights = tuple(_renamed_all(block.weights, old, new))
    mark = block.mark and (block.mark, new)
    return dataclasses.replace(block, weights=weights, exchanges=exchanges, mark=mark)


def _tensors(example: Mapping[str, Any]) -> Iterator[Tensor]:
    return (value for value in example.values() if isinstance(value, Tensor) and value.ndim)


def _shape_of(example: Mapping[str, Any]) -> tuple[int, int]:
    """Rows and tokens, as `Traced` makes them dynamic. 0 for what the example lacks."""
    main = next(_tensors(example), torch.empty(0))
    return len(main), main.shape[1] if main.ndim > 1 + main.is_floating_point() else 0


def _distinguishable(example: Mapping[str, Any]) -> Mapping[str, Any]:
    """An example whose rows and tokens can be told apart. Dynamo takes a size of 1 as fixed."""
    rows, tokens = _shape_of(example)
    tokens = _ODD_TOKENS[0] if tokens == 1 else tokens
    if rows == 1 or rows == tokens:
        rows = next(odd for odd in _ODD_ROWS if odd != tokens)
    return example if (rows, tokens) == _shape_of(example) else _resized(example, rows, tokens)


def _resized(example: Mapping[str, Any], rows: int, tokens: int) -> dict[str, Any]:
    """The example with its rows and tokens repeated or cut."""
    old = _shape_of(example)

    def resize(value: Any) -> Any:
        for dim, size in enumerate((rows, tokens) if isinstance(value, Tensor) else ()):
            if old[dim] and value.shape[dim : dim + 1] == (old[dim],):
                value = value.index_select(dim, torch.arange(size) % old[dim])
        return value

    return {name: resize(value) for name, value in example.items()}
