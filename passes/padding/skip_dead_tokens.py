"""The pass that tells linears and attention which tokens they need to compute."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorapass.passes.ir.edit import call, item, replace
from lorapass.passes.ir.ops import CASTS, LAYOUT, POINTWISE, op_name
from lorapass.passes.ir.program import Program, Skip
from lorapass.passes.ir.sizes import Sizes
from lorapass.passes.ir.values import is_tensor, type_of, types_in
from lorapass.passes.padding.needs import ALL, Needs, is_linear, mask_of
from lorapass.passes.target import has_gpu_forms, operations_of
from lorapass.runtime.ops.attention.native import Attention
from lorapass.runtime.ops.live_tokens import LiveQueries, LiveTokens
from lorapass.runtime.ops.loss.head_loss import HeadLoss, token_numbers
from lorapass.runtime.ops.loss.lazy_logits import Deferred

SOME_PADDING = "some padding"
PADDING_ON_A_GPU = Skip(
    SOME_PADDING,
    "skip-dead-tokens",
    "on a GPU, matmuls run on every token: only attention and the loss leave padding out",
)
_SAME_UNDER_AUTOCAST = LAYOUT | POINTWISE | CASTS


@dataclass(frozen=True)
class SkipDeadTokens:
    """Shapes stay. At a dead token a value may be anything finite, and its gradient is 0."""

    name = PADDING_ON_A_GPU.by

    def apply(self, program: Program) -> None:
        losses: list[Any] = [node for node in program.nodes if isinstance(node.target, HeadLoss)]
        if losses and has_gpu_forms(program):
            program.skipped.append(PADDING_ON_A_GPU)
            return
        if not losses or operations_of(program) is None:
            return
        loss, has_logits = losses[-1], any(isinstance(n.target, Deferred) for n in program.nodes)
        mask = _attention_mask(program) if has_logits else None
        # Without a mask no token is padding, and a run without gradients is made for its logits.
        if has_logits and (mask is None or not type_of(loss).requires_grad):
            return
        _number_tokens_from_sizes(program)
        needs = Needs(program, loss)
        linears = [node for node in program.nodes if is_linear(node) and node in needs.of]
        whole = [node for node in linears if needs.of[node].level == ALL]
        shortfall = _shortfall(needs.of[whole[-1]].cause, len(whole), len(linears)) if whole else ""
        if shortfall:
            program.skip(SOME_PADDING, self, shortfall)
        if len(whole) == len(linears) or (has_logits and not needs.attentions):
            return
        live = _find_live_tokens(program, loss, needs, shortfall, mask)
        if live is None:
            program.skip("padding", self, "it is computed: the labels or masks come too late")
            return
        for node in linears:
            if (level := needs.of[node].level) != ALL:
                node.update_kwarg("live", live[level])
        narrowed: dict[Any, fx.Node] = {}
        for node in reversed(needs.attentions):
            if isinstance(node.target, Attention) and node.args[4] is not None:
                arguments = node.args[4], live[needs.of[node].level]
                if arguments not in narrowed:
                    narrowed[arguments] = call(node, LiveQueries(), arguments, None)
                node.update_arg(4, narrowed[arguments])


def _attention_mask(program: Program) -> fx.Node | None:
    inputs = program.graph.find_nodes(op="placeholder")
    named = (node for node in inputs if node.name.rstrip("_").endswith("attention_mask"))
    return next((node for node in named if is_tensor(node) and type_of(node).ndim == 2), None)


def _shortfall(cause: Any, count: int, total: int) -> str:
    why = "the model returns a value for each token"
    if cause.op != "output":
        why = f"{op_name(cause) or cause.name} may need them"
    return f"{count} of {total} matmuls run on every token: {why}"


def _number_tokens_from_sizes(program: Program) -> None:
    """Then the numbers do not wait for the last layer."""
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
    """Nodes at the top of the graph, one for each level of need."""
    sizes, shape = Sizes(program), type_of(loss.args[0]).shape[:-1]
    masks = dict.fromkeys((mask_of(each), type_of(each).shape[2]) for each in needs.attentions)
    if not sizes.can_build((*shape, *(length for _, length in masks))):
        return None
    built = [(mask, sizes.build(length)) for mask, length in masks]
    arguments = (sizes.build(math.prod(shape)), loss.args[2], loss.args[3], built, attention_mask)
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
    found = call(top, LiveTokens(loss.target.ignore_index, shortfall), arguments, (None, None))
    levels = [item(top, found, level) for level in range(ALL)]
    for node in (found, *levels):
        node.meta.pop("recompute", None)
    return levels


def _ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return found


def _can_run_first(node: fx.Node) -> bool:
    """Whether it gives the same in any order, under any mode and on any stage."""
    name, kinds = op_name(node), list(types_in(node))
    if any(
        tensor_type.mutated or tensor_type.requires_grad or tensor_type.is_parameter
        for tensor_type in kinds
    ):
        return False
    if node.op in ("placeholder", "get_attr") or name in _SAME_UNDER_AUTOCAST:
        return True
    is_exact = not any(tensor_type.dtype.is_floating_point for tensor_type in kinds)
    return is_exact and bool(name) and not name.startswith(("rand", "bernoulli", "multinomial"))
