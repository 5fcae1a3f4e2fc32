"""Experts under checkpointing, autocast, bitsandbytes and torch.compile."""

import copy

import peft
import pytest
import torch
import transformers

import lorapass
from lorapass.execution.compiled_model import compiled_of
from tests.end_to_end.experts.checks import sparse_model, sparse_pair
from tests.support.models import ragged_batch
from tests.support.reference import assert_same_grads, assert_same_step, relative_error

pytestmark = pytest.mark.slow


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("way", ["own checkpoints", "full"])
def test_recomputing_draws_the_same_masks(way):
    def step(**settings):
        model, _ = sparse_pair("olmoe", dropout=0.3, **settings)
        if settings["recompute"] == "auto":
            model.gradient_checkpointing_enable()
        lorapass.step(model, ragged_batch())
        return lorapass.adapter_state(model, grads=True)

    assert_same_grads(step(recompute="full" if way == "full" else "auto"), step(recompute="none"))


def test_jitter_that_writes_to_the_tokens():
    model, reference = sparse_pair("mixtral", config={"router_jitter_noise": 0.2})
    torch.manual_seed(5)
    loss = lorapass.step(model, ragged_batch())
    torch.manual_seed(5)
    assert abs(loss - reference.step(ragged_batch())) < 1e-4
    assert_same_grads(lorapass.adapter_state(model, grads=True), reference.grads)


def test_autocast():
    model, reference = sparse_pair("mixtral", config={"num_experts_per_tok": 6})
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**ragged_batch()).loss
    loss.backward()
    assert abs(loss - reference.step(ragged_batch())) < 0.02
    assert_same_grads(lorapass.adapter_state(model, grads=True), reference.grads, 0.05)


def test_experts_and_routers_that_are_trained_whole():
    plain = sparse_model("mixtral")
    plan = lorapass.Plan(quant="none", precision="fp32", train_modules=["experts", "gate"])
    model = lorapass.transform(copy.deepcopy(plain), plan)
    lorapass.step(model, ragged_batch())
    plain(**ragged_batch()).loss.backward()
    ours = {k: v for k, v in lorapass.adapter_state(model, grads=True).items() if ".mlp." in k}
    assert_same_grads(
        ours, {f"base_model.model.{k}": v for k, v in gradients(plain).items() if ".mlp." in k}
    )


def test_experts_that_bitsandbytes_left_are_quantized(tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 4}
    sparse_model("mixtral", **sizes).save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, device_map="cpu"
    )
    expected, reference = sparse_pair("mixtral", config=sizes)
    model = lorapass.transform(base, compiled_of(expected).decisions.plan).train()
    lorapass.save_adapter(expected, tmp_path / "adapter")
    lorapass.load_adapter(model, tmp_path / "adapter")
    assert_same_step(model, reference, ragged_batch())


@pytest.mark.parametrize("parameters", [None, ["gate_up_proj", "down_proj"]])
def test_a_peft_model_under_our_backend(parameters):
    config = peft.LoraConfig(
        target_modules=["q_proj", "v_proj"], target_parameters=parameters, init_lora_weights=False
    )
    plain = peft.get_peft_model(sparse_model("mixtral", num_experts_per_tok=6), config)
    model = copy.deepcopy(plain)
    losses = [m(**ragged_batch()).loss for m in (torch.compile(model, backend="lorapass"), plain)]
    sum(losses).backward()
    assert relative_error(*(loss.detach() for loss in losses)) < 1e-2
    assert_same_grads(gradients(model), gradients(plain), 0.05)


def test_verify_and_estimates(notices):
    plain = sparse_model("qwen3-moe")
    assert lorapass.verify(plain, lorapass.Plan(precision="fp32", dropout=0.1)).matches
    assert any("compares without dropout" in text for text in notices())

    def flops(**config):
        report = lorapass.inspect(sparse_model("qwen3-moe", **config), lorapass.Plan(rank=1))
        return report.to_dict()["ranks"][0]["flops"]

    # Forward and backward of one more expert for each of 4 x 512 tokens, and a little for adapters.
    assert 1 < (flops(num_experts_per_tok=3) - flops()) / (4 * 3 * 48 * 40 * 2048) < 1.1
