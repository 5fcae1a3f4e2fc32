"""Run a half-precision model's activations in fp32, while its weights stay as they are stored.

Rounding the residual stream and the norms causes most of the gradient error of a bf16 model.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorapass.passes.ir.edit import after, cast
from lorapass.passes.ir.ops import CASTS, PERMUTES, POINTWISE, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of, types_in, value_of
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.quant.format import HALF_DTYPES

# Their first argument is an activation; they read the other tensors in any dtype.
_OUR_MATMULS = ("lora_linears", "lora_experts", "head_loss", "adapted_norms", "join_packed")


@dataclass(frozen=True)
class WidenActivations:
    """The graph's inputs and outputs keep their dtypes."""

    autocast: bool = False
    name = "widen-activations"

    def apply(self, program: Program) -> None:
        weights = [n for n in program.nodes if n.op == "placeholder" or _is_weight(n)]
        halves = {tensor_type.dtype for node in weights for tensor_type in types_in(node)} & set(
            HALF_DTYPES
        )
        if not halves:
            return
        rewrite = _Widening(program, halves)
        if reason := self._fallback_reason(program, rewrite):
            program.skip("activations", self, f"they stay in half precision: {reason}")
        else:
            rewrite.run()

    def _fallback_reason(self, program: Program, rewrite: "_Widening") -> str | None:
        if self.autocast or any(op_name(node) == "_enter_autocast" and node.args[2:3] != (False,)
                                for node in program.nodes):  # fmt: skip
            return "autocast chooses the dtypes"
        for node in rewrite.as_traced - {program.output}:
            # A cast copies, so a write to either side would be lost to the other.
            touched = [node] if node.op == "placeholder" else tensor_inputs(node)
            if any(k.mutated and k.dtype in rewrite.halves for n in touched for k in types_in(n)):
                return f"{node.name} holds or reads a tensor that is changed in place"
        return None


def _is_weight(node: fx.Node) -> bool:
    return op_name(node) == "lazy_weight"


def _is_bit_cast(node: fx.Node) -> bool:
    return op_name(node) == "view" and isinstance(node.args[-1], torch.dtype)


class _Widening:
    def __init__(self, program: Program, halves: set[torch.dtype]) -> None:
        self.program, self.halves = program, halves
        self.traced_values = {node: value_of(node) for node in program.nodes}
        self.as_traced = self._nodes_that_run_as_traced()
        self.widened: dict[fx.Node, fx.Node] = {}

    def _nodes_that_run_as_traced(self) -> set[fx.Node]:
        """Inputs, unknown ops, and ops on whole weight matrices, which are too large to copy."""
        matrices: set[fx.Node] = set()
        kept: set[fx.Node] = set()
        for node in self.program.nodes:
            name = op_name(node)
            reads_matrix = any(source in matrices for source in node.all_input_nodes)
            is_matrix = is_tensor(node) and type_of(node).is_parameter and type_of(node).ndim > 1
            if is_matrix or _is_weight(node) or (reads_matrix and name in PERMUTES | {"getitem"}):
                matrices.add(node)
            any_dtype = name in _OUR_MATMULS or name in POINTWISE | CASTS
            is_opaque = not name or name == "deferred" or _is_bit_cast(node)
            is_item = name == "getitem" and not is_tensor(node.args[0])
            unpacks_kept = is_item and node.args[0] in kept
            if is_opaque or node in matrices or unpacks_kept or (reads_matrix and not any_dtype):
                kept.add(node)
        return kept

    def run(self) -> None:
        for node in self.program.nodes:
            if node in self.as_traced:
                self._restore_inputs(node)
            else:
                self._widen(node)

    def _restore_inputs(self, node: fx.Node) -> None:
        if op_name(node) == "deferred":
            return  # It starts with a linear of ours, which takes any dtype.
        for source in node.all_input_nodes:
            if is_tensor(source):
                restored = cast(node, source, self.traced_values[source].dtype)
                node.replace_input_with(source, restored)

    def _widen(self, node: fx.Node) -> None:
        if op_name(node) not in _OUR_MATMULS:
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
