"""Dividing a batch never changes the result, and a batch is divided wherever that is exact."""

import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import lorapass
from lorapass.microbatching import loss_division
from tests.support.models import EXPERT_FAMILIES, FAMILIES, ragged_batch, randomized, tiny_model
from tests.support.networks import SmallLm
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same_grads, assert_same_step, transformed_pair

CLASSES, RARE = 11, 10
BODY_ALONE = {"targets": ["body"], "quant": "none"}


class Tagger(nn.Module):
    def __init__(self, loss_of):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(CLASSES, 12)
        self.body, self.lm_head = nn.Linear(12, 18), nn.Linear(18, CLASSES)
        self.register_buffer(
            "class_weights", torch.ones(CLASSES).index_fill(0, torch.tensor(RARE), 9)
        )
        self.loss_of = loss_of
        randomized(self)

    def forward(self, ids, labels, weights=None, num_items_in_batch=None):
        logits = self.lm_head(self.body(self.embedding(ids)).tanh())
        given = {
            "ids": ids,
            "weights": weights,
            "items": num_items_in_batch,
            "by_class": self.class_weights,
        }
        return self.loss_of(logits, labels, **given)


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.transpose(1, 2), labels, **options)


def terms(logits, labels):
    return entropy(logits, labels, reduction="none")


def weighted_mean(values, weights):
    return (values * weights).sum() / weights.sum()


def by_hand(logits, labels):
    picked = logits.log_softmax(-1).gather(-1, labels.clamp_min(0)[..., None])[..., 0]
    return -weighted_mean(picked, labels >= 0)


def contrastive(logits):
    return F.cross_entropy(logits[:, 0] @ logits[:, 1].T, torch.arange(len(logits)))


DIVIDED = {
    "a mean that ignores the count": lambda z, y, **_: entropy(z, y),
    "a sum over the count": lambda z, y, items, **_: entropy(z, y, reduction="sum") / items,
    "a sum": lambda z, y, **_: entropy(z, y, reduction="sum") / 9,
    "a weighted sum": lambda z, y, by_class, **_: (
        entropy(z, y, weight=by_class, reduction="sum") / 9
    ),
    "a mean over all places": lambda z, y, weights, **_: (terms(z, y) * weights).mean(),
    "a mean of rows' means": lambda z, y, **_: (terms(z, y).sum(1) / (1 + (y >= 0).sum(1))).mean(),
    "a mean by hand": lambda z, y, **_: by_hand(z, y),
    "no labels": lambda z, y, **_: z.square().mean(),
}
WHOLE = {
    "class weights": lambda z, y, by_class, **_: entropy(z, y, weight=by_class),
    "class weights by hand": lambda z, y, by_class, **_: weighted_mean(
        terms(z, y), by_class[y.clamp_min(0)] * (y >= 0)
    ),
    "weights in the batch": lambda z, y, weights, **_: weighted_mean(terms(z, y), weights),
    "a class left out": lambda z, y, **_: weighted_mean(terms(z, y), (y != RARE) & (y != -100)),
    "two kinds of mean": lambda z, y, **_: entropy(z, y) + z.logsumexp(-1).square().mean() / 10,
    "ids as targets, but for one": lambda z, y, ids, **_: entropy(z, ids, ignore_index=RARE),
    "contrastive": lambda z, y, **_: contrastive(z),
    "a root": lambda z, y, **_: entropy(z, y).sqrt(),
    "batch statistics": lambda z, y, **_: entropy(z - z.mean(0), y),
}


def batches():
    """The first shows nothing of what makes a loss awkward."""
    generator = torch.Generator().manual_seed(0)
    for index in range(3):
        ids, labels = torch.randint(RARE, (2, 5, 14), generator=generator)
        weights = torch.rand(5, 14, generator=generator) if index else torch.ones(5, 14)
        if index:
            labels[1, :9] = ids[2, 4:] = RARE
        if index == 2:
            labels[0, 3:] = labels[4] = -100
        yield {"ids": ids, "labels": labels, "weights": weights, "num_items_in_batch": 50 + index}


def calls_in_a_step(model, reference, batch):
    calls = []
    with model.register_forward_pre_hook(lambda *_: calls.append(1)):
        assert_same_step(model, reference, batch)
    return len(calls)


@pytest.mark.parametrize("loss", [*DIVIDED, *WHOLE])
def test_any_loss_is_that_of_the_whole_batch(loss, notices):
    plain = Tagger((DIVIDED | WHOLE)[loss])
    model, reference = transformed_pair(plain, microbatches=3, **BODY_ALONE)
    with torch.compiler.set_stance("force_eager"):
        calls = [calls_in_a_step(model, reference, batch) for batch in batches()]
    assert min(calls) > 1 if loss in DIVIDED else calls[-1] == 1
    assert any("runs whole" in each for each in notices()) == (loss in WHOLE)


# Its large matrices are not given values.
WIDE = {"num_hidden_layers": 1, "vocab_size": 2000}


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=[] if family in ("gpt2", "mixtral") else pytest.mark.slow)
        for family in FAMILIES | EXPERT_FAMILIES
    ],
)
def test_a_language_model_is_divided_unless_it_balances_its_experts(family):
    model = lorapass.transform(tiny_model(family, **WIDE), lorapass.Plan(microbatches=2))
    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    extras = [{}, {"num_items_in_batch": torch.tensor(40)}]
    extras += [{"output_router_logits": True}] if family == "mixtral" else []
    with torch.compiler.set_stance("force_eager"):
        for extra in extras:
            calls.clear()
            lorapass.step(model, ragged_batch() | extra)
            assert len(calls) == (1 if "output_router_logits" in extra else 2)


def test_a_models_own_dropout_does_not_keep_its_batch_whole(notices):
    sizes = {"hidden_size": 272, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(num_hidden_layers=1, vocab_size=300, num_labels=3, **sizes)
    plain = transformers.BertForSequenceClassification(config).train()
    model = lorapass.transform(plain, lorapass.Plan(microbatches=2))
    with torch.compiler.set_stance("force_eager"):
        lorapass.step(model, ragged_batch() | {"labels": torch.tensor([0, 2, 1])})
    assert not any("runs whole" in each for each in notices())


def flips_the_rows(module, args, kwargs):
    return args, kwargs | {"input_ids": kwargs["input_ids"].flip(0)}


def roots_the_loss_in_place(module, inputs, output):
    output["loss"].sqrt_()


@pytest.mark.parametrize(
    "add_hook",
    [
        lambda model: model.register_forward_hook(lambda *call: call[-1]["loss"].sqrt()),
        lambda model: model.register_forward_hook(roots_the_loss_in_place),
        lambda model: model.register_forward_pre_hook(flips_the_rows, with_kwargs=True),
    ],
)
def test_a_hook_that_replaces_the_loss_or_the_inputs_is_refused(add_hook):
    model = lorapass.transform(SmallLm(), lorapass.Plan(microbatches=2))
    model.register_forward_hook(lambda module, inputs, output: None)
    with torch.compiler.set_stance("force_eager"):
        lorapass.step(model, ragged_batch())
        add_hook(model)
        with pytest.raises(lorapass.LorapassError, match="replaces the model's"):
            lorapass.step(model, ragged_batch())


def centres_in_place(module, inputs, output):
    output.sub_(output.mean(0))


@pytest.mark.parametrize(
    ("kind", "hook", "is_divided"),
    [
        ("forward_hook", lambda module, inputs, output: None, True),
        ("forward_hook", lambda module, inputs, output: output, True),
        ("forward_pre_hook", lambda module, inputs: inputs, True),
        ("forward_hook", lambda module, inputs, output: output - output.mean(0), False),
        ("forward_hook", centres_in_place, False),
        ("forward_pre_hook", lambda module, inputs: inputs[0].roll(1, 0), False),
    ],
)
def test_a_submodules_hook_keeps_the_batch_whole_if_it_changes_values(kind, hook, is_divided):
    plain, batch = Tagger(DIVIDED["a sum"]), next(batches())
    model, reference = transformed_pair(plain, microbatches=2, **BODY_ALONE)
    with torch.compiler.set_stance("force_eager"):
        assert calls_in_a_step(model, reference, batch) == 2
        with (
            getattr(model.body, f"register_{kind}")(hook),
            getattr(reference.model.body, f"register_{kind}")(hook),
        ):
            assert calls_in_a_step(model, reference, batch) == (2 if is_divided else 1)
        assert calls_in_a_step(model, reference, batch) == 2


class Rearranged(Tagger):
    """Its `body` gets the tokens in another order."""

    def __init__(self, through):
        super().__init__(DIVIDED["a sum"])
        self.through = through

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.through(self.body, self.embedding(input_ids % CLASSES))
        return entropy(self.lm_head(hidden.tanh()), labels.where(labels < 0, labels % CLASSES))


def time_first(body, x):
    return body(x.transpose(0, 1)).transpose(0, 1)


def on_chosen_tokens(body, x):
    chosen = x[..., 0] > 0
    return x.new_zeros(*chosen.shape, 18).index_put((chosen,), body(x[chosen]))


@pytest.mark.parametrize(
    ("build", "settings", "is_divided"),
    [
        (lambda: tiny_model("gpt2", **WIDE), {}, True),
        (lambda: tiny_model("mixtral", **WIDE), {"targets": ["q_proj"]}, True),
        (lambda: tiny_model("mixtral", **WIDE), {}, False),
        (lambda: Rearranged(time_first), BODY_ALONE, False),
        (lambda: Rearranged(on_chosen_tokens), BODY_ALONE, False),
    ],
)
def test_adapter_dropout_is_that_of_the_whole_batch(build, settings, is_divided):
    grads, calls = [], []
    for microbatches in (1, 3):
        model, _ = transformed_pair(build(), dropout=0.3, microbatches=microbatches, **settings)
        model.register_forward_pre_hook(lambda *_: calls.append(1))
        with torch.compiler.set_stance("force_eager"):
            lorapass.step(model, ragged_batch())
        grads.append(lorapass.adapter_state(model, grads=True))
    assert_same_grads(*grads)
    assert len(calls) == 1 + (3 if is_divided else 1)


def counting_trials():
    return mock.patch.object(loss_division, "SyntheticRun", wraps=loss_division.SyntheticRun)


def test_a_batch_without_padding_needs_no_trial_after_one_with_it():
    model, reference = transformed_pair(SmallLm(), microbatches=2)
    padded = ragged_batch()
    full = padded | {"attention_mask": torch.ones_like(padded["attention_mask"])}
    with torch.compiler.set_stance("force_eager"), counting_trials() as trials:
        assert [calls_in_a_step(model, reference, batch) for batch in (padded, full)] == [2, 2]
    assert trials.call_count == 1


def check_replicas():
    torch.compiler.set_stance("force_eager")
    model, reference = transformed_pair(SmallLm(), dp=2)
    for first_seed in (0, 2):
        own = ragged_batch(seed=first_seed + int(os.environ["RANK"]))
        model(**own)["loss"].backward()
        for rank in range(2):
            (reference.model(**ragged_batch(seed=first_seed + rank))["loss"] / 2).backward()
        assert_same_grads(lorapass.adapter_state(model, grads=True), reference.grads)
        assert_same_step(model, reference, ragged_batch())

    pair = transformed_pair(Tagger(WHOLE["class weights"]), dp=2, **BODY_ALONE)
    with counting_trials() as trials:
        assert_same_step(*pair, list(batches())[-1])
    assert trials.call_count == (os.environ["RANK"] == "0")

    model = lorapass.transform(Tagger(lambda z, y, **_: z), lorapass.Plan(dp=2, **BODY_ALONE))
    with pytest.raises(lorapass.LorapassError, match="returned no loss"):
        lorapass.step(model, next(batches()))


def test_replicas_average_a_plain_backward_and_share_an_undivided_batch():
    run_ranks(2, check_replicas)


def check_stages():
    *_, batch = batches()
    for loss in (DIVIDED["a sum"], DIVIDED["a mean over all places"], WHOLE["class weights"]):
        pair = transformed_pair(Tagger(loss), example=batch, pp=2, microbatches=3, **BODY_ALONE)
        assert_same_step(*pair, batch)


@pytest.mark.slow
def test_a_pipeline_pads_only_the_losses_that_padding_leaves_alone():
    run_ranks(2, check_stages)


def check_a_hook_on_one_rank():
    torch.compiler.set_stance("force_eager")
    model, reference = transformed_pair(SmallLm(), tp=2, microbatches=2)
    if os.environ["RANK"] == "0":
        model.down.register_forward_hook(lambda *_: None)
    assert calls_in_a_step(model, reference, ragged_batch()) == 2


@pytest.mark.slow
def test_shards_try_a_hook_together_that_only_one_has():
    run_ranks(2, check_a_hook_on_one_rank)
