"""Run a half-precision model's activations in fp32, while its weights stay as they are stored.

Rounding the residual stream and the norms causes most of the gradient error of a bf16 model.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorapass.passes.analysis.aliasing import may_alias, shares_memory, stops_gradient
from lorapass.passes.ir.edit import after, cast, copy_input
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait, is_opaque, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of, types_in, value_of
from lorapass.passes.pattern import ANY, op
from lorapass.runtime.core.tensor_type import HALF_DTYPES, TensorType
from lorapass.runtime.core.traits import Trait

_AUTOCAST = op("_enter_autocast", ..., enabled=ANY.where(lambda enabled: enabled is not False))
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_BIT_CAST = op("view", ANY, ANY.where(lambda dtype: isinstance(dtype, torch.dtype)))


@dataclass(frozen=True)
class WidenActivations:
    """Turns half-precision activations into fp32. The graph's inputs and results keep theirs."""

    name = "widen-activations"

    def apply(self, program: Program) -> None:
        inputs = [n for n in program.nodes if n.op == "placeholder" or has_trait(n, Trait.WEIGHT)]
        halves = {each.dtype for node in inputs for each in types_in(node)} & set(HALF_DTYPES)
        if not halves:
            return
        rewrite = _Widening(program, halves)
        if reason := self._fallback_reason(program, rewrite):
            cost = "they stay in half precision, so gradients are less exact"
            program.skip("activations", self, f"{cost}: {reason}")
        else:
            rewrite.run()

    def _fallback_reason(self, program: Program, rewrite: "_Widening") -> str | None:
        if program.target.autocast or any(map(_AUTOCAST.match, program.nodes)):
            return "autocast chooses the dtypes"
        for node in rewrite.as_traced - {program.output}:
            # A cast copies, so a write to either side would be lost to the other.
            touched = [node] if node.op == "placeholder" else tensor_inputs(node)
            if any(k.mutated and k.dtype in rewrite.halves for n in touched for k in types_in(n)):
                return f"{node.name} holds or reads a tensor that is changed in place"
        return None


class _Widening:
    """The rewrite of one program, whose dtypes among `halves` become fp32."""

    def __init__(self, program: Program, halves: set[torch.dtype]) -> None:
        self.program, self.halves = program, halves
        self.traced_values = {node: value_of(node) for node in program.nodes}
        self.shared_views = _shared_views(program.output)
        self.restored: dict[fx.Node, fx.Node] = {}
        self.as_traced = self._nodes_that_run_as_traced()
        self.widened: dict[fx.Node, fx.Node] = {}

    def _nodes_that_run_as_traced(self) -> set[fx.Node]:
        """Inputs, unknown ops, and ops on whole weight matrices, which are too large to copy."""
        matrices: set[fx.Node] = set()
        kept: set[fx.Node] = set()
        for node in self.program.nodes:
            is_item = op_name(node) == "getitem"
            reads_matrix = any(source in matrices for source in node.all_input_nodes)
            is_matrix = is_tensor(node) and type_of(node).is_parameter and type_of(node).ndim > 1
            views_matrix = reads_matrix and (is_item or has_trait(node, Trait.PERMUTE))
            if is_matrix or views_matrix or has_trait(node, Trait.WEIGHT):
                matrices.add(node)
            any_dtype = has_trait(node, Trait.ANY_DTYPE | Trait.POINTWISE | Trait.CAST)
            is_fixed = is_opaque(node) or has_trait(node, Trait.LAZY) or _BIT_CAST.match(node)
            unpacks_kept = is_item and operands(node).x in kept and not is_tensor(operands(node).x)
            # Its kernel is small, and most CPUs convolve many times slower in half precision.
            if op_name(node) in _CONVOLUTIONS and not self.program.target.is_gpu:
                continue
            if is_fixed or node in matrices or unpacks_kept or (reads_matrix and not any_dtype):
                kept.add(node)
        return kept.union(self.shared_views)

    def run(self) -> None:
        for node in self.program.nodes:
            if node in self.as_traced:
                self._restore_inputs(node)
            else:
                must_copy = self._must_copy(node)
                self._widen(node)
                if must_copy:
                    copy_input(node)

    def _restore_inputs(self, node: fx.Node) -> None:
        """Give a node that runs as traced its inputs in the dtypes that they had."""
        if has_trait(node, Trait.LAZY):
            return  # It starts with a linear of ours, which takes any dtype.
        for source in node.all_input_nodes:
            if is_tensor(source):
                node.replace_input_with(source, self._restored(node, source))

    def _restored(self, reader: fx.Node, source: fx.Node) -> fx.Node:
        """The `source` in its traced dtype. A result and its returned views have one such copy."""
        dtype = self.traced_values[source].dtype
        if self.shared_views.get(reader) is source and source not in self.restored:
            self.restored[source] = cast(after(source), source, dtype)
        return self.restored.get(source) or cast(reader, self._latest(source), dtype)

    def _latest(self, source: fx.Node) -> fx.Node:
        """The tensor itself, or its widened copy if the writes have gone to that."""
        return self.widened.get(source, source) if type_of(source).mutated else source

    def _must_copy(self, node: fx.Node) -> bool:
        """Whether it is a cast that no longer converts, and a write or `no_grad` would show it."""
        if not has_trait(node, Trait.CAST) or not is_tensor(node):
            return False
        old, new = self.traced_values[tensor_inputs(node)[0]], type_of(node)
        is_idle = old.dtype != new.dtype and self._wide(old.dtype) == self._wide(new.dtype)
        return is_idle and (old.mutated or new.mutated or stops_gradient(node))

    def _widen(self, node: fx.Node) -> None:
        if has_trait(node, Trait.ANY_DTYPE):
            for source in filter(is_tensor, node.all_input_nodes):
                node.replace_input_with(source, self._latest(source))
        else:
            for source in node.all_input_nodes:
                if is_tensor(source) and type_of(source).dtype in self.halves:
                    if type_of(source).is_parameter:
                        self.widened[source] = cast(node, source, torch.float32)
                    elif source not in self.widened:
                        self.widened[source] = cast(after(source), source, torch.float32)
                    node.replace_input_with(source, self.widened[source])
        if node.op == "call_method" and node.target in ("half", "bfloat16"):
            node.target = "float" if type_of(node).dtype in self.halves else node.target
        node.args = fx.node.map_aggregate(node.args, self._wide)
        node.kwargs = fx.node.map_aggregate(node.kwargs, self._wide)
        value = value_of(node)
        node.meta["value"] = (
            tuple(map(self._wide, value)) if isinstance(value, tuple) else self._wide(value)
        )

    def _wide(self, value: Any) -> Any:
        if isinstance(value, TensorType):
            return value.but(dtype=self._wide(value.dtype))
        return torch.float32 if isinstance(value, torch.dtype) and value in self.halves else value


def _shared_views(output: fx.Node) -> dict[fx.Node, fx.Node]:
    """The views that lead to a result from an input or from another result, each with its source.

    The caller may write through them, as the rest of a model does after a graph break.
    """
    found: dict[fx.Node, fx.Node] = {}
    for node in output.all_input_nodes:
        chain: dict[fx.Node, fx.Node] = {}
        while (source := _source_of_view(node)) is not None:
            chain[node], node = source, source
            if node.op == "placeholder" or output in node.users:
                found.update(chain)
    return found


def _source_of_view(node: fx.Node) -> fx.Node | None:
    sources = tensor_inputs(node)
    if not sources or not may_alias(node) or has_trait(node, Trait.IN_PLACE):
        return None
    example = node.meta.get("example_value")
    first = example[0] if isinstance(example, tuple) else example
    is_view = isinstance(first, torch.Tensor) and first._is_view()
    return sources[0] if is_view or shares_memory(node, sources[0]) else None
