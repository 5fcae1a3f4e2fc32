"""Attention for GPUs, through torch's flash and variable-length kernels, without a mask."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.nn.attention.varlen import varlen_attn

from lorapass.notices import notice
from lorapass.runtime.core import op_costs
from lorapass.runtime.core.rules import Call
from lorapass.runtime.core.strides import with_contiguous_features
from lorapass.runtime.memory.host_copies import to_device
from lorapass.runtime.ops.attention.packing import PACKED_DIMS, whole_rows
from lorapass.runtime.ops.attention.scoring import (
    PLAIN,
    FormedTerms,
    ScoredAttention,
    Scoring,
    attend_by_formula,
    default_scale,
)
from lorapass.runtime.ops.attention.shared_keys import keys_of_each_row
from lorapass.runtime.ops.attention.varlen import Sequences, sequences_of
from lorapass.runtime.tokens.layout import TokenLayout

# torch 2.11 lets heads share keys without being asked.
_SHARED_KEYS = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)
_FEATURE_MULTIPLE = 8
# Lengths that are multiples of this are few, and mostly those of a run's every batch.
_CUDNN_TOKEN_MULTIPLE = 256


class _DeviceSequences:
    """Sequences, with their indices on a device. None stands for all tokens in their order."""

    def __init__(
        self, sequences: Sequences, device: torch.device, batch: int, queries: int, keys: int
    ) -> None:
        self.sequences, self._device = sequences, device
        self.queries = self._index(sequences.queries, batch * queries)
        self.keys = self._index(sequences.keys, batch * keys)
        self.has_window = sequences.is_causal and sequences.window < max(sequences.key_counts)
        lengths = set(zip(sequences.query_counts, sequences.key_counts, strict=True))
        is_square = sequences.query_counts == sequences.key_counts or not sequences.is_causal
        is_in_order = self.queries is None and self.keys is None
        # Then they are the rows of a batch, though packing may have made one row of them.
        self.is_plain = len(lengths) == 1 and is_square and is_in_order and not self.has_window

    @functools.cached_property
    def offsets(self) -> list[Tensor]:
        """Where each sequence starts and the last ends, among the queries and among the keys."""
        counts = self.sequences.query_counts, self.sequences.key_counts
        sums = ([0, *itertools.accumulate(each)] for each in counts)
        return [
            to_device(torch.tensor(s, dtype=torch.int32, device="cpu"), self._device) for s in sums
        ]

    def _index(self, tokens: Tensor, count: int) -> Tensor | None:
        is_all = torch.equal(tokens, torch.arange(count, device="cpu"))
        return None if is_all else to_device(tokens, self._device)


def _sequences_or_mask(
    layout: TokenLayout, device: torch.device
) -> list[_DeviceSequences] | Tensor:
    """The kernel's arguments: the layout's sequences if it has such, and else its whole mask."""
    mask = layout.mask
    assert mask is not None
    if (found := sequences_of(mask)) is None:
        notice(
            "an attention mask does not fall into sequences, so torch's attention runs with all of "
            "it: slower, and in memory that grows with the square of a row's length."
        )
        return mask.dense(device)
    return [_DeviceSequences(each, device, mask.rows, mask.queries, mask.keys) for each in found]


def _blind_queries(layout: TokenLayout, device: torch.device) -> list[tuple[slice, Tensor, slice]]:
    """For each row that has queries which see no key: its place, those queries, and its keys."""
    mask = layout.mask
    assert mask is not None
    rows, queries = (~mask.sees_any_key()).nonzero(as_tuple=True)
    if not len(rows):
        return []
    spans = torch.cat([rows[:, None], whole_rows(layout)[queries]], 1)
    distinct, counts = (
        each.tolist() for each in spans.unique_consecutive(return_counts=True, dim=0)
    )
    return [
        (slice(row, row + 1), own, slice(start, stop))
        for (row, start, stop), own in zip(
            distinct, to_device(queries, device).split(counts), strict=True
        )
    ]


@dataclass(frozen=True)
class FlashAttention(ScoredAttention):
    """The attention op of a GPU.

    `scaled_dot_product_attention` on a GPU, whose `mask` is the queries' layout. Of its `scoring`
    it takes only what becomes of blind queries.
    """

    is_causal: bool = False
    scoring: Scoring = PLAIN

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: TokenLayout | None = None,
        scale: float | None = None,
    ) -> Tensor:
        (batch,) = torch.broadcast_shapes(query.shape[:1], key.shape[:1])
        dtype = value.dtype
        if torch.is_autocast_enabled(query.device.type):
            dtype = torch.get_autocast_dtype(query.device.type)
        key, values = keys_of_each_row(key, mask), keys_of_each_row(value, mask)
        query, key, values = (_prepared(each, batch, dtype) for each in (query, key, values))
        groups = None
        if mask is not None and mask.count and key.shape[2]:
            groups = mask.derived(_sequences_or_mask, query.device)
        if groups is None or isinstance(groups, Tensor):
            result = _dense(query, key, values, scale, self.is_causal, groups)
        elif groups[0].is_plain:
            result = _as_rows(query, key, values, scale, groups[0].sequences)
        else:
            result = _by_sequence(query, key, values, scale, groups)
        if mask is not None and groups is not None and self.scoring.hidden_score is not None:
            result = self._with_blind_queries(result, query, key, values, mask, scale)
        return result.to(value.dtype)

    def _with_blind_queries(
        self,
        result: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layout: TokenLayout,
        scale: float | None,
    ) -> Tensor:
        """`result`, in which the queries that see no key have attended to their whole rows."""
        if not (found := layout.derived(_blind_queries, query.device)):
            return result
        scale = default_scale(query) if scale is None else scale
        sees_none = FormedTerms(query.new_zeros((), dtype=torch.bool))
        result = result.clone()
        for row, queries, keys in found:
            own = query[row].index_select(2, queries), key[row, :, keys], value[row, :, keys]
            attended = attend_by_formula(*own, scale, self.scoring, sees_none)
            result[row].index_copy_(2, queries, attended)
        return result

    def packed_dims(self, call: Call) -> Mapping[str, tuple[int, int]]:
        return PACKED_DIMS

    def cost(self, call: Call, rank: op_costs.Rank) -> op_costs.OpCost:
        """A mask is taken to be causal."""
        return op_costs.fused_attention(call, self.is_causal or call.mask is not None)


def has_flash(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether torch's flash kernels take these: in half precision, on Ampere and later."""
    if not query.is_cuda or query.shape[-1] % _FEATURE_MULTIPLE:
        return False
    shares_keys = query.shape[1] != key.shape[1]
    call = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, False, shares_keys)
    return torch.backends.cuda.can_use_flash_attention(call)


@contextlib.contextmanager
def avoiding_cudnn() -> Iterator[None]:
    """Keep torch from choosing cuDNN's attention, which compiles anew for every length.

    torch prefers it from Hopper on. A caller who has switched the other kernels off keeps it.
    """
    flags = torch.backends.cuda
    if not (flags.cudnn_sdp_enabled() and flags.mem_efficient_sdp_enabled()):
        yield
        return
    flags.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        flags.enable_cudnn_sdp(True)


def _prepared(tensor: Tensor, batch: int, dtype: torch.dtype) -> Tensor:
    tensor = with_contiguous_features(tensor.to(dtype))
    return tensor if len(tensor) == batch else tensor.expand(batch, -1, -1, -1)


def _dense(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    is_causal: bool,
    mask: Tensor | None,
) -> Tensor:
    """torch's attention on whole rows."""
    group = query.shape[1] // key.shape[1]
    if group > 1 and (mask is not None or not has_flash(query, key, value)):
        # Only flash lets heads share keys. torch would resort to forming all scores.
        key, value, group = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), 1
    if mask is not None:
        mask = mask.expand(-1, -1, query.shape[2], key.shape[2])
    # By the shape alone, so that a recomputation saves what the first run saved.
    is_round = not any(each.shape[2] % _CUDNN_TOKEN_MULTIPLE for each in (query, key))
    with contextlib.nullcontext() if is_round else avoiding_cudnn():
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=group > 1
        )


def _as_rows(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, sequences: Sequences
) -> Tensor:
    """Attention on sequences that are equally long, and have all tokens in their order."""

    def in_rows(tensor: Tensor, rows: int) -> Tensor:
        if len(tensor) == rows:
            return tensor
        return tensor.transpose(1, 2).flatten(0, 1).unflatten(0, (rows, -1)).transpose(1, 2)

    q, k, v = (in_rows(each, len(sequences.query_counts)) for each in (query, key, value))
    return in_rows(_dense(q, k, v, scale, sequences.is_causal, None), len(query))


def _by_sequence(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    groups: Sequence[_DeviceSequences],
) -> Tensor:
    """Attention on the tokens of each sequence. A query that is in none gets zeros."""
    attend = _all_at_once if has_flash(query, key, value) else _one_by_one
    batch, heads, queries, _ = query.shape
    query, key, value = (each.transpose(1, 2).flatten(0, 1) for each in (query, key, value))
    result = None
    for group in groups:
        own = _taken(query, group.queries), _taken(key, group.keys), _taken(value, group.keys)
        attended = attend(*own, scale, group)
        if group.queries is None:
            result = attended
        else:
            if result is None:
                result = attended.new_zeros(batch * queries, heads, attended.shape[-1])
            result = result.index_copy_(0, group.queries, attended)
    assert result is not None
    return result.unflatten(0, (batch, queries)).transpose(1, 2)


def _taken(tokens: Tensor, index: Tensor | None) -> Tensor:
    return tokens if index is None else tokens.index_select(0, index)


def _all_at_once(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, group: _DeviceSequences
) -> Any:
    sequences = group.sequences
    before, after = (
        sequences.window - 1 if group.has_window else -1,
        0 if sequences.is_causal else -1,
    )
    starts_of_queries, starts_of_keys = group.offsets
    # Only a bound. At 1, flash would take its special path for decoding.
    most_queries = max(*sequences.query_counts, 2)
    result: Any = varlen_attn(
        query, key, value, starts_of_queries, starts_of_keys,
        most_queries, max(sequences.key_counts),
        scale=scale, window_size=(before, after), **_SHARED_KEYS,  # type: ignore[arg-type]
    )  # fmt: skip
    # Its node has two more results, whose gradients autograd would fill with zeros for nothing.
    if isinstance(result.grad_fn, FunctionCtx):
        result.grad_fn.set_materialize_grads(False)
    return result


def _one_by_one(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, group: _DeviceSequences
) -> Tensor:
    if query.is_cuda:
        notice(
            "flash attention cannot run here, so each sequence is attended to on its own, which is "
            "slower. It needs bf16 or fp16, an Ampere GPU or a later one, and one head size for "
            "queries and values that is a multiple of 8 and at most 256."
        )
    sequences, results = group.sequences, []
    split = key.split(sequences.key_counts), value.split(sequences.key_counts)
    for own in zip(query.split(sequences.query_counts), *split, strict=True):
        queries, keys, mask = len(own[0]), len(own[1]), None
        if sequences.is_causal and (queries != keys or keys > sequences.window):
            mask = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=query.device)
            mask = mask.tril_(keys - queries).triu_(keys - queries - sequences.window + 1)
        q, k, v = (each.transpose(0, 1)[None] for each in own)
        attended = _dense(q, k, v, scale, sequences.is_causal and mask is None, mask)
        results.append(attended[0].transpose(0, 1))
    return torch.cat(results)
