import pytest
import torch.nn.functional as F
from torch import nn

from lorapass.passes.canonicalize.absorb_adapters import AbsorbAdapters
from lorapass.passes.ir.program import Skip
from lorapass.passes.manager import run_passes
from tests.passes.programs import LOWERING, frozen, program_of, rewrite, tensor

W, A, B = frozen(5, 8), nn.Parameter(tensor(2, 8).data), nn.Parameter(tensor(5, 2).data)


def absorbed(adapter):
    return rewrite(
        lambda x: F.linear(x, W) + adapter(x), [tensor(3, 8)], *LOWERING, AbsorbAdapters()
    )


def test_a_spelt_out_adapter_moves_into_its_base():
    change = absorbed(lambda x: F.linear(F.linear(x, A), B) * 1.5)
    assert change.before.count("lora_linears") == 3
    assert change.after == ["lora_linears", "getitem"]


@pytest.mark.parametrize(
    ("adapter", "reason"),
    [
        (lambda x: F.linear(F.linear(F.dropout(x), A), B) * 1.5, "dropout"),
        (lambda x: F.linear(F.linear(x.sin(), A), B) * 1.5, "no plain LoRA"),
    ],
)
def test_an_adapter_on_another_input_is_left_and_reported(adapter, reason):
    change = absorbed(adapter)
    assert change.is_nothing and reason in change.reasons


def test_another_skip_does_not_hide_that_report():
    program, _ = program_of(lambda x: F.linear(F.linear(x, A), B) * 1.5, [tensor(3, 8)])
    program.skipped.append(Skip("graph break", "trace", "a print"))
    run_passes(program, [*LOWERING, AbsorbAdapters()])
    assert "no plain LoRA" in program.skipped[-1].reason
