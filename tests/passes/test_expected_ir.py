"""The graph of a few small models, before and after each pass, against the files in `expected/`.

After a change that is meant to alter them, write them anew and read their diff:

    pytest tests/passes/test_expected_ir.py --update-expected
"""

from pathlib import Path

import pytest
import torch

import lorapass
from tests.passes.history import format_history
from tests.passes.models import Decoder, Experts
from tests.support.models import ragged_batch

# By the name of its file: a model, the kernel or GPU that it is compiled for, and its plan.
CASES = {
    "dense": (lambda: Decoder().to(torch.bfloat16), "portable", {"recompute": "full"}),
    "experts": (lambda: Decoder(Experts).to(torch.bfloat16), "portable", {}),
    "tp_sp": (Decoder, "portable", {"tp": 2, "sp": True, "mc2": "on", "dropout": 0.1}),
    "pipeline": (lambda: Decoder(layers=2), "portable", {"pp": 2, "microbatches": 2}),
    "dora": (lambda: Decoder(checkpoints=True), "portable", {"dora": True, "targets": ["down"]}),
    "gpu": (Decoder, "h100", {}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_pass_gives_the_expected_graph(case, request, monkeypatch):
    build, target, settings = CASES[case]
    monkeypatch.setenv("LORAPASS_KERNEL", "portable")
    hardware = lorapass.Hardware(gpu=None if target == "portable" else target)
    plan = lorapass.Plan(rank=4, precision="bf16", **settings)
    report = lorapass.inspect(build(), plan, example=ragged_batch(), hardware=hardware)
    assert not [skip for skip in report.skipped if skip.by == "trace"]
    found, path = format_history(report.graphs), Path(__file__).parent / f"expected/{case}.txt"
    if request.config.getoption("--update-expected"):
        path.write_text(found)
    assert found == path.read_text()
