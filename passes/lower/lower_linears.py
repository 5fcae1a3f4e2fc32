"""Rewrite lifted linears into the quantized-base LoRA op."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorapass.passes.canonicalize.lift_experts import plain_stack_site
from lorapass.passes.ir.edit import call, erase_unused, item, replace
from lorapass.passes.ir.operands import argument
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import type_of
from lorapass.passes.tensor_parallel.sharded_linear import lower_sharded, lower_sharded_experts
from lorapass.runtime.eager.lazy_weight import lazy_weight
from lorapass.runtime.ops.linear.lora_experts import LoraExperts
from lorapass.runtime.ops.linear.lora_linears import LoraLinears
from lorapass.runtime.ops.linear.site import Site
from lorapass.runtime.ops.sharded.embedding import ShardedEmbedding
from lorapass.runtime.quant.format import WeightFormat


@dataclass(frozen=True)
class LowerLinears:
    """Joins each weight with its matmul, so that the decoded matrix is never formed."""

    compute_dtype: torch.dtype
    name = "lower-linears"

    def apply(self, program: Program) -> None:
        for node in program.nodes:
            if op_name(node) == "lifted_linear":
                self._lower(node)
            elif op_name(node) == "lifted_expert_linear":
                self._lower_experts(node)
            elif op_name(node) == "embedding":
                _lower_embedding(node)
        erase_unused(program)
        for node in program.nodes:
            if op_name(node) == "site_weight":
                node.target = lazy_weight
                # Past a graph break it may still meet its matmul. If not, it says so itself.
                if list(node.users) != [program.output]:
                    reason = "its weight is used outside its matmul, where it is decoded whole"
                    program.skip(program.name_of(node.all_input_nodes[0]), self, reason)

    def _lower(self, node: fx.Node) -> None:
        arguments: Any = node.args
        x, weight, bias, transposed, dtype = arguments
        if op_name(weight) == "site_weight":
            stored, a, b, salt, encoded, *_ = weight.args
            site, operands = Site.decode(encoded), (stored, bias, a, b, salt)
            if site.transposed != transposed:
                return
        else:
            rows, cols = type_of(weight).shape[:: -1 if transposed else 1]
            site = Site(WeightFormat("none", rows, cols), transposed)
            operands = (weight, bias, None, None, None)
        if site.sharding is not None:
            replace(node, lower_sharded(node, site, self.compute_dtype, x, operands))
            return
        op = LoraLinears((site,), self.compute_dtype)
        group = call(node, op, (x, [operands], [dtype]), (type_of(node),))
        replace(node, item(node, group, 0))

    def _lower_experts(self, node: Any) -> None:
        x, stack, routing, transposed, dtype = node.args
        if op_name(stack) == "site_weight":
            stored, a, b, salt, encoded, *_ = stack.args
            site, operands = Site.decode(encoded), (stored, None, a, b, salt)
            if site.transposed != transposed:
                return
        else:
            site = plain_stack_site(type_of(stack).shape, transposed)
            operands = (stack, None, None, None, None)
        op = LoraExperts(site, self.compute_dtype)
        if site.sharding is not None:
            replace(node, lower_sharded_experts(node, op, x, operands, routing))
            return
        group = call(node, op, (x, [operands], [dtype], routing), (type_of(node),))
        replace(node, item(node, group, 0))


def _lower_embedding(node: fx.Node) -> None:
    table = argument(node, 1, "weight")
    if op_name(table) != "site_weight" or argument(node, 3, "max_norm") is not None:
        return
    stored, a, _, _, encoded, dtype, _ = table.args
    site = Site.decode(encoded)
    if site.sharding is not None and site.is_sharded_table and a is None:
        arguments = (argument(node, 0, "input"), stored, dtype)
        replace(node, call(node, ShardedEmbedding(site.sharding), arguments, type_of(node)))
