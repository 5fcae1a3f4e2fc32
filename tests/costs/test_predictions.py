"""Weights, collectives and live memory, as predicted and in real steps of tiny models."""

import pytest
import torch.distributed as dist

import lorapass
from benchmarks.harness.memory import MIB, counting_saved, frozen_mib
from benchmarks.harness.traffic import counting_traffic, predicted_traffic
from lorapass.analysis.evaluator import PlanEvaluator
from tests.costs.checks import LiveBytes, full_batch
from tests.support.models import quick_and_slow, tiny_model
from tests.support.ranks import run_ranks

SHAPE = (6, 65)
DROPOUT = {"resid_pdrop": 0.1, "attn_pdrop": 0.1, "embd_pdrop": 0.1}
CASES = {
    "alone": ("llama", {}, {}),
    "recompute": ("llama", {}, {"recompute": "full", "microbatches": 2}),
    "dropout": ("gpt2", DROPOUT, {"quant": "int8"}),
    "eager-attention": ("gemma2", {}, {"precision": "fp32", "targets": ["v_proj"]}),
    "experts": ("mixtral", {}, {}),
    "uneven-sp": ("llama-9-3", {}, {"tp": 2, "sp": True, "recompute": "full"}),
    "tp": ("gpt2", DROPOUT, {"tp": 2, "mc2": "off", "recompute": "full"}),
    "tp-experts": ("mixtral", {}, {"tp": 2, "sp": True, "mc2": "on"}),
    "tp-dora": ("qwen3", {}, {"tp": 2, "dora": True, "train_modules": ["norm"]}),
    "1f1b": ("llama", {}, {"pp": 2, "microbatches": 4}),
    "gpipe": ("gpt2", {}, {"pp": 2, "microbatches": 3, "schedule": "gpipe", "recompute": "full"}),
    "interleaved": ("llama", {}, {"pp": 2, "microbatches": 6, "schedule": "interleaved"}),
    "dp": ("llama", {}, {"dp": 2, "microbatches": 3}),
    # The report has the first rank's sends, which are everyone's if tp divides the tokens.
    "all": ("llama", {}, {"tp": 2, "sp": True, "pp": 2, "microbatches": 3}),
}


def model_of(case):
    family, config, settings = CASES[case]
    return tiny_model(family, **config), lorapass.Plan(rank=4, **settings)


def measure(case):
    model, batch = lorapass.transform(*model_of(case)), full_batch(*SHAPE)
    lorapass.step(model, batch)
    model.zero_grad()
    with counting_traffic() as traffic, LiveBytes() as live:
        lorapass.step(model, batch)
    adapter = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    rank = dist.get_rank() if dist.is_initialized() else 0
    return rank, frozen_mib(model) * MIB, adapter, traffic, live.peak


@pytest.mark.parametrize("case", quick_and_slow(list(CASES), ["uneven-sp"]))
def test_a_step_takes_what_was_predicted(case):
    model, plan = model_of(case)
    report = lorapass.inspect(model, plan, batch_shape=SHAPE).to_dict()
    runs = run_ranks(plan.world_size, measure, case) if plan.world_size > 1 else [measure(case)]
    assert len(report["ranks"]) == len(runs)
    for rank, weights, adapter, traffic, peak in runs:
        predicted = report["ranks"][rank]
        assert predicted["weight_bytes"] == pytest.approx(weights, rel=0.001)
        assert predicted["adapter_bytes"] == adapter
        assert predicted_traffic(report, rank) == traffic
        assert bool(traffic) == (plan.world_size > 1)
        # Shared memory is no tensor of the step's.
        buffers = predicted["buffer_bytes"] % MIB
        tensors = predicted["activation_bytes"] + predicted["gradient_bytes"] + buffers
        assert tensors == pytest.approx(peak, rel=0.15)


@pytest.mark.parametrize("case", quick_and_slow(["alone", "dropout", "experts"], ["alone"]))
def test_blocks_save_what_autograd_saves(case):
    plain, plan = model_of(case)
    blocks = (
        PlanEvaluator(plain, plan).dry_compilation(plan).blocks(*SHAPE, tp_rank=0, on_gpu=False)
    )
    model = lorapass.transform(plain, plan)
    with counting_saved(model) as saved:
        lorapass.step(model, full_batch(*SHAPE))
    predicted = sum(block.saved for block in blocks) + blocks[0].shared_saved
    assert predicted == pytest.approx(sum(saved.values()), rel=0.03)
