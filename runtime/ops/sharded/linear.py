"""Sharded linears with their collectives, adapter included: the ops that MC2 fuses.

Adapters come in whole, and their gradients are this rank's terms, for an `CopyToRegion` to sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lorapass.errors import ModelError
from lorapass.runtime.core.sharding import COLUMN, Sharding, TpGroup
from lorapass.runtime.kernels.interface import Live
from lorapass.runtime.ops.collectives import TokenSpans, group_of
from lorapass.runtime.ops.linear.lora_linears import LoraLinears
from lorapass.runtime.ops.sharded import sequence_parallel, tensor_parallel
from lorapass.runtime.transports.interface import Transport

NEVER = 2**62


@dataclass(frozen=True)
class ShardedLinears(LoraLinears):
    """Columns that share an input, or one row.

    `splits_tokens` says that a column's input, or a row's result, is a token shard. The matmul is
    fused with its collective from `fused_from` tokens on: through shared memory, and otherwise.
    """

    splits_tokens: bool = False
    fused_from: tuple[int, int] = (NEVER, NEVER)

    @property
    def __name__(self) -> str:
        return "lora_linears"

    @property
    def sharding(self) -> Sharding:
        assert self.sites[0].sharding is not None
        return self.sites[0].sharding

    @property
    def is_column(self) -> bool:
        return self.sharding.role == COLUMN

    @property
    def tp_group(self) -> TpGroup:
        return self.sharding.tp_group

    def __call__(
        self,
        x: Tensor,
        operands: Sequence[Sequence[Any]],
        dtypes: Sequence[torch.dtype],
        leading: Sequence[int] | None = None,
        *,
        live: Live | None = None,
        ends_region: bool = False,
    ) -> tuple[Tensor, ...]:
        """`leading` has the whole input's sizes but the last, if `x` is a token shard."""
        frozen = (tensor for site in operands for tensor in site[:2] if tensor is not None)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in frozen):
            raise ModelError("a sharded linear's own weight and bias cannot be trained")
        tokens = TokenSpans(
            self.tp_group, tuple(x.shape[:-1] if leading is None else leading), live
        )
        nodes = sequence_parallel if self.splits_tokens else tensor_parallel
        function = nodes.ColumnLinear if self.is_column else nodes.RowLinear
        return function.apply(self, dtypes, tokens, x, *(t for site in operands for t in site))

    def transport(self, like: Tensor, tokens: int) -> Transport:
        group = group_of(self.tp_group)
        return group.transport(like, tokens >= self.fused_from[not group.shares_memory(like)])

    def describe(self) -> str:
        tokens = ", tokens split" if self.splits_tokens else ""
        fused = ", mc2" if min(self.fused_from) < NEVER else ""
        return f"{super().describe()}; {self.sharding.role}{tokens}{fused}"
