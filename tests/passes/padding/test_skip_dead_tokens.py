import itertools
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

from lorapass.passes import Op, Rule, RulePass, Trait, capture, insert, op
from lorapass.passes.fuse.fuse_loss import FuseLoss
from lorapass.passes.ir.values import type_of
from lorapass.passes.lower.lower_attention import LowerAttention
from lorapass.passes.padding.skip_dead_tokens import SkipDeadTokens
from lorapass.runtime.tokens.tally import counting_tokens
from tests.passes.programs import CPU, GPU, LOWERING, BoundLinear, frozen, rewrite, tensor

FIRST, SECOND, HEAD = BoundLinear(64, 64), BoundLinear(64, 8), frozen(11, 8)
INPUTS = [tensor(2, 3, 64), torch.tensor([[3, -100, 10], [-100, -100, 7]])]
BY_POSITION, BY_ROW, MATRIX = frozen(3, 64), frozen(2, 1, 1), frozen(64, 64)


def loss_of(x, labels):
    return F.cross_entropy(F.linear(SECOND(x), HEAD).flatten(0, 1), labels.flatten())


def packed_linears(change):
    return [not isinstance(type_of(n.args[0]).rows, int) for n in change.nodes("lora_linears")]


def skipping(between, target=CPU):
    def function(x, labels):
        return loss_of(between(FIRST(x) / 8), labels)

    passes = (*LOWERING, FuseLoss(), SkipDeadTokens())
    change = rewrite(function, INPUTS, *passes, target=target, runs=target is CPU)
    return change, packed_linears(change)


def written_in_halves(x):
    whole = x.new_empty(2, 3, 64)
    whole[..., :32].copy_(x[..., 32:])
    whole[..., 32:].copy_(x[..., :32]).mul_(2)
    return whole


def copied_and_written(x):
    x = x * 2
    before, after = (x.transpose(0, 1).contiguous() for _ in range(2))
    x.add_(1)
    after.sub_(2)
    return x + (before * after).transpose(0, 1)


def largest_alone(x):
    values, places = x.topk(5)
    return torch.zeros_like(x).scatter_(2, places, values)


TOKENWISE = {
    "pointwise": torch.tanh,
    "not in the table": lambda x: torch.atan(x),
    "fails at zeros": lambda x: torch.log(input=x * x + x.abs().amax(-1, keepdim=True)),
    "broadcast": lambda x: x * BY_POSITION + BY_ROW,
    "heads": lambda x: x.view(2, 3, 4, 16).transpose(1, 2).softmax(-1).transpose(1, 2).flatten(2),
    "time first": lambda x: x.transpose(0, 1).contiguous().sin().transpose(0, 1),
    "slices to the length": lambda x: torch.cat([x[:2, :3, 9:], x[..., :9]], -1),
    "parts": lambda x: torch.stack([x.chunk(2, -1)[1], x.split(32, 2)[0]], 2).flatten(2),
    "expanded": lambda x: x.sum(-1, keepdim=True).expand(2, 3, 64),
    "padded features": lambda x: F.pad(x[..., 3:], (1, 2)),
    "copies": lambda x: x.flatten(0, 1).repeat(4, 1).tanh().view(4, 2, 3, 64).sum(0),
    "a matrix": lambda x: x @ MATRIX,
    "a product for each": lambda x: (x.view(2, 3, 8, 8) @ x.view(2, 3, 8, 8)).flatten(2),
    "norm": lambda x: F.layer_norm(x, (64,)),
    "dropout": lambda x: F.dropout(x, 0.5),
    "in place": written_in_halves,
    "copies that one row would not need": copied_and_written,
    "selection": largest_alone,
}


@pytest.mark.parametrize("name", TOKENWISE)
def test_ops_that_work_token_by_token_run_on_packed_tokens(name):
    change, packed = skipping(TOKENWISE[name])
    assert all(packed) and not change.reasons


def written_across_tokens(x):
    x = x.clone()
    x[:, 1:].add_(x[:, :1].clone())
    return x


MIXING = {
    "cumsum": lambda x: x.cumsum(1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "mean": lambda x: x - x.mean(0),
    "cat": lambda x: torch.cat([x[:, 1:], x[:, :1]], 1),
    "roll": lambda x: x.roll(1, 1),
    "sort": lambda x: x.sort(1)[0],
    "gather": lambda x: x.gather(1, x.argsort(1)),
    "matmul": lambda x: x @ x.mT @ x / 64,
    "getitem": written_across_tokens,
}


@pytest.mark.parametrize("name", MIXING)
def test_a_linear_before_an_op_that_mixes_tokens_computes_them_all(name):
    change, packed = skipping(MIXING[name])
    assert packed == [False, True] and "1 of 2 matmuls run on every token" in change.reasons


def test_a_gpu_packs_them_too():
    change, packed = skipping(torch.tanh, GPU)
    assert packed == [True, True] and not change.reasons


MASKS = {
    "left padding": lambda key, query, real: (key <= query) & real,
    "backwards": lambda key, query, real: key >= query,
    "negated": lambda key, query, real: ~(key > query),
    "prefix": lambda key, query, real: (key <= query) | (key < 9),
    "window": lambda key, query, real: (key <= query + 1) & (query - 3 < key) & real.mT,
    "packed": lambda key, query, real: (key % 5 <= query % 5) & (key // 5 == query // 5),
    "one example": lambda key, query, real: (key <= query) & (key // 50 == query // 50),
    "unsorted": lambda key, query, real: key % 5 <= query % 5,
    "none": lambda key, query, real: None,
}


@pytest.mark.parametrize("lowered", [[], [LowerAttention()]], ids=["torch's", "native"])
@pytest.mark.parametrize("mask", MASKS)
def test_the_tokens_that_labelled_ones_attend_to_are_kept(mask, lowered):
    def function(x, labels, positions, real):
        heads = (FIRST(x) / 8).view(2, 12, 4, 16).transpose(1, 2)
        sees = MASKS[mask](positions[None], positions[:, None], real[:, None, None])
        mixed = F.scaled_dot_product_attention(heads, heads * 2, heads + 1, sees)
        return loss_of(mixed.transpose(1, 2).flatten(2), labels)

    positions = torch.arange(12)
    labels = torch.where((positions >= 4) & (positions < 7), positions, -100).repeat(2, 1)
    inputs = [tensor(2, 12, 64), labels, positions, positions >= torch.tensor([[0], [3]])]
    change = rewrite(function, inputs, *LOWERING, FuseLoss(), *lowered, SkipDeadTokens())
    assert packed_linears(change) == [True, True]


def test_rows_of_one_token_attend_to_themselves():
    def function(x, labels):
        heads = (FIRST(x) / 8).view(5, 1, 4, 16).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads * 2, heads + 1, is_causal=True)
        return loss_of(mixed.transpose(1, 2).flatten(2), labels)

    inputs = [tensor(5, 1, 64), torch.tensor([[1], [-100], [2], [3], [-100]])]
    change = rewrite(function, inputs, *LOWERING, FuseLoss(), LowerAttention(), SkipDeadTokens())
    assert packed_linears(change) == [True, True]


def test_an_embedding_that_scales_its_gradient_counts_every_id():
    def function(ids, labels, table):
        return loss_of(F.embedding(ids, table, scale_grad_by_freq=True), labels)

    inputs = [torch.tensor([[0, 0, 1], [1, 0, 2]]), INPUTS[1], tensor(3, 64)]
    change = rewrite(function, inputs, *LOWERING, FuseLoss(), SkipDeadTokens())
    assert packed_linears(change) == [True]


def test_a_slice_before_the_head_only_picks_tokens():
    def function(x, labels):
        logits = F.linear(SECOND(FIRST(x) / 8)[:, :-1].reshape(-1, 8), HEAD)
        return F.cross_entropy(logits, labels[:, 1:].flatten())

    change = rewrite(function, INPUTS, *LOWERING, FuseLoss(), SkipDeadTokens())
    assert packed_linears(change) == [True, True]


POOLERS = {
    "first": lambda x, real: x[:, 0],
    "last real": lambda x, real: x[torch.arange(2) + 0 * real[0, 0], real.sum(1) - 1],
}


@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize("pooler", POOLERS)
def test_a_classifier_needs_the_tokens_that_its_pooled_one_sees(pooler, is_causal):
    def function(x, real, positions):
        heads = (FIRST(x) / 8).view(2, 12, 4, 16).transpose(1, 2)
        sees = real.bool()[:, None, None] & (positions <= positions[:, None] + 99 * (not is_causal))
        mixed = F.scaled_dot_product_attention(heads, heads * 2, heads + 1, sees)
        return POOLERS[pooler](SECOND(mixed.transpose(1, 2).flatten(2)), real)

    positions = torch.arange(12)
    inputs = [tensor(2, 12, 64), (positions < torch.tensor([[12], [5]])).long(), positions]
    with counting_tokens() as tally:
        change = rewrite(function, inputs, *LOWERING, LowerAttention(), SkipDeadTokens())
    assert packed_linears(change) == [True, True]
    assert tally.computed == (2 if is_causal and pooler == "first" else 17)


@dataclass(frozen=True)
class AttentionByRows(Op):
    """An attention of a user's own, with the packing rule of docs/tokens.md."""

    traits = Trait.ATTENTION

    def __call__(self, query, key, value, mask=None):
        rows = (slice(*span) for span in itertools.pairwise(mask.queries.bounds.tolist()))
        parts = ([each[:, :, row] for each in (query, key, value)] for row in rows)
        return torch.cat([F.scaled_dot_product_attention(*part) for part in parts], 2)

    def packed_dims(self, call):
        return {"query": (0, 2), "key": (0, 2), "value": (0, 2), "result": (0, 2)}


def test_an_attention_of_ones_own_takes_packed_tokens():
    def function(x, labels):
        heads = (FIRST(x) / 8).view(2, 3, 4, 16).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, heads, heads)
        return loss_of(attended.transpose(1, 2).flatten(2), labels)

    def replaced(match):
        return insert(match.root, AttentionByRows(), match.x, match.x, match.x)

    own = RulePass("own", [Rule(op("attention", capture("x"), ...), replaced)])
    change = rewrite(function, INPUTS, *LOWERING, own, FuseLoss(), SkipDeadTokens())
    assert packed_linears(change) == [True, True]
