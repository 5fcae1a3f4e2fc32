"""Let torch's attention skip the upper triangle when its mask turns out to be plainly causal."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lorapass.passes.ir.edit import call, replace
from lorapass.passes.ir.operands import argument
from lorapass.passes.ir.ops import op_name
from lorapass.passes.ir.program import Program
from lorapass.passes.ir.values import type_of
from lorapass.passes.target import has_gpu_forms
from lorapass.runtime.core.op import Op
from lorapass.runtime.ops.attention.causal import is_causal_mask, masked_attention


@dataclass(frozen=True)
class DetectCausalMasks:
    """A trace cannot look at a mask's values, so the graph checks each mask once per run."""

    name = "detect-causal-masks"

    def apply(self, program: Program) -> None:
        if has_gpu_forms(program):  # The check would wait for the GPU.
            return
        checks: dict[fx.Node, fx.Node] = {}
        for node in program.nodes:
            if op_name(node) != "attention" or not 3 <= len(node.args) <= 6:
                continue
            mask = None if isinstance(node.target, Op) else argument(node, 3, "attn_mask")
            if mask is None or argument(node, 5, "is_causal", False) is not False:
                continue
            tensor_type = type_of(mask)
            if tensor_type.dtype != torch.bool or tensor_type.mutated or tensor_type.ndim < 2:
                continue
            if mask not in checks:
                checks[mask] = call(node, is_causal_mask, (mask,), None)
            options: dict[str, Any] = {
                key: node.kwargs[key] for key in ("scale", "enable_gqa") if key in node.kwargs
            }
            options["dropout_p"] = argument(node, 4, "dropout_p", 0.0)
            arguments = (*node.args[:3], mask, checks[mask])
            replace(node, call(node, masked_attention, arguments, type_of(node), options))
