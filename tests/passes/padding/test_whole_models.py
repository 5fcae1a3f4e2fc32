"""Leaving out dead tokens changes no loss or gradient, and no logit but those of padding."""

import pytest
import torch
import torch.nn.functional as F

import lorapass
from lorapass.runtime.kernels import kernel_for
from lorapass.runtime.tokens.mask import AttentionMask
from lorapass.runtime.tokens.tally import counting_tokens
from tests.end_to_end.test_modules import Network, batch_of, gated
from tests.support.models import quick_and_slow, ragged_batch, tiny_model
from tests.support.ranks import run_ranks
from tests.support.reference import (
    assert_same_grads,
    assert_same_step,
    masks_of_step,
    transformed_pair,
)

LENGTHS = (30, 9, 17)


@pytest.fixture
def computed(monkeypatch):
    """The number of tokens in each forward of an adapted linear."""
    kernel = type(kernel_for(torch.device("cpu")))
    counts, forward = [], kernel.forward

    def counting(self, x, parts, *rest):
        if parts[0].rank:
            counts.append(len(x))
        return forward(self, x, parts, *rest)

    monkeypatch.setattr(kernel, "forward", counting)
    return counts


def batches():
    right = ragged_batch(LENGTHS)
    yield right
    yield {name: value.flip(1) for name, value in right.items()}
    late, gaps = ragged_batch(LENGTHS, seed=1), ragged_batch(LENGTHS, seed=2)
    late["labels"][:, :25] = -100
    yield late
    gaps["attention_mask"][:, 3:8], gaps["labels"][:, 11:16] = 0, -100
    yield gaps


FAMILIES = ["llama", "gemma3", "gpt2", "phi3", "qwen3", "neox", "olmo2", "falcon-grouped"]


@pytest.mark.parametrize("family", quick_and_slow(FAMILIES, ["gemma3"]))
def test_any_padding_gives_the_gradients_of_the_padded_batch(family, computed):
    model, reference = transformed_pair(tiny_model(family), dropout=0.2, recompute="full")
    for step, batch in enumerate(batches(), start=1):
        reference.mask_of = masks_of_step(step, 0.2)
        computed.clear()
        assert_same_step(model, reference, batch)
        assert max(computed) <= sum(LENGTHS) + 2


@pytest.mark.slow
def test_a_step_needs_labelled_tokens_and_logits_all_but_padding(computed, notices, monkeypatch):
    monkeypatch.delattr(AttentionMask, "dense")  # Its terms must do.
    model, reference = transformed_pair(tiny_model("llama"))
    batch = ragged_batch(LENGTHS)
    batch["labels"][:, :7] = -100
    batch["attention_mask"] = batch["attention_mask"].to(torch.uint8)
    assert_same_step(model, reference, batch)
    seen, labelled = sum(LENGTHS) - 3, sum(LENGTHS) - 3 * 7
    assert computed == [seen] * 5 + [labelled] * 3

    computed.clear()
    ours, theirs, is_real = model(**batch), reference.model(**batch), batch["attention_mask"] == 1
    for output in (ours, theirs):
        (output.loss + output.logits[is_real].square().mean()).backward()
    assert computed == [sum(LENGTHS)] * 8
    torch.testing.assert_close(ours.logits[is_real], theirs.logits[is_real], atol=1e-4, rtol=1e-4)
    assert ours.logits.isfinite().all()
    assert_same_grads(lorapass.adapter_state(model, grads=True), reference.grads)
    assert not notices()

    model(**batch).logits.square().mean().backward()
    assert all(grad.isfinite().all() for grad in lorapass.adapter_state(model, True).values())


def mixing(self, x):
    return gated(self, gated(self, x).cumsum(1) / 9)


def transposing(self, x):
    return gated(self, gated(self, x).transpose(0, 1).reshape(x.shape))


def shifting(self, x):
    x = gated(self, x)
    return gated(self, torch.cat([x[:, 1:], x[:, :1]], 1))


def dividing(self, x):
    hidden = self.up(x)
    return gated(self, self.down(hidden / hidden.square().sum(-1, keepdim=True).sqrt()))


def reordering(self, x):
    return gated(self, gated(self, x)[[2, 0, 1]])


def repeating(self, x):
    repeats = torch.tensor([2, *[1] * 18, 0])
    return gated(self, gated(self, x).repeat_interleave(repeats, dim=1, output_size=20))


def norming(self, x):
    return gated(self, F.layer_norm(self.down(self.up(x)), (20,), eps=0.0))


def attending(self, x):
    heads = gated(self, x).unflatten(-1, (2, 10)).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return gated(self, mixed.transpose(1, 2).flatten(2))


@pytest.mark.parametrize(
    ("body", "first"),
    [
        *((body, 60) for body in (mixing, shifting, reordering, repeating)),
        *((body, 18) for body in (transposing, dividing, norming)),
        (attending, 36),
    ],
)
def test_a_token_is_left_out_only_where_that_is_proved(body, first, computed, notices):
    model, reference = transformed_pair(Network(body))
    batch = batch_of(3, 20)
    batch["labels"][:, :6], batch["labels"][:, 12:] = -100, -100
    assert_same_step(model, reference, batch)
    assert (computed[0], computed[-1]) == (first, 18)
    assert any("run on every token" in each for each in notices()) == (first == 60)


class WithLogits(Network):
    def forward(self, ids, labels):
        logits = self.lm_head(self.body(self, self.embedding(ids)))
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def test_logits_that_a_hook_keeps_in_a_step_are_right_at_every_token():
    model, reference = transformed_pair(WithLogits(attending), recompute="full")
    batch, kept = batch_of(3, 20), []
    batch["labels"][:, 12:] = -100
    for each in (model, reference.model):
        each.lm_head.register_forward_hook(lambda module, inputs, logits: kept.append(logits))
    assert_same_step(model, reference, batch)
    torch.testing.assert_close(*kept, atol=1e-4, rtol=1e-4)


def indexing(self, x):
    hidden = self.up(x).tanh()
    return x + hidden.flatten()[self.down(hidden).to(torch.long).to(torch.bool).to(torch.long)]


def test_a_last_matmul_that_makes_indices_is_recomputed():
    model, reference = transformed_pair(Network(indexing), recompute="full", targets=["up"])
    assert_same_step(model, reference, batch_of())


def mixing_in_a_branch(self, x):
    x = gated(self, x)
    return gated(self, x + x.cumsum(1) / 9)


def check_packing_behind_a_mixing_op():
    model, reference = transformed_pair(Network(mixing_in_a_branch), tp=2, sp=True, dropout=0.2)
    batch, reference.mask_of = batch_of(3, 20), masks_of_step(1, 0.2)
    batch["labels"][:, 7:] = -100
    with counting_tokens() as tally:
        assert_same_step(model, reference, batch)
    assert tally.computed == 19


@pytest.mark.slow
def test_shards_of_all_tokens_become_shards_of_packed_ones():
    run_ranks(2, check_packing_behind_a_mixing_op)
