"""Choosing a device, running out of its memory, several ranks, and the benchmark."""

import contextlib
import importlib.metadata
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode

import lorapass
from benchmarks.gpu import __main__ as benchmark
from lorapass.compiler.compile import program_from_dynamo
from lorapass.compiler.local_target import traced_device
from lorapass.distributed.devices import choose_device
from lorapass.errors import PlanError
from lorapass.execution.compiled_model import CompiledModel, compiled_of
from lorapass.version import version
from tests.gpu.conftest import HAS_GPU
from tests.support.models import ragged_batch, tiny_model


def run(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture
def with_gpus(monkeypatch):
    def pretend(count, **variables):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "set_device", (current := []).append)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return current

    return pretend


def test_each_rank_takes_its_own_gpu(with_gpus):
    with_gpus(0)
    assert choose_device("auto", 4) == torch.device("cpu")
    with_gpus(2)
    assert [str(choose_device(name)) for name in ("auto", "cuda:1", "cpu")] == [
        *("cuda:0", "cuda:1", "cpu")
    ]
    current = with_gpus(2, RANK=3, WORLD_SIZE=4, LOCAL_RANK=1, LOCAL_WORLD_SIZE=2)
    assert [choose_device("auto", 4)] == current == [torch.device("cuda", 1)]


@pytest.mark.parametrize(
    ("count", "name", "ranks", "cause"),
    [
        (0, "cuda", 1, "device=cuda needs a GPU, but torch"),
        (1, "auto", 2, "2 ranks need a GPU each, but this host has 1 GPU:"),
        (2, "cuda", 4, "4 ranks need a GPU each, but this host has 2 GPUs"),
        (2, "cuda:2", 1, "cuda:2 does not exist"),
        (2, "cuda:1", 2, "cuda:1 is one GPU"),
        (2, "cdua", 1, "Did you mean 'cuda'"),
        (2, "cuda:-1", 1, "is invalid"),
    ],
)
def test_refusals(with_gpus, count, name, ranks, cause):
    with_gpus(count)
    with pytest.raises(PlanError, match=cause):
        choose_device(name, ranks)


def test_the_models_gpu_is_current_while_it_runs(with_gpus, monkeypatch):
    compiled = compiled_of(lorapass.transform(tiny_model("llama", num_hidden_layers=1)).eval())
    current = with_gpus(2)

    @contextlib.contextmanager
    def switching(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", switching)
    monkeypatch.setattr(CompiledModel, "device", torch.device("cuda", 1))
    for running in (compiled.one_step, compiled.one_call):
        with running({}):
            assert current == [1]
        assert not current


def test_a_scalar_of_the_host_does_not_choose_the_device():
    """Dynamo passes a float that varies as such a tensor."""
    module = fx.symbolic_trace(lambda factor, x: (x,))
    with FakeTensorMode():
        inputs = [torch.empty(()), torch.empty(2, device="cuda")]
    for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        node.meta["example_value"] = value
    assert traced_device(program_from_dynamo(module, inputs, {})).type == "cuda"


def test_inspect_packs_the_tokens_for_a_gpu():
    model = tiny_model("llama", num_hidden_layers=1)
    report = lorapass.inspect(model, hardware=lorapass.Hardware(gpu="h100"))
    assert not [skip for skip in report.skipped if skip.by == "skip-dead-tokens"]
    assert "packed(" in report.graphs["skip-dead-tokens"]


def test_a_source_tree_knows_its_version_without_an_install(monkeypatch):
    def missing(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", missing)
    stated = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert version() == stated["project"]["version"]


@pytest.mark.slow
def test_out_of_memory_names_settings_that_fit(monkeypatch):
    model = lorapass.transform(tiny_model("llama"), lorapass.Plan(recompute="none"))

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    monkeypatch.setattr("lorapass.api.step._attempt", fail)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**30, 2**36))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 2**35)
    with pytest.raises(
        lorapass.LorapassError, match=r"64 x 2000 tokens.*should fit with --"
    ) as info:
        lorapass.step(model, ragged_batch([2000] * 64))
    assert isinstance(info.value, torch.OutOfMemoryError)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_layouts_through_nccl():
    assert run("tests.gpu.ranks", "cuda").count("matches") == 5


@pytest.mark.slow
def test_ranks_agree_on_the_loss_scale():
    assert run("tests.gpu.ranks", "cpu", "stages", "replicas").count("matches") == 2


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="for the interpreter")
def test_sharded_plans_in_the_interpreter():
    pytest.importorskip("triton")
    output = run("tests.gpu.ranks", "cpu", "sequence", LORAPASS_KERNEL="triton")
    assert output.count("matches") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("baseline", "flags", "shown"),
    [
        ("peft", "", "lorapass-recompute compiled"),
        ("pytorch", "--batch shared-prompt --contenders lorapass eager", "lorapass eager"),
        ("pytorch", "--batch ragged --generate 3", "lorapass eager eager-16bit"),
    ],
    ids=["training", "shared-prompt", "generation"],
)
def test_the_benchmark_runs(baseline, flags, shown):
    if baseline == "peft":
        pytest.importorskip("bitsandbytes")
    flags = f"--only benchmark --model tiny --steps 1 --baseline {baseline} {flags}"
    output = run("benchmarks.gpu", *flags.split())
    assert all(f"| {name} |" in output for name in shown.split())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "--model tiny"),
        ("--model tiny --profile", "--profile"),
        ("--model tiny --baseline peft", "needs peft"),
    ],
)
def test_the_benchmark_refuses_what_it_cannot_run(flags, cause, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(benchmark, "_is_installed", lambda package: False)
    monkeypatch.setattr(sys, "argv", ["gpu", *flags.split()])
    assert benchmark.main() == 2
    assert cause in capsys.readouterr().err
