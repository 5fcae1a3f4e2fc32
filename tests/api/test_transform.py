"""What `transform` and `load` promise about the model that they return."""

import copy
import inspect
import io

import pytest
import torch
import transformers
from torch import nn

import lorapass
from lorapass.execution.compiled_model import compiled_of
from tests.support.checkpoints import save_checkpoint
from tests.support.models import ragged_batch, tiny_model
from tests.support.reference import assert_same_grads, assert_same_step, transformed_pair


@pytest.fixture(scope="module")
def pair():
    return transformed_pair(tiny_model("llama", num_hidden_layers=1))


def test_class_config_and_signature_stay():
    model = tiny_model("llama")
    kind, config, signature = type(model), model.config, inspect.signature(model.forward)
    assert lorapass.transform(model, lorapass.Plan()) is model
    assert (type(model), model.config) == (kind, config)
    assert inspect.signature(model.forward) == signature
    assert isinstance(model.model.layers[0].mlp.up_proj, nn.Linear)


def test_only_adapters_train_and_frozen_weights_are_held_once():
    model = lorapass.transform(tiny_model("llama"), lorapass.Plan(rank=2))
    trained = [p for p in model.parameters() if p.requires_grad]
    assert {type(p) for p in trained} == {nn.Parameter}
    assert len(trained) == len(lorapass.adapter_state(model)) == 2 * 7 * 2
    assert model.lm_head.weight is model.model.embed_tokens.weight
    layer = model.model.layers[0].mlp.up_proj
    frozen = [t for t in (*layer.parameters(), *layer.buffers()) if not t.requires_grad]
    assert sum(t.nbytes for t in frozen) < 0.55 * 88 * 48


def test_the_seed_alone_decides_the_initial_adapter():
    def initial(seed, **settings):
        torch.rand(seed + 1)
        plan = lorapass.Plan(seed=seed, **settings)
        state = lorapass.adapter_state(lorapass.transform(tiny_model("llama"), plan))
        assert not any(value.any() for key, value in state.items() if "lora_B" in key)
        return state["base_model.model.model.layers.1.self_attn.v_proj.lora_A.weight"]

    assert torch.equal(initial(1), initial(1, targets=["v_proj"]))
    assert not torch.equal(initial(1), initial(2))


def test_changing_shapes_need_few_traces():
    model, reference = transformed_pair(tiny_model("llama", num_hidden_layers=1))
    shapes = [(5, 5, 5, 5, 5), (9, 4), (6,), (48, 20, 3), (33,), (4, 4, 4, 4), (12, 3), (131, 7)]
    for lengths in shapes:
        assert_same_step(model, reference, ragged_batch(lengths))
    assert compiled_of(model).traces.rewriter.graphs_traced == (
        1 if torch.__version__ >= "2.13" else 2
    )


def test_generate_matches_and_traces_nothing(pair):
    model, reference = pair
    traces = compiled_of(model).traces.rewriter.graphs_traced
    ids = ragged_batch((6, 6))["input_ids"]
    ours, theirs = (m.generate(ids, max_new_tokens=6) for m in (model, reference.model))
    assert torch.equal(ours, theirs)
    assert compiled_of(model).traces.rewriter.graphs_traced == traces


def test_inference_mode_and_a_cache(pair):
    ids = ragged_batch((6, 6))["input_ids"]
    results = []
    for each in (pair[0], pair[1].model):
        with torch.inference_mode():
            cache = transformers.DynamicCache(config=each.config)
            each(ids[:, :5], cache=cache, use_cache=True)
            results.append(torch.cat([each(ids[:, 5:], cache=cache).logits,
                                      each(ids).logits], 1))  # fmt: skip
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_evaluate_keeps_the_mode_and_the_gradients():
    model, reference = transformed_pair(tiny_model("llama", num_hidden_layers=1), dropout=0.5)
    loss = lorapass.evaluate(model, ragged_batch())
    assert abs(loss - reference.step(ragged_batch())) < 1e-4
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.slow
def test_copies_are_independent(pair):
    model, reference = pair
    model.zero_grad()
    stream = io.BytesIO()
    torch.save(model, stream)
    stream.seek(0)
    reference.step(ragged_batch())
    for duplicate in (copy.deepcopy(model), torch.load(stream, weights_only=False)):
        lorapass.step(duplicate, ragged_batch())
        assert_same_grads(lorapass.adapter_state(duplicate, grads=True), reference.grads)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_state_dict_and_a_cast_keep_the_quantized_values(pair):
    model, _ = pair
    plan = compiled_of(model).decisions.plan
    other = lorapass.transform(transformers.AutoModelForCausalLM.from_config(model.config), plan)
    other.load_state_dict(model.state_dict())
    ours, theirs = (m.model.layers[0].mlp.up_proj for m in (other, model))
    assert torch.equal(ours.weight, theirs.weight)
    other.bfloat16()
    assert ours.weight.dtype == torch.bfloat16
    assert torch.equal(ours.weight_quantized, theirs.weight_quantized)


def test_clipping_returns_the_norm_before(pair):
    model, _ = pair
    lorapass.step(model, ragged_batch())

    def norm():
        return torch.cat([g.flatten() for g in lorapass.adapter_state(model, True).values()]).norm()

    before = norm()
    torch.testing.assert_close(lorapass.clip_grad_norm_(model, float(before) / 4), before)
    torch.testing.assert_close(norm(), before / 4)


@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.bfloat16), ("gpt2", torch.float16)])
def test_load_gives_what_transform_gives(family, dtype, tmp_path):
    tiny_model(family).to(dtype).save_pretrained(tmp_path, max_shard_size="20KB")
    loaded = lorapass.load(tmp_path).state_dict()
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded, lorapass.transform(plain).state_dict(), atol=0, rtol=0)


def test_a_loaded_model_trains(tmp_path):
    model = lorapass.load(save_checkpoint(tmp_path, num_hidden_layers=1))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
    losses = []
    for _ in range(20):
        losses.append(lorapass.step(model, ragged_batch()))
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] / 2


def with_nan():
    model = tiny_model("llama")
    model.model.layers[1].mlp.down_proj.weight.data[3, 3] = torch.nan
    return model


@pytest.mark.parametrize(
    ("build", "targets", "message"),
    [
        (lambda: tiny_model("llama"), ["q_prj"], "Did you mean 'q_proj'"),
        (lambda: tiny_model("llama"), ["q_proj", "embed_tokens"], "move it to train_modules"),
        (lambda: tiny_model("llama"), "q_proj", "A string is a regex"),
        (lambda: tiny_model("llama").double(), "all-linear", "float64"),
        (with_nan, "all-linear", "layers.1.mlp.down_proj.weight holds NaN"),
        (lambda: nn.Sequential(nn.LayerNorm(3)), "all-linear", "no linear layer"),
        (lambda: lorapass.transform(tiny_model("llama")), "all-linear", "already transformed"),
    ],
)
def test_a_refusal_leaves_the_model_untouched(build, targets, message):
    model = build()

    def snapshot():
        tensors = [(name, id(p), p.requires_grad) for name, p in model.named_parameters()]
        return tensors, [(type(m), sorted(vars(m))) for m in model.modules()]

    before = snapshot()
    with pytest.raises(lorapass.LorapassError, match=message):
        lorapass.transform(model, lorapass.Plan(targets=targets))
    assert snapshot() == before


def test_bad_batches_are_refused(pair):
    model, batch = pair[0], ragged_batch()
    none = torch.full_like(batch["labels"], -100)
    first_alone = none.index_fill(1, torch.tensor(0), 5)
    for labels in ({"labels": none}, {"labels": first_alone}, {"shift_labels": none}):
        with pytest.raises(lorapass.LorapassError, match="no labelled token"):
            lorapass.step(model, batch | labels)
    with pytest.raises(lorapass.LorapassError, match="return_tensors"):
        lorapass.step(model, {key: value.tolist() for key, value in batch.items()})
    with pytest.raises(lorapass.LorapassError, match="input_ids is of type str"):
        lorapass.step(model, batch | {"input_ids": "Some text"})
    with pytest.raises(lorapass.LorapassError, match="max_norm=None"):
        lorapass.clip_grad_norm_(model, None)
    with pytest.raises(lorapass.LorapassError, match=r"use lorapass\.transform"):
        lorapass.load(model)
    with pytest.raises(lorapass.LorapassError, match="add labels"):
        lorapass.step(model, {"input_ids": batch["input_ids"]})
    with pytest.raises(lorapass.LorapassError, match="has no adapter"):
        lorapass.step(tiny_model("llama"), batch)
