import math

import pytest
import torch
import torch.nn.functional as F

from lorapass.passes.analysis.attention_call import attention_call
from lorapass.passes.attention.lift_attention import LiftAttention
from lorapass.passes.canonicalize.simplify import Simplify
from lorapass.passes.ir.values import is_tensor, type_of
from lorapass.passes.lower.lower_attention import LowerAttention
from tests.passes.programs import GPU, rewrite

ROWS, HEADS, QUERIES, KEYS, WIDTH = 2, 4, 7, 9, 8
LOWEST = torch.finfo(torch.float32).min


def inputs():
    """The first row is padded on the left, so that its first queries see no key."""
    torch.manual_seed(0)
    tensors = [torch.randn(ROWS, HEADS, n, WIDTH).requires_grad_() for n in (QUERIES, KEYS, KEYS)]
    is_real = torch.arange(KEYS) >= torch.tensor([[4], [0]])
    return *tensors, is_real, torch.arange(KEYS), torch.randn(HEADS).requires_grad_()


def lowered(spelling, **options):
    def function(query, key, value, is_real, positions, trained):
        return spelling(query, key, value, Given(is_real, positions, trained))

    return rewrite(function, inputs(), Simplify(), LiftAttention(), LowerAttention(), **options)


class Given:
    """What the spellings make their masks and biases of."""

    def __init__(self, is_real, positions, trained):
        self.is_real, self.positions = is_real[:, None, None], positions
        self.by_head = trained.view(1, HEADS, 1, 1)

    def causal(self):
        return self.positions <= self.positions[-QUERIES:, None]

    def seen(self):
        return self.causal() & self.is_real

    def additive(self, low=LOWEST):
        return torch.where(self.seen(), self.positions.new_zeros((), dtype=torch.float32), low)

    def alibi(self):
        return self.by_head.detach() * self.positions


def eager(q, k, v, given):
    scores = torch.matmul(q, k.transpose(2, 3)) * 0.3 + given.additive()
    return F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype) @ v


def capped(q, k, v, given):
    return (torch.tanh(q @ k.mT * 0.3 / 2.0) * 2.0 + given.additive()).softmax(-1) @ v


def with_sinks(q, k, v, given):
    sinks = given.by_head.expand(ROWS, -1, QUERIES, -1)
    joined = torch.cat([q @ k.mT + given.additive(), sinks], dim=-1)
    joined = joined - joined.max(dim=-1, keepdim=True).values
    return F.dropout(joined.softmax(-1)[..., :-1], 0.3) @ v


def rescaled_for_sinks(q, k, v, given):
    scores = q @ k.mT + given.additive()
    share = (scores.logsumexp(-1) - given.by_head[..., 0]).sigmoid()
    return (scores.softmax(-1) @ v) * share.unsqueeze(-1)


def sinks_of_queries(q, k, v, given):
    return torch.cat([q.mean(-1, True), q @ k.mT], -1).softmax(-1)[:, :, :, 1:] @ v


def window_on_both_sides(q, k, v, given):
    distances = given.positions[:QUERIES, None] - given.positions
    return F.scaled_dot_product_attention(q, k, v, abs(distances) <= 2)


def outside_a_window(q, k, v, given):
    distances = given.positions - given.positions[:QUERIES, None]
    hidden = (distances > 0) | (distances.abs() >= 3)
    return (q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1) @ v


def merged_rows_and_heads(q, k, v, given):
    q, k, v = (each.reshape(ROWS * HEADS, -1, WIDTH) for each in (q, k, v))
    alibi = given.alibi().expand(ROWS, -1, -1, -1).reshape(-1, 1, KEYS)
    scores = alibi.baddbmm(batch1=q, batch2=k.transpose(-1, -2), beta=0.5, alpha=0.3)
    weights = (scores.view(ROWS, HEADS, QUERIES, KEYS) + given.additive()).softmax(-1)
    weights = F.dropout(weights, 0.2).view(ROWS * HEADS, QUERIES, KEYS)
    return torch.bmm(weights, v).view(ROWS, HEADS, QUERIES, WIDTH)


def filled(q, k, v, given):
    scores = q @ k.mT / math.sqrt(WIDTH) + given.alibi()
    return scores.masked_fill(given.additive().to(torch.bool), LOWEST).softmax(-1) @ v


def kept_finite(q, k, v, given):
    lowest = q.new_full((), LOWEST)
    return torch.max(q @ k.mT + given.additive(), lowest).softmax(-1) @ v


def clamped(q, k, v, given):
    return (q @ k.mT + given.additive()).clamp(min=LOWEST).softmax(-1) @ v


def clamped_by_a_tensor(q, k, v, given):
    return (q @ k.mT + given.additive()).clamp_min(q.new_full((), LOWEST)).softmax(-1) @ v


def triangle(q, k, v, given):
    later = given.positions.new_ones(QUERIES, KEYS).triu(diagonal=3).bool()
    return (q @ k.permute(0, 1, 3, 2)).masked_fill(later, -math.inf).softmax(3) @ v


def additive_triangle(q, k, v, given):
    return (q @ k.mT + q.new_full((QUERIES, KEYS), -math.inf).triu(1)).softmax(-1) @ v


def hidden_by_either(q, k, v, given):
    hidden = (given.positions > given.positions[-QUERIES:, None]) | ~given.is_real
    return (q @ k.mT).masked_fill(hidden, -1e9).softmax(-1) @ v


def filled_like_the_scores(q, k, v, given):
    scores = q @ k.mT
    return torch.where(given.seen(), scores, torch.full_like(scores, -1e9)).softmax(-1) @ v


def one_minus_mask(q, k, v, given):
    return (q @ k.mT + (1.0 - given.is_real.float()) * -1e4).softmax(-1) @ v


def by_einsum(q, k, v, given):
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    scores = torch.einsum("bkhd,bqhd->bhqk", k, q) * given.by_head + given.additive()
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


def one_key_head(q, k, v, given):
    scores = torch.einsum("...hqd,...kd->...hqk", q, k[:, 0])
    return torch.einsum(
        "bhqk,bkd->bhqd", (scores - scores.amax(-1, True).detach()).softmax(-1), v[:, 0]
    )


def grouped(q, k, v, given):
    scores = q.view(ROWS, 2, 2, QUERIES, WIDTH) @ k[:, :2, None].mT
    return scores.masked_fill(~given.causal(), -math.inf).softmax(-1) @ v[:, :2, None]


def torchs_with_alibi(q, k, v, given):
    mask = torch.masked_fill(given.alibi(), given.additive() < -1, -math.inf)
    return F.scaled_dot_product_attention(q, k, v, mask)


def torchs_with_dropout(q, k, v, given):
    return F.scaled_dot_product_attention(q, k, v, given.seen(), dropout_p=0.4)


def torchs_with_one_head(q, k, v, given):
    return F.scaled_dot_product_attention(q[:, 0], k[:, 0], v[:, 0], is_causal=True)


@pytest.mark.parametrize(
    "spelling",
    [
        *(eager, capped, with_sinks, merged_rows_and_heads, filled, kept_finite, triangle),
        *(additive_triangle, hidden_by_either, one_minus_mask, by_einsum, one_key_head, grouped),
        *(clamped, clamped_by_a_tensor),
        *(rescaled_for_sinks, sinks_of_queries, window_on_both_sides, outside_a_window),
        *(torchs_with_alibi, torchs_with_dropout, torchs_with_one_head, filled_like_the_scores),
    ],
)
def test_a_spelling_becomes_one_op_and_leaves_no_matrix_of_tokens(spelling, notices):
    change = lowered(spelling)
    assert len(change.nodes("native_attention")) == 1
    shapes = [type_of(node).shape[-2:] for node in change.program.nodes if is_tensor(node)]
    assert (QUERIES, KEYS) not in shapes
    assert (change.reasons, notices()) == ("", [])


def relative_bias(q, k, v, given):
    bias = given.by_head * (given.positions - given.positions[:QUERIES, None]).abs()
    return (q @ k.mT + (bias + given.additive())).softmax(-1) @ v


def second_product(q, k, v, given):
    return (((q @ v.mT).clamp(-1, 1) + q @ k.mT) / 3).softmax(-1) @ v


def selected_and_added(q, k, v, given):
    scores = torch.where(given.causal(), q @ k.mT, q.new_tensor(LOWEST))
    return (scores + given.additive()).softmax(-1) @ v


def filled_twice(q, k, v, given):
    scores = (q @ k.mT).masked_fill(~given.causal(), -math.inf)
    return scores.masked_fill(given.is_real == 0, LOWEST).softmax(-1) @ v


def triangle_of_a_mask(q, k, v, given):
    seen = given.is_real.expand(ROWS, 1, QUERIES, KEYS).tril(5)
    return (q @ k.mT).masked_fill(~seen, -math.inf).softmax(-1) @ v


def mask_that_only_shifts(q, k, v, given):
    return (q @ k.mT + given.additive().bool().float()).softmax(-1) @ v


def filled_with_a_tensor(q, k, v, given):
    mask = q.new_zeros(ROWS, 1, QUERIES, KEYS).masked_fill(~given.seen(), q.new_tensor(LOWEST))
    return (q @ k.mT + mask).softmax(-1) @ v


def without_heads(q, k, v, given):
    return (q[:, 0] @ k[:, 0].mT + given.additive()[:, 0]).softmax(-1) @ v[:, 0]


@pytest.mark.parametrize(
    "spelling",
    [
        *(relative_bias, second_product, selected_and_added, filled_twice, without_heads),
        *(triangle_of_a_mask, mask_that_only_shifts, filled_with_a_tensor),
    ],
)
def test_whole_biases_and_several_masks_run_natively_too(spelling, notices):
    change = lowered(spelling)
    assert len(change.nodes("native_attention")) == 1 and not change.nodes("softmax")
    assert (change.reasons, notices()) == ("", [])


def _fill(low, hidden=lambda given: ~given.causal()):
    return lambda scores, given: scores.masked_fill(hidden(given), low)


def _add(low):
    return lambda scores, given: scores + (1.0 - given.is_real.float()) * low


def _add_floats(low):
    return lambda scores, given: scores + (1.0 - (given.is_real * given.positions).sign()) * low


def _add_filled(low):
    def add(scores, given):
        causal = torch.where(given.causal(), scores.new_zeros(()), low)
        return scores + causal.masked_fill(~given.is_real, low)

    return add


def _add_trained(scores, given):
    return scores + given.by_head * given.positions


def _fill_pads(low):
    return _fill(low, lambda given: ~given.is_real)


def _fill_gaps(scores, given):
    return scores.masked_fill(given.positions == 5, LOWEST)


@pytest.mark.parametrize(
    "steps",
    [
        *((_fill(low), _add(low)) for low in (LOWEST, -1e9, -1e4)),
        *((_add(low), _fill(low)) for low in (LOWEST, -1e4)),
        *((_fill(low), _add_floats(low)) for low in (LOWEST, -1e4)),
        (
            lambda scores, given: scores + torch.where(given.causal(), 0, LOWEST),
            _add_floats(LOWEST),
        ),
        (_fill(-math.inf), _fill_pads(-1e4)),
        (_fill(LOWEST), _fill_gaps, _add(LOWEST)),
        (_fill(LOWEST), _fill_pads(LOWEST), _add_trained),
        (_add_trained, _fill(-1e4), _add(-1e4)),
        (_add_filled(LOWEST),),
        (_add_filled(-1e4),),
    ],
)
def test_a_query_that_sees_no_key_gets_what_several_masks_leave_it(steps):
    def spelling(q, k, v, given):
        scores = q @ k.mT * 0.3
        for step in steps:
            scores = step(scores, given)
        return F.dropout(scores.softmax(-1), 0.2) @ v

    # Beside -10000, fp32 has steps of 0.001.
    change = lowered(spelling, tolerance=3e-3)
    assert len(change.nodes("native_attention")) == 1 and not change.reasons


def test_masks_in_half_precision_tie_at_its_lowest_number():
    def spelling(q, k, v, given):
        low = torch.finfo(torch.bfloat16).min
        pads = (1 - (given.is_real * given.positions).sign()).bfloat16() * low
        scores = (q @ k.mT * 0.1).bfloat16().masked_fill(~given.causal(), low) + pads
        return scores.float().softmax(-1) @ v

    assert len(lowered(spelling, tolerance=2e-2).nodes("native_attention")) == 1


def test_attentions_that_end_in_another_order_than_they_begin():
    def differential(q, k, v, given):
        mask = given.additive()
        first, second = ((each @ k.mT + mask).softmax(-1) for each in (q, -q))
        hidden = given.positions > given.positions[-QUERIES:, None]
        third, fourth = ((x @ k.mT).masked_fill(hidden, LOWEST).softmax(-1) for x in (q, -q))
        return second @ v - first @ v + fourth @ v - 2 * (third @ v)

    assert len(lowered(differential).nodes("native_attention")) == 4


def shifted(scores):
    return scores - scores.amax(-1, True)


def shifted_before_sinks(q, k, v, given):
    return torch.cat([shifted(q @ k.mT), q[..., :1]], -1).softmax(-1)[..., :-1] @ v


def shifted_and_rescaled(q, k, v, given):
    scores = shifted(q @ k.mT)
    return (scores.softmax(-1) @ v) * (scores.logsumexp(-1, True) - given.by_head).sigmoid()


def in_bands(q, k, v, given):
    weights = F.pad(q @ k.mT, (1, 0)).roll(1, -1).softmax(-1)
    return weights.flip(-1)[..., 1:] @ v


def test_merged_heads_are_told_apart_and_grouped_ones_share_keys():
    for spelling, key_heads in ((merged_rows_and_heads, HEADS), (grouped, 2), (one_key_head, 1)):
        given = attention_call(*lowered(spelling).nodes("native_attention"))
        assert [type_of(each).shape[1] for each in given[:3]] == [HEADS, key_heads, key_heads]


def test_layers_share_the_layout_of_their_mask():
    def two_layers(q, k, v, given):
        hidden = given.positions > given.positions[-QUERIES:, None]
        for _ in range(2):
            q = (q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1) @ v
        return q

    assert lowered(two_layers).own_ops == ["build_token_layout", *["native_attention"] * 2]


@pytest.mark.parametrize(
    ("spelling", "reason"),
    [
        (lambda q, k, v, _: ((w := (q @ k.mT).softmax(-1)) @ v, w), "returns its weights"),
        (lambda q, k, v, _: (w := (q @ k.mT).softmax(-1)) @ v + w.amax(-1, True), "amax reads"),
        (lambda q, k, v, _: (q @ k.mT).softmax(-2) @ v, "not over the last dim"),
        (lambda q, k, v, _: (q @ k.mT).relu().softmax(-1) @ v, "relu changes its scores"),
        (lambda q, k, v, _: ((q @ k.mT).softmax(-1) - 0.1) @ v, "sub changes its weights"),
        (lambda q, k, v, g: (q @ k.mT * g.positions).softmax(-1) @ v, "more than a scale"),
        (lambda q, k, v, g: (q @ k.mT + g.alibi()).tanh().softmax(-1) @ v, "tanh changes"),
        (lambda q, k, v, g: (q @ k.mT).masked_fill(g.seen(), -5).softmax(-1) @ v, "masked_fill"),
        (lambda q, k, v, _: shifted(q @ k.mT).tanh().softmax(-1) @ v, "maximum is subtracted"),
        (lambda q, k, v, _: (q @ k.mT).log_softmax(-1).exp() @ v, "come from log_softmax"),
        (shifted_before_sinks, "maximum is subtracted"),
        (shifted_and_rescaled, "logsumexp reads"),
        (in_bands, "no part of plain attention"),
    ],
)
def test_what_is_no_plain_attention_stays_and_is_reported(spelling, reason):
    change = lowered(spelling)
    assert change.own_ops == []
    assert "all its scores are formed" in change.reasons and reason in change.reasons


def test_another_softmax_is_not_reported():
    change = lowered(lambda q, k, v, _: (q.softmax(-1) @ k.mT, (q @ k.mT).softmax(-1)))
    assert (change.own_ops, change.reasons) == ([], "")


@pytest.mark.parametrize(
    ("spelling", "ops", "reason"),
    [
        (eager, ["build_token_layout", "flash_attention"], ""),
        (capped, ["lifted_attention"], "no soft cap"),
        (with_sinks, [], "it has dropout"),
        (torchs_with_alibi, [], "its mask is added"),
    ],
)
def test_a_gpu_lowers_what_flash_attention_takes(spelling, ops, reason):
    change = lowered(spelling, target=GPU)
    assert change.own_ops == ops
    assert reason in change.reasons and bool(reason) == bool(change.reasons)
