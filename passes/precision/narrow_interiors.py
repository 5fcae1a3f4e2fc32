"""Keep in half precision the activations that only travel from one matmul to the next.

The next matmul rounds them anyway, and they are most of what backward saves.
"""

from dataclasses import dataclass
from typing import Any

import networkx as nx
import torch
from torch import fx

from lorapass.passes.ir.edit import after, cast
from lorapass.passes.ir.operands import argument
from lorapass.passes.ir.ops import LAYOUT, POINTWISE, is_linear, op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import is_tensor, tensor_inputs, type_of, types_in, value_of
from lorapass.passes.target import operations_of
from lorapass.runtime.core.tensor_type import TensorType
from lorapass.runtime.ops.attention.native import Attention
from lorapass.runtime.ops.linear.site import activation_dtype

_CARRIERS = LAYOUT | POINTWISE | {"gated_activation", "rotary"}


@dataclass(frozen=True)
class NarrowInteriors:
    """Attention gets bf16 or fp16, and so does each stretch of simple ops between two matmuls.

    A norm that only linears read writes it too.
    """

    compute_dtype: torch.dtype
    autocast: bool = False
    name = "narrow-interiors"

    def apply(self, program: Program) -> None:
        half = activation_dtype(self.compute_dtype)
        is_unreadable = half == torch.float16 and operations_of(program) is not None
        if half == torch.float32 or is_unreadable or self.autocast:
            return
        # Without bf16 instructions, torch's attention is much slower in bf16.
        attentions = {
            node
            for node in program.nodes
            if _is_attention(node)
            and (self.compute_dtype == half or isinstance(node.target, Attention))
        }
        narrow = _interior_nodes(program, attentions)
        casts: dict[fx.Node, fx.Node] = {}
        for node in program.nodes:
            if node in narrow or node in attentions:
                self._narrow(node, casts, keep=node in narrow)
            elif op_name(node) == "frozen_rms_norm" and all(map(is_linear, node.users)):
                node.update_arg(2, half)
                node.meta["value"] = _narrowed(value_of(node), half)

    def _narrow(self, node: fx.Node, casts: dict[fx.Node, fx.Node], keep: bool) -> None:
        half = activation_dtype(self.compute_dtype)
        if _is_linear_result(node):
            _narrow_linear_result(node, half)
        else:
            # A rotary's tables are small, and it reads them in any dtype.
            for source in tensor_inputs(node)[: 1 if op_name(node) == "rotary" else None]:
                if is_tensor(source) and type_of(source).dtype == torch.float32:
                    if type_of(source).mutated:
                        casts[source] = cast(node, source, half)
                    elif source not in casts:
                        casts[source] = cast(after(source), source, half)
                    node.replace_input_with(source, casts[source])
        node.meta["value"] = _narrowed(value_of(node), half)
        if not keep:
            wide = cast(node.next, node, torch.float32)
            node.replace_all_uses_with(wide, lambda user: user is not wide)


def _interior_nodes(program: Program, attentions: set[fx.Node]) -> set[fx.Node]:
    candidates: nx.Graph[fx.Node] = nx.Graph()
    after_matmul: set[fx.Node] = set()
    for node in program.nodes:
        produces = _is_linear_result(node) or node in attentions
        if produces or any(source in after_matmul for source in tensor_inputs(node)):
            after_matmul.add(node)
            if _is_fp32(node) and (produces or op_name(node) in _CARRIERS):
                candidates.add_node(node)
                sources = [] if produces else tensor_inputs(node)
                candidates.add_edges_from((s, node) for s in sources if s in candidates)

    def is_enclosed(node: fx.Node) -> bool:
        is_source = _is_linear_result(node) or node in attentions
        sources = [] if is_source else tensor_inputs(node)
        return all(s in candidates or s not in after_matmul for s in sources) and all(
            user in candidates or is_linear(user) for user in node.users
        )

    stretches = nx.connected_components(candidates)
    return {node for stretch in stretches if all(map(is_enclosed, stretch)) for node in stretch}


def _is_attention(node: fx.Node) -> bool:
    """With an additive mask it stays in fp32: in bf16 that mask's minimum would overflow."""
    if op_name(node) != "attention" or not _is_fp32(node):
        return False
    mask = argument(node, 3, "attn_mask")
    return not is_tensor(mask) or type_of(mask).dtype == torch.bool


def _is_linear_result(node: fx.Node) -> bool:
    return op_name(node) == "getitem" and is_linear(node.args[0])


def _is_fp32(node: fx.Node) -> bool:
    kinds = list(types_in(node))
    return bool(kinds) and all(k.dtype == torch.float32 and not k.mutated for k in kinds)


def _narrow_linear_result(result: Any, half: torch.dtype) -> None:
    group, index = result.args
    dtypes, values = list(group.args[2]), list(value_of(group))
    dtypes[index], values[index] = half, _narrowed(values[index], half)
    group.update_arg(2, dtypes)
    group.meta["value"] = tuple(values)


def _narrowed(value: TensorType | tuple[TensorType, ...], half: torch.dtype) -> Any:
    if isinstance(value, tuple):
        return tuple(_narrowed(each, half) for each in value)
    return value.but(dtype=half)
