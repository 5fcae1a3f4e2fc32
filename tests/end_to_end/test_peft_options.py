"""rsLoRA, DoRA, patterns and trained modules against the real PEFT, alone and in parallel."""

import copy
import itertools
import json
import re
import tempfile
from pathlib import Path

import peft
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import lorapass
from lorapass import LorapassError, Plan
from lorapass.adapters.keys import parameters_by_key
from lorapass.runtime.random.dropout_keys import stable_hash
from tests.support.models import quick_and_slow, ragged_batch, tiny_model
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same_grads, decoded, masks_of_step

SHARED_CONFIGS = sorted(Path(__file__).parents[3].glob("shared/data/adapters/*.json"))
PATTERNS = {"rank_pattern": {"v_proj|c_fc": 7}, "alpha_pattern": {r"1\.mlp\..*": 3.5}}
OPTIONS = {
    "dora": ("qwen2", {"dora": True, "rslora": True, **PATTERNS}),
    "dora-conv1d": ("gpt2", {"dora": True, "dropout": 0.3, "rslora": True, **PATTERNS}),
    "trained": ("llama", {"train_modules": ["embed_tokens", "lm_head", "input_layernorm"]}),
    "trained-conv1d": ("gpt2", {"train_modules": ["wte", "1.mlp"], "exclude": ["c_attn"]}),
}


class GivenMask(nn.Module):
    def __init__(self, name, probability):
        super().__init__()
        self.name, self.mask_of = name, masks_of_step(1, probability)

    def forward(self, x):
        return x * self.mask_of(self.name, x) if self.training else x


def perturbed(plain, plan):
    model = lorapass.transform(copy.deepcopy(plain), plan)
    for key, parameter in parameters_by_key(model).items():
        generator = torch.Generator().manual_seed(stable_hash(key))
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    return model


def in_peft(plain, model, plan, folder):
    """PEFT with our saved adapter, on bitsandbytes' values for the weights that we quantize."""
    lorapass.save_adapter(model, folder)
    base, trained = copy.deepcopy(plain), "|".join(["lm_head", *plan.train_modules])
    for name, module in base.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and not re.search(trained, name):
            weight = (module.weight.T if isinstance(module, Conv1D) else module.weight).detach()
            weight.copy_(decoded(weight.contiguous(), plan))
    theirs = peft.PeftModel.from_pretrained(base, folder, is_trainable=True).train()
    for name, module in base.named_modules():
        if plan.dropout and hasattr(module, "lora_dropout"):
            module.lora_dropout["default"] = GivenMask(name, plan.dropout)
    return theirs


def check_against_peft(case, layout, folder, eager=False):
    family, settings = OPTIONS[case]
    plain, batch = tiny_model(family), ragged_batch()
    plan = Plan(rank=4, precision="fp32", **settings, **layout)
    model = perturbed(plain, plan)
    theirs = in_peft(plain, model, plan, folder)
    expected = theirs(**batch).loss
    expected.backward()
    with torch.compiler.set_stance("force_eager" if eager else "default"):
        assert abs(lorapass.step(model, batch) - expected) < 1e-4
    grads = {
        re.sub(
            r"\.modules_to_save\.default|\.default(\.weight(?<=vector.default.weight))?", "", key
        ): p.grad
        for key, p in theirs.named_parameters()
        if p.requires_grad
    }
    assert_same_grads(lorapass.adapter_state(model, grads=True), grads)

    ids = batch["input_ids"]
    torch.testing.assert_close(
        lorapass.merge(model).eval()(ids).logits, theirs.eval()(ids).logits, atol=2e-4, rtol=2e-4
    )
    with tempfile.TemporaryDirectory() as back:
        theirs.save_pretrained(back, save_embedding_layers=False)
        again = lorapass.transform(plain, Plan.from_peft(back, **layout))
        lorapass.load_adapter(again, back)
    torch.testing.assert_close(*map(lorapass.adapter_state, (again, model)), atol=0, rtol=0)


@pytest.mark.parametrize("eager", [False, True], ids=["traced", "eager"])
@pytest.mark.parametrize("case", OPTIONS)
def test_one_process(case, eager, tmp_path, notices):
    check_against_peft(case, {}, tmp_path, eager)
    assert len(notices()) == eager


LAYOUTS = {"tp": {"tp": 2}, "sp": {"tp": 2, "sp": True}, "pp": {"pp": 2, "microbatches": 2}}
QUICK = [("dora", "sp"), ("trained", "pp")]


@pytest.mark.parametrize(
    ("case", "layout"),
    quick_and_slow(list(itertools.product(OPTIONS, LAYOUTS)), QUICK),
)
def test_two_ranks(case, layout, tmp_path):
    run_ranks(2, check_against_peft, case, LAYOUTS[layout], tmp_path)


def test_a_new_dora_adapter_changes_nothing():
    models = [
        lorapass.transform(tiny_model("gpt2"), Plan(dora=on, precision="fp32"))
        for on in (True, False)
    ]
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(*(lorapass.evaluate(m, ragged_batch()) for m in models))


def test_trained_modules_of_a_half_model_are_fp32(notices):
    plan = Plan(train_modules=["embed_tokens", "lm_head", "norm"], dora=True)
    model = lorapass.transform(tiny_model("llama", num_hidden_layers=1).bfloat16(), plan)
    lorapass.step(model, ragged_batch())
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert {(p.dtype, p.grad.dtype) for p in trained} == {(torch.float32, torch.float32)}
    assert model.lm_head.weight.dtype == torch.bfloat16
    assert notices() == []


def test_loraplus_gives_b_its_own_rate():
    model = lorapass.transform(tiny_model("llama"), Plan(targets=["q_proj"], dora=True))
    groups = torch.optim.AdamW(lorapass.parameter_groups(model, 1e-3, 16)).param_groups
    rates = {id(p): group["lr"] for group in groups for p in group["params"]}
    for key, parameter in parameters_by_key(model).items():
        assert rates[id(parameter)] == (16e-3 if "lora_B" in key else 1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "exclude_modules": ["k_proj"]},
        {"target_modules": ["q_proj", "mlp.up_proj"], "layers_to_transform": [1, 11]},
        {"target_modules": ["v_proj"], "layers_to_transform": [0], "layers_pattern": "layers"},
        {"target_modules": r".*\.1\d\..*o_proj", "rank_pattern": {"11.self_attn.o_proj": 2}},
    ],
)
def test_a_plan_from_a_config_adapts_what_peft_does(options):
    plain, config = tiny_model("llama", num_hidden_layers=12), peft.LoraConfig(**options)
    ours = lorapass.adapter_state(lorapass.transform(copy.deepcopy(plain), Plan.from_peft(config)))
    theirs = peft.get_peft_model_state_dict(peft.get_peft_model(plain, config))
    assert {k: v.shape for k, v in ours.items()} == {k: v.shape for k, v in theirs.items()}


@pytest.mark.parametrize(
    "option",
    [{"bias": "all"}, {"init_lora_weights": "pissa"}, {"trainable_token_indices": [3]}, {"new": 1}],
)
def test_an_option_that_we_lack_is_refused_by_name(option):
    config = {**peft.LoraConfig(target_modules=["q_proj"]).to_dict(), **option}
    with pytest.raises(LorapassError, match=f"{next(iter(option))}=.* is not implemented"):
        Plan.from_peft(config)


@pytest.mark.parametrize("path", SHARED_CONFIGS, ids=lambda path: path.stem)
def test_real_configs(path):
    config, plan = json.loads(path.read_text()), Plan.from_peft(path)
    assert (plan.rank, plan.alpha) == (config["r"], config["lora_alpha"])
    assert (plan.dropout, set(plan.targets)) == (
        config["lora_dropout"],
        {*config["target_modules"]},
    )
