"""The commands on a checkpoint of a mixture of experts."""

import pytest
import torch
import transformers

import lorapass
from tests.cli.runs import adapter_of, curve_of
from tests.support.checkpoints import save_checkpoint
from tests.support.models import ragged_batch

pytestmark = pytest.mark.slow


def test_train_resume_generate_and_merge(cli, rows, tmp_path):
    base = save_checkpoint(
        tmp_path / "base", "qwen2-moe", num_hidden_layers=1, output_router_logits=True
    )
    unbroken, resumed, merged = (tmp_path / name for name in ("unbroken", "resumed", "merged"))

    def run(*arguments):
        result = cli(*arguments, "--model", base)
        assert result.exit_code == 0, result.stderr

    train = ("train", "--data", rows, "--precision", "fp32", "--dropout", 0.1, "--save-every", 2)
    train += ("--lr", 0.01, "--lr-schedule", "constant", "--warmup", 0)
    run(*train, "--out", unbroken, "--steps", 4)
    run(*train, "--out", resumed, "--steps", 2)
    run(*train, "--out", resumed, "--steps", 4, "--resume")
    assert curve_of(resumed) == curve_of(unbroken) and adapter_of(resumed) == adapter_of(unbroken)

    run("generate", "--adapter", resumed, "--max-new-tokens", 3, "Hello")
    run("merge", "--adapter", resumed, "--out", merged, "--no-original")
    model = lorapass.load(base, lorapass.Plan.from_peft(resumed, precision="fp32"))
    lorapass.load_adapter(model, resumed)
    models = model, transformers.AutoModelForCausalLM.from_pretrained(merged)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        logits = [each.eval()(**ragged_batch()).logits for each in models]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
