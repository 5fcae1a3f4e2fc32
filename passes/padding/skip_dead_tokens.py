"""The pass that tells linears and attention which tokens they need to compute."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorapass.passes.ir.edit import call, insert, item, replace
from lorapass.passes.ir.operands import operands
from lorapass.passes.ir.ops import has_trait, is_opaque, op_name
from lorapass.passes.ir.program import Program, Skip
from lorapass.passes.ir.sizes import Sizes
from lorapass.passes.ir.values import is_tensor, type_of, types_in
from lorapass.passes.lower.token_layouts import TokenLayouts
from lorapass.passes.padding.needs import ALL, Needs, is_dense_linear
from lorapass.runtime.core.traits import Trait
from lorapass.runtime.ops.attention.native import NativeAttention
from lorapass.runtime.ops.live_tokens import LiveQueries, LiveTokens
from lorapass.runtime.ops.loss.head_loss import token_numbers

SOME_PADDING = "some padding"
PADDING_ON_A_GPU = Skip(
    SOME_PADDING,
    "skip-dead-tokens",
    "on a GPU, matmuls run on every token: only attention and the loss leave padding out",
)
_SAME_UNDER_AUTOCAST = Trait.MOVES_DATA | Trait.POINTWISE | Trait.CAST


@dataclass(frozen=True)
class SkipDeadTokens:
    """Gives linears and attention a layout whose live tokens are those that the loss depends on.

    Shapes stay. At a dead token a value may be anything finite, and its gradient is 0.
    """

    name = PADDING_ON_A_GPU.by

    def apply(self, program: Program) -> None:
        losses: list[Any] = [node for node in program.nodes if has_trait(node, Trait.FUSED_LOSS)]
        if losses and program.target.is_gpu:
            program.skipped.append(PADDING_ON_A_GPU)
            return
        if not losses or not program.target.has_cpu_kernels:
            return
        loss, has_logits = losses[-1], any(has_trait(n, Trait.LAZY) for n in program.nodes)
        mask = _attention_mask(program) if has_logits else None
        # Without a mask no token is padding, and a run without gradients is made for its logits.
        if has_logits and (mask is None or not type_of(loss).requires_grad):
            return
        _number_tokens_from_sizes(program)
        needs = Needs(program, loss)
        linears = [node for node in program.nodes if is_dense_linear(node) and node in needs.of]
        whole = [node for node in linears if needs.of[node].level == ALL]
        shortfall = _shortfall(needs.of[whole[-1]].cause, len(whole), len(linears)) if whole else ""
        if shortfall:
            program.skip(SOME_PADDING, self, shortfall)
        if len(whole) == len(linears) or (has_logits and not needs.attentions):
            return
        live = _find_live_tokens(program, loss, needs, shortfall, mask)
        if live is None:
            reason = "it is computed, which costs time: the labels or masks come too late"
            program.skip("padding", self, reason)
            return
        for node in linears:
            if (level := needs.of[node].level) != ALL:
                operands(node).live = live[level]
        narrowed: dict[Any, fx.Node] = {}
        for node in reversed(needs.attentions):
            if isinstance(node.target, NativeAttention) and operands(node).mask is not None:
                arguments = operands(node).mask, live[needs.of[node].level]
                if arguments not in narrowed:
                    narrowed[arguments] = insert(node, LiveQueries(), *arguments)
                operands(node).mask = narrowed[arguments]


def _attention_mask(program: Program) -> fx.Node | None:
    """The graph's input of that name, which tells padding from real tokens."""
    inputs = program.graph.find_nodes(op="placeholder")
    named = (node for node in inputs if node.name.rstrip("_").endswith("attention_mask"))
    return next((node for node in named if is_tensor(node) and type_of(node).ndim == 2), None)


def _shortfall(cause: Any, count: int, total: int) -> str:
    """Why `count` of the `total` linears cannot leave tokens out."""
    why = "the model returns a value for each token"
    if cause.op != "output":
        why = f"{op_name(cause) or cause.name} may need them"
    return f"{count} of {total} matmuls run on every token: {why}"


def _number_tokens_from_sizes(program: Program) -> None:
    """Number the loss's tokens from the inputs' sizes, so as not to wait for the last layer."""
    sizes = Sizes(program)
    for node in program.graph.find_nodes(op="call_function", target=token_numbers):
        tensor_type = type_of(node)
        count = math.prod(tensor_type.shape)
        flat = call(node, torch.arange, (sizes.build(count),), tensor_type.but(shape=(count,)))
        flat.update_kwarg("device", torch.device("cpu"))
        replace(node, call(node, "view", (flat, sizes.build(tensor_type.shape)), tensor_type))


def _find_live_tokens(
    program: Program, loss: Any, needs: Needs, shortfall: str, attention_mask: fx.Node | None
) -> list[fx.Node] | None:
    """Layouts at the top of the graph, one for each level of need. None if they cannot be there."""
    sizes, count = Sizes(program), type_of(operands(loss).x).rows
    lengths = {each: type_of(each).shape[2] for each in reversed(needs.attentions)}
    if not sizes.can_build((*type_of(operands(loss).x).shape[:-1], *lengths.values())):
        return None
    layouts, masked, causal_lengths = TokenLayouts(program), [], {}
    for attention, length in lengths.items():
        if (mask := operands(attention).mask) is None:
            causal_lengths[length] = sizes.build(length)
        else:
            masked.append(layouts.of(attention) if is_tensor(mask) else mask)
    labelled = sizes.build(count), operands(loss).tokens, operands(loss).labels
    arguments = (*labelled, [*dict.fromkeys(masked)], [*causal_lengths.values()], attention_mask)
    inputs: list[fx.Node] = []
    fx.map_arg(arguments, inputs.append)
    early = _ancestors(inputs)
    if not all(map(_can_run_first, early)):
        return None
    top = next(node for node in program.nodes if node.op != "placeholder" and node not in early)
    for node in program.nodes:
        if node in early and node.op != "placeholder":
            node.meta.pop("recompute", None)
            top.prepend(node)
    found = insert(top, LiveTokens(loss.target.ignore_index, shortfall), *arguments)
    levels = [item(top, found, level) for level in range(ALL)]
    for node in (found, *levels):
        node.meta.pop("recompute", None)
    return levels


def _ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes, and all that they are computed from."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return found


def _can_run_first(node: fx.Node) -> bool:
    """Whether it gives the same in any order, under any mode and on any stage."""
    types = list(types_in(node))
    if any(
        tensor_type.mutated or tensor_type.requires_grad or tensor_type.is_parameter
        for tensor_type in types
    ):
        return False
    if node.op in ("placeholder", "get_attr") or has_trait(node, _SAME_UNDER_AUTOCAST):
        return True
    is_exact = not any(tensor_type.dtype.is_floating_point for tensor_type in types)
    return is_exact and not is_opaque(node) and not has_trait(node, Trait.RANDOM)
