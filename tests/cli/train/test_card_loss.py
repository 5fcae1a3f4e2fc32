"""A model card's code, run as a reader would, gives the evaluation loss that the card reports."""

import json
import re

import pytest
import torch
import transformers

from tests.cli.runs import metrics_of
from tests.cli.train.test_uploads import WIDE
from tests.support.checkpoints import SUMS, save_checkpoint, tiny_tokenizer, write_rows
from tests.support.models import quick_and_slow

# The flags, and how far the losses may differ. In 4 bits, bitsandbytes may compute in bf16.
CASES = {
    "default": ("", 0.01),
    "fp32": ("--quant none --precision fp32", 1e-4),
    "own chat format": ("--quant int8 --precision fp32", 1e-4),
    "best": ("--quant none --precision fp32 --keep-best --eval-every 1 --lr 0.3", 1e-4),
}


def losses_of_card(run, rows):
    """The card's figure, and the mean over the answers' tokens under the card's code."""
    card, names = (run / "README.md").read_text(), {}
    code = re.search("```python\n(.*?)```", card, re.S)[1]
    exec(code.replace("path/to/this/folder", str(run)), names)
    model, tokenizer, losses = names["model"], names["tokenizer"], []
    for row in rows:
        turns = [
            {"role": r, "content": c}
            for r, c in zip(("user", "assistant"), row.values(), strict=True)
        ]
        start = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True).input_ids)
        ids = tokenizer.apply_chat_template(turns).input_ids
        ids = torch.tensor(ids[: ids.index(tokenizer.eos_token_id, start) + 1])
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            logits = model(input_ids=ids[None]).logits[0, start - 1 : -1].float()
        losses.append(torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none"))
    return float(re.search(r"Evaluation loss.*\| ([\d.]+) \|", card)[1]), torch.cat(
        losses
    ).mean().item()


@pytest.mark.parametrize("case", quick_and_slow(list(CASES), ["default"]))
def test_the_code_gives_the_loss_in_the_table(cli, tmp_path, case):
    (flags, tolerance), run = CASES[case], tmp_path / "run"
    tokenizer = tiny_tokenizer(chat_template=None) if case == "own chat format" else None
    base = save_checkpoint(tmp_path / "base", "qwen2", tokenizer, num_hidden_layers=1, **WIDE)
    transformers.AutoModelForCausalLM.from_pretrained(base).bfloat16().save_pretrained(base)
    train = ("train", "--model", base, "--out", run, "--steps", 4, "--lr", 0.02)
    train += ("--data", write_rows(tmp_path / "rows.jsonl", SUMS[:7]))
    result = cli(
        *train, "--eval-data", write_rows(tmp_path / "test.jsonl", SUMS[7:]), *flags.split()
    )
    assert result.exit_code == 0, result.stderr
    reported, found = losses_of_card(run, SUMS[7:])
    assert found == pytest.approx(reported, abs=tolerance)
    is_last = reported == round(metrics_of(run)[-1]["eval_loss"], 4)
    assert is_last == (case != "best")
    assert result.stderr.count("--quant none") == (case == "default")


def test_the_rows_of_a_split_are_found_again(cli, checkpoint, rows, tmp_path, untraced):
    train = ("train", "--model", checkpoint, "--data", rows, "--out", (run := tmp_path / "run"))
    train += ("--steps", 2, "--lr", 0.02, "--quant", "none", "--precision", "fp32")
    assert cli(*train, "--eval-fraction", 0.3, "--seed", 7, "--save-every", 2).exit_code == 0
    (held_out,) = json.loads((run / "training.json").read_text())["held_out_rows"]
    assert (held_out["file"], len(held_out["rows"])) == (rows.name, 3)
    reported, found = losses_of_card(run, [SUMS[row - 1] for row in held_out["rows"]])
    assert found == pytest.approx(reported, abs=1e-4)

    words = re.search("`lorapass (evaluate .*?)`", (run / "README.md").read_text())[1].split()
    for folder in (run, run / "checkpoints" / "step-00000002"):
        result = cli(*({"FOLDER": folder, "DATA": rows}.get(w, w) for w in words), "--json")
        assert json.loads(result.stdout)["loss"] == pytest.approx(reported, abs=1e-4)


@pytest.mark.slow
def test_quant_none_is_not_suggested_without_cause(cli, checkpoint, rows, tmp_path, monkeypatch):
    def suggests(out, *flags):
        train = ("train", "--model", checkpoint, "--data", rows, "--save-every", 1, "--steps", 1)
        result = cli(*train, "--out", tmp_path / out, *flags)
        assert result.exit_code == 0, result.stderr
        return "--quant none" in result.stderr

    assert suggests("run")
    assert not suggests("run", "--resume")
    assert not suggests("chosen", "--quant", "nf4")
    monkeypatch.setattr("lorapass.training.checks.memory._EASY_SHARE", 1e-9)
    assert not suggests("tight")
