"""torch.compile with our backends, and models that bitsandbytes has quantized."""

import copy
import functools

import bitsandbytes
import peft
import pytest
import torch
import transformers

import lorapass
from lorapass import Plan
from lorapass.execution.compiled_model import compiled_of
from lorapass.runtime.ops.linear.lora_linears import LoraLinears
from tests.end_to_end.test_modules import Network, batch_of, branching_on_data
from tests.support.models import ragged_batch, tiny_model
from tests.support.ranks import run_ranks
from tests.support.reference import (
    Reference,
    assert_same_grads,
    assert_same_step,
    masks_of_step,
    randomize_adapter,
)

# bitsandbytes' own CPU layers decode other widths wrongly.
WIDTHS = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}


def check_our_backend(**layout):
    plain = tiny_model("llama", num_hidden_layers=1)
    model, plan = copy.deepcopy(plain), Plan(rank=4, precision="fp32", dropout=0.2, **layout)
    compiled = torch.compile(model, backend=lorapass.backend(model, plan), fullgraph=True)
    randomize_adapter(model)
    reference = Reference(plain, lorapass.adapter_state(compiled), plan)
    reference.mask_of = masks_of_step(1, 0.2)
    compiled(**ragged_batch(), use_cache=False).loss.backward()
    reference.step(ragged_batch())
    reference.mask_of = masks_of_step(2, 0.2)
    assert_same_step(compiled, reference, {**ragged_batch(), "use_cache": False})
    assert compiled_of(model).traces.rewriter.graphs_run == 2


def test_a_backend_from_a_plan():
    torch.compiler.reset()
    check_our_backend()


def test_a_backend_from_a_parallel_plan():
    run_ranks(2, check_our_backend, tp=2, sp=True)


def in_4bit(folder, family, dtype=torch.float32, **options):
    widths = {**WIDTHS, **({} if family == "gpt2" else {"intermediate_size": 128})}
    tiny_model(family, **widths).save_pretrained(folder)
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, **options}
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_compute_dtype=dtype, **options
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, quantization_config=config, device_map="cpu"
    )
    for module in model.modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            module.support_avx512bf16_for_cpu = False
    return model.train()


def with_peft(base, **options):
    torch.manual_seed(0)
    config = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **options}
    return peft.get_peft_model(base, peft.LoraConfig(**config)).train()


@pytest.fixture
def fused_sites(monkeypatch):
    """For each site that our op runs: its format, and whether an adapter is inside."""
    seen, call = [], LoraLinears.__call__

    @functools.wraps(call)
    def spy(op, x, operands, dtypes, **options):
        seen.extend(
            (s.format.quant, o[2] is not None) for s, o in zip(op.sites, operands, strict=True)
        )
        return call(op, x, operands, dtypes, **options)

    monkeypatch.setattr(LoraLinears, "__call__", spy)
    return seen


def assert_compiles_to_the_same(model, batch, tolerance=2e-3):
    torch.compiler.reset()
    before, results = {name: id(p) for name, p in model.named_parameters()}, []
    for each in (model, torch.compile(model, backend="lorapass")):
        torch.manual_seed(3)
        output = each(**batch)
        loss = getattr(output, "loss", output)
        loss.backward()
        results.append(
            (loss, {n: p.grad.float() for n, p in model.named_parameters() if p.requires_grad})
        )
        model.zero_grad()
    assert abs(results[0][0] - results[1][0]) < (1e-4 if tolerance <= 2e-3 else 3e-2)
    assert_same_grads(results[1][1], results[0][1], tolerance)
    assert {name: id(p) for name, p in model.named_parameters()} == before


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_a_plain_peft_model(family, fused_sites, notices):
    assert_compiles_to_the_same(with_peft(tiny_model(family, num_hidden_layers=1)), ragged_batch())
    assert fused_sites == [("none", True)] * (7 if family == "qwen2" else 4)
    assert notices() == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_a_4bit_peft_model(dtype, tmp_path, fused_sites, notices):
    base = in_4bit(tmp_path, "qwen2", dtype, bnb_4bit_use_double_quant=dtype == torch.float32)
    model = with_peft(base, target_modules=["q_proj", "v_proj", "down_proj"])
    assert_compiles_to_the_same(model, ragged_batch(), 2e-3 if dtype == torch.float32 else 0.1)
    assert sorted(fused_sites) == [("nf4", False)] * 4 + [("nf4", True)] * 3
    assert notices() == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_dropout": 0.3}, "dropout"),
        pytest.param({"use_dora": True}, "graph break", marks=pytest.mark.slow),
    ],
)
def test_other_adapters_are_right_and_reported(options, message, notices):
    model = with_peft(tiny_model("llama", num_hidden_layers=1), **options)
    assert_compiles_to_the_same(model, ragged_batch())
    assert any(message in each for each in notices())


@pytest.mark.slow
def test_a_prepared_4bit_model_with_checkpointing(tmp_path, fused_sites):
    base = peft.prepare_model_for_kbit_training(in_4bit(tmp_path, "llama"))
    assert_compiles_to_the_same(with_peft(base), ragged_batch())
    assert ("nf4", True) in fused_sites


def test_a_graph_break_in_a_peft_model(notices):
    model = with_peft(Network(branching_on_data), target_modules=["up", "down"])
    assert_compiles_to_the_same(model, batch_of())
    assert any("graph break" in each for each in notices())


def check_packed(folder, family, settings, **layout):
    plan = Plan(rank=4, precision="fp32", **layout)
    model = lorapass.load(folder / "packed", plan)
    randomize_adapter(model)
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder / "plain").train()
    reference = Reference(plain, lorapass.adapter_state(model), Plan(rank=4, **settings))
    with torch.compiler.set_stance("default" if plan.pp > 1 else "force_eager"):
        assert_same_step(model, reference, ragged_batch())


@pytest.mark.parametrize(
    ("family", "settings", "layout"),
    [("qwen2", {}, {"tp": 2}), ("gpt2", {"quant": "fp4", "double_quant": False}, {"pp": 2})],
)
def test_quantized_checkpoints_and_models_are_taken_as_they_are(
    family, settings, layout, tmp_path, monkeypatch
):
    plan = Plan(**settings)
    options = {"bnb_4bit_quant_type": plan.quant, "bnb_4bit_use_double_quant": plan.double_quant}
    theirs = in_4bit(tmp_path / "plain", family, **options)
    theirs.save_pretrained(tmp_path / "packed")
    run_ranks(2, check_packed, tmp_path, family, settings, **layout)
    expected = lorapass.load(tmp_path / "plain", plan).state_dict()

    monkeypatch.setattr("lorapass.bind.bind.quantize", None)
    check_packed(tmp_path, family, settings)
    for model in (lorapass.load(tmp_path / "packed"), lorapass.transform(theirs)):
        torch.testing.assert_close(model.state_dict(), expected, atol=0, rtol=0)
