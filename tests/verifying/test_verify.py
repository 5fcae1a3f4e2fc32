import copy
import dataclasses
import json
import subprocess
from unittest import mock

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import lorapass
from lorapass.cli import main
from lorapass.passes.lower.lower_linears import LowerLinears
from lorapass.passes.tensor_parallel.bucket_gradients import BucketGradients
from lorapass.passes.verifier import Verifier
from lorapass.runtime.ops.collectives import CopyToRegion
from lorapass.runtime.ops.linear.lora_linears import LoraLinears
from lorapass.verifying import samples, subjects
from tests.cli.runs import DEADLINE, LORAPASS, TORCHRUN
from tests.support.checkpoints import save_checkpoint
from tests.support.models import quick_and_slow, tiny_model
from tests.support.ranks import run_ranks

EXACT = lorapass.Plan(rank=4, alpha=6, precision="fp32")


class Network(nn.Module):
    """Quick to trace. It has dropout of its own, and reads one weight directly."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.dropout = nn.Embedding(50, 24), nn.Dropout(0.5)
        self.up, self.down, self.mix = nn.Linear(24, 40), nn.Linear(40, 24), nn.Linear(24, 24)
        self.head = nn.Linear(24, 50, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, input_ids, labels):
        x = self.mix(self.embed(input_ids))
        x = x + self.dropout(self.down(self.up(x).tanh()))
        return nn.functional.cross_entropy(self.head(x / 4).flatten(0, 1), labels.flatten())


def verify_network(model=None, **settings):
    ids = torch.randint(50, (2, 3, 7), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids[0], "labels": ids[1]}
    return lorapass.verify(model or Network(), dataclasses.replace(EXACT, **settings), batch=batch)


def invoke(*arguments):
    return CliRunner().invoke(main, ["verify", *map(str, arguments)], catch_exceptions=False)


def with_a_wrong_scale(name, factor):
    lower = LowerLinears.apply

    def apply(self, program):
        lower(self, program)
        for node in program.nodes:
            if isinstance(node.target, LoraLinears) and name in program.name_of(node.args[1][0][0]):
                (site,) = node.target.sites
                site = dataclasses.replace(site, scale=site.scale * factor)
                node.target = dataclasses.replace(node.target, sites=(site,))

    return mock.patch.object(LowerLinears, "apply", apply)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def bare_config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    config = {"model_type": "llama", "hidden_size": 1152, "num_attention_heads": 9,
              "num_key_value_heads": 3, "num_hidden_layers": 30, "dtype": "bfloat16"}  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {"dropout": 0.3, "quant": "int8", "rank_pattern": {"up": 2}, "rslora": True},
        {"dora": True, "dropout": 0.2, "microbatches": 2},
        {"train_modules": ["head", "mix"], "quant": "fp4", "precision": "bf16"},
    ],
)
def test_a_right_plan_matches_and_leaves_the_model_alone(settings):
    model = Network()
    before = copy.deepcopy(model.state_dict())
    result = verify_network(model, **settings)
    assert result and not result.is_shrunken
    assert 0 < result.comparisons[0].gradient_error < 1e-4
    assert result.comparisons[-1].precision == settings.get("precision", "fp32")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.dropout.p == 0.5 and model.up.weight.grad is None


def test_adapters_that_the_batch_does_not_reach_are_named(notices):
    model = Network()
    model.spare = nn.Linear(24, 24)
    assert verify_network(model)
    assert any("2 of 8 tensors no gradient" in each and ".spare." in each for each in notices())


class PartlyInFp32(Network):
    def __init__(self, refuses_autocast):
        super().__init__()
        self.refuses_autocast = refuses_autocast

    def forward(self, input_ids, labels):
        x = self.up(self.embed(input_ids))
        with torch.autocast("cpu", enabled=False):
            x = x @ torch.eye(40) if self.refuses_autocast else x
        logits = self.head(self.down(x.float()) / 4)
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


@pytest.mark.parametrize("refuses_autocast", [False, True])
def test_a_model_that_cannot_be_all_in_bf16_is_compared(refuses_autocast, notices):
    result = verify_network(PartlyInFp32(refuses_autocast), precision="auto")
    assert result and result.comparisons[-1].gradient_tolerance == 5e-2
    assert any("does not run in bf16" in each for each in notices()) == refuses_autocast


def test_a_model_that_holds_state_from_an_earlier_call_is_copied():
    model = Network()
    model.up.last_result = model.up(torch.ones(24))
    assert verify_network(model)
    assert lorapass.transform(model, EXACT).up.last_result.grad_fn is not None


def test_a_scale_that_is_two_percent_off_is_caught_even_for_a_bf16_plan():
    with with_a_wrong_scale("down", 1.02):
        result = verify_network(precision="bf16")
    assert not result and "DOES NOT MATCH" in str(result)
    assert ".down." in result.comparisons[0].where
    assert result.comparisons[0].gradient_error == pytest.approx(0.02, rel=0.3)


def verify_without_the_sum_of_gradients():
    def forget(self, program):
        for node in program.nodes:
            if isinstance(node.target, CopyToRegion) and any(
                "lora" in arg.name for arg in node.args
            ):
                for user in list(node.users):
                    user.replace_all_uses_with(node.args[user.args[1]])

    right = verify_network(tp=2)
    with mock.patch.object(BucketGradients, "apply", forget):
        refused = verify_network(tp=2)
        with mock.patch.object(Verifier, "check"):
            return right, refused, verify_network(tp=2)


def test_a_missing_collective_is_caught_with_and_without_the_graphs_verifier():
    for right, refused, wrong in run_ranks(2, verify_without_the_sum_of_gradients):
        assert right.matches
        assert not refused.matches and "bucket-gradients" in str(refused)
        (comparison,) = wrong.comparisons
        assert not wrong.matches and comparison.gradient_error > 0.3
        assert comparison.loss_error < 1e-5


def test_the_command_runs_a_checkpoint_and_exits_with_1_on_a_mismatch(checkpoint):
    right = invoke(checkpoint, "--precision", "fp32", "--each-pass")
    assert right.exit_code == 0 and "the real model" in right.stdout
    assert "loss error" in right.stdout and "worst gradient error" in right.stdout
    assert "compared after each of" in right.stdout
    with with_a_wrong_scale("v_proj", 2):
        wrong = invoke(checkpoint, "--precision", "fp32", "--json")
    assert wrong.exit_code == 1
    assert json.loads(wrong.stdout)["comparisons"][0]["gradient_error"] > 0.3


def test_a_model_is_shrunken_without_weights_or_without_room(checkpoint, bare_config, monkeypatch):
    assert "has no weights" in subjects.subject_of(bare_config, EXACT).description
    assert subjects.subject_of(checkpoint, EXACT, shrink=True).is_shrunken
    monkeypatch.setenv("LORAPASS_MEMORY", "1KiB")
    assert "of memory" in subjects.subject_of(checkpoint, EXACT).description
    assert not subjects.subject_of(checkpoint, EXACT, shrink=False).is_shrunken


def test_a_checkpoint_with_a_tokenizer_reads_prose(checkpoint):
    subject = subjects.subject_of(checkpoint, EXACT)
    tokenizer = subject.tokenizer()
    batch = samples.ragged_batch(subject.outline, EXACT, tokenizer)
    sentence = tokenizer("She opened the door, looked outside and saw that it was raining")
    assert batch["input_ids"][0].tolist() == sentence["input_ids"][: samples.TOKENS]
    assert len(set(batch["attention_mask"].sum(1).tolist())) == len(batch["labels"])


def test_bad_input_exits_with_2(bare_config, tmp_path):
    for arguments, cause in [
        ((tmp_path, "--tp", 2), "config.json"),
        ((bare_config, "--no-shrink"), "no weights"),
        ((bare_config, "--targets", "q_prj"), "q_proj"),
        ((bare_config, "--rank", 0), "rank=0"),
    ]:
        result = invoke(*arguments)
        assert result.exit_code == 2 and cause in result.stderr and not result.stdout


def test_what_cannot_be_compared_is_refused():
    class Noisy(Network):
        def forward(self, input_ids, labels):
            return super().forward(input_ids, labels) * (1 + torch.rand(()))

    class Unreached(Network):
        def forward(self, input_ids, labels):
            return super().forward(input_ids, labels) * 0

    with pytest.raises(lorapass.LorapassError, match="random numbers"):
        verify_network(Noisy())
    with pytest.raises(lorapass.LorapassError, match="no adapter a gradient"):
        verify_network(Unreached())
    with pytest.raises(lorapass.LorapassError, match="batch="):
        lorapass.verify(nn.Sequential(nn.Linear(4, 4), nn.Unflatten(3, (2, 2))))
    with pytest.raises(lorapass.LorapassError, match="no config"):
        lorapass.verify(Network(), shrink=True)


@pytest.mark.parametrize("family", quick_and_slow(["gpt2", "gemma2"], []))
def test_a_loaded_model_matches_at_its_own_precision(family):
    assert lorapass.verify(tiny_model(family).bfloat16(), lorapass.Plan(dropout=0.1))


@pytest.mark.slow
@pytest.mark.parametrize("joins", [False, True])
def test_the_command_starts_ranks_or_joins_them(bare_config, joins):
    torchrun = (*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    start = (*torchrun, "-m", "lorapass") if joins else LORAPASS
    flags = ("--pp=2", "--precision=fp32") if joins else ("--tp=2", "--sp")
    command = [*start, "verify", str(bare_config), *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("The plan matches") == 1 and "shrunken" in done.stdout
