"""Tensor and sequence parallelism in real processes, against plain autograd."""

import pytest
import torch
from torch import nn

import lorapass
from tests.end_to_end.parallel.checks import check_training, frozen_bytes
from tests.end_to_end.test_modules import BODIES, Network, batch_of
from tests.support.models import quick_and_slow, ragged_batch, tiny_model
from tests.support.ranks import run_ranks
from tests.support.reference import (
    assert_same_grads,
    assert_same_step,
    masks_of_step,
    relative_error,
    transformed_pair,
)

FAMILIES = ("llama-9-3", "qwen3", "phi3", "gpt2", "neox", "falcon", "olmo2", "gemma3")
ODD_FAMILIES = ("llama-2-1", "falcon-grouped", "falcon-alibi", "bloom", "gemma2")
CASES = [
    ("llama-9-3", 2, True, "on"),
    ("qwen3", 3, True, "off"),
    ("phi3", 2, False, "on"),
    ("gpt2", 2, True, "on"),
    ("neox", 2, False, "off"),
    ("falcon", 2, True, "unfused"),
    ("olmo2", 2, True, "auto"),
    ("gemma3", 2, False, "on"),
    ("bloom", 2, True, "on"),
]


@pytest.mark.parametrize(
    ("family", "tp", "sp", "mc2"), quick_and_slow(CASES, CASES[:1] + CASES[2:4])
)
def test_families(family, tp, sp, mc2):
    # Tracing takes most of the time, and grows with the layers.
    layers = 2 if (family, tp, sp, mc2) == CASES[0] else 1
    check_family(family, {"tp": tp, "sp": sp, "mc2": mc2}, num_hidden_layers=layers)


@pytest.mark.slow
@pytest.mark.parametrize("tp", [2, 3, 4])
@pytest.mark.parametrize("family", FAMILIES + ODD_FAMILIES)
def test_families_with_and_without_sp_and_mc2(family, tp):
    variants = [{"sp": sp, "mc2": mc2} for sp in (False, True) for mc2 in ("on", "off")]
    check_family(family, {"tp": tp}, variants=variants)


def check_family(family, layout, **options):
    held = run_ranks(layout["tp"], check_training, family, {**layout, "dropout": 0.2}, **options)
    for name, module in tiny_model(family).named_modules():
        has_one_head = family == "llama-2-1" and name.endswith(("k_proj", "v_proj"))
        if name in held[0] and not has_one_head:
            assert min(sizes[name] for sizes in held) < 0.7 * module.weight.numel(), name


@pytest.mark.parametrize(
    "settings",
    [
        {"tp": 2, "sp": True, "recompute": "full", "dropout": 0.2, "quant": "int8"},
        {"tp": 2, "sp": False, "quant": "none", "targets": ["v_proj", "lm_head"], "dropout": 0.2},
    ],
    ids=["recompute", "head"],
)
def test_chunks_over_gloo(settings, monkeypatch):
    monkeypatch.setenv("LORAPASS_SHARED_MEMORY", "0")
    run_ranks(
        settings["tp"], check_training, "llama", {**settings, "mc2": "on"}, num_hidden_layers=1
    )


def check_own_dropout():
    plain = tiny_model("gpt2", num_hidden_layers=1, resid_pdrop=0.2, attn_pdrop=0.2, embd_pdrop=0.2)
    model, reference = transformed_pair(plain, tp=2, sp=True, recompute="full")
    torch.manual_seed(5 + torch.distributed.get_rank())
    loss = lorapass.step(model, ragged_batch())
    torch.manual_seed(5)
    assert abs(loss - reference.step(ragged_batch())) < 1e-4
    assert_same_grads(lorapass.adapter_state(model, grads=True), reference.grads)


def test_the_models_own_dropout_draws_as_rank_0_would_alone():
    run_ranks(2, check_own_dropout)


def check_whole_values():
    plain = tiny_model("llama", num_hidden_layers=1)
    model, reference = transformed_pair(plain, tp=2, sp=True, dropout=0.2, block_size=32)
    batch = ragged_batch()
    with torch.compiler.set_stance("force_eager"):
        reference.mask_of = masks_of_step(1, 0.2)
        assert_same_step(model, reference, batch)
    reference.mask_of = None
    model.eval(), reference.model.eval()
    with torch.no_grad():
        for inputs in (batch, {"input_ids": batch["input_ids"][:1, :2], "use_cache": True}):
            ours, theirs = model(**inputs).logits, reference.model(**inputs).logits
            torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    prompt = batch["input_ids"][:1, :5]
    assert torch.equal(*(m.generate(prompt, max_new_tokens=4) for m in (model, reference.model)))

    untrained = lorapass.transform(plain, lorapass.Plan(tp=2, block_size=32))
    for name, module in reference.model.named_modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            assert torch.equal(untrained.get_submodule(name).weight, module.weight)
    adapter = {key: value.tolist() for key, value in lorapass.adapter_state(untrained).items()}
    return frozen_bytes(untrained), adapter, lorapass.inspect(model).to_dict()


@pytest.mark.slow
def test_logits_generation_and_weights_are_whole_while_memory_is_divided():
    alone = lorapass.transform(
        tiny_model("llama", num_hidden_layers=1), lorapass.Plan(block_size=32)
    )
    for held, adapter, report in run_ranks(2, check_whole_values):
        assert held < 0.55 * frozen_bytes(alone)
        assert adapter == {k: v.tolist() for k, v in lorapass.adapter_state(alone).items()}
        assert all(site["shard"] for site in report["sites"])


def check_modules():
    for body in BODIES.values():
        model, reference = transformed_pair(Network(body), tp=2, sp=True, mc2="on")
        assert_same_step(model, reference, batch_of())
    assert_same_step(model, reference, batch_of(1, 3))


@pytest.mark.slow
def test_hand_written_modules():
    run_ranks(2, check_modules)


def check_saved_tokens():
    model, _ = transformed_pair(tiny_model("llama", num_hidden_layers=1), tp=2, sp=True)
    batch, saved = ragged_batch((35, 35, 35)), []
    lorapass.step(model, batch)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(**batch)
    streams = [t for t in saved if t.shape[-1:] == (48,) and t.numel() > 48 * 48]
    return sorted(t.untyped_storage().nbytes() // (4 * 48) for t in streams)


@pytest.mark.slow
def test_only_a_ranks_own_tokens_are_saved():
    first, second = run_ranks(2, check_saved_tokens)
    # The last is the loss's gradient for the labelled tokens.
    assert (set(first[:-1]), set(second[:-1])) == ({53}, {52})


def check_reduced_precision():
    model, reference = transformed_pair(
        tiny_model("qwen3", num_hidden_layers=1).bfloat16(), tp=2, sp=True, precision="auto"
    )
    assert abs(lorapass.step(model, ragged_batch()) - reference.step(ragged_batch())) < 1e-2
    ours, exact = lorapass.adapter_state(model, grads=True), reference.grads
    return relative_error(*(torch.cat([g[k].flatten() for k in exact]) for g in (ours, exact)))


@pytest.mark.slow
def test_half_precision_weights():
    assert max(run_ranks(2, check_reduced_precision)) < 3e-2
