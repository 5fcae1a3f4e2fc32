"""How much of a barely trained adapter's gain in loss the merged checkpoint keeps."""

import tempfile
from pathlib import Path

import click
import torch
import transformers

import lorapass
from benchmarks.harness import ours, report
from benchmarks.harness.learner import train
from benchmarks.harness.texts import real_text
from lorapass.export.merged_checkpoint import merge_checkpoint
from lorapass.pretrained import open_pretrained


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M")
@click.option("--steps", type=click.IntRange(1), default=5)
def main(model: str, steps: int) -> None:
    corpus, plan = real_text(), lorapass.Plan(precision="fp32")
    held_out, *batches = corpus.full_batches(open_pretrained(model).tokenizer(), 1 + steps, 2, 256)
    print(f"{model}, {steps} steps of 2 x 256 tokens of {corpus.name}; one more batch is scored")
    with tempfile.TemporaryDirectory() as folder:
        adapter = Path(folder, "adapter")
        ours.save_initial_adapter(model, adapter, plan)
        learner = ours.learner(model, adapter, plan)
        losses = {"base": float(lorapass.evaluate(learner.model, held_out))}
        list(train(learner, batches))
        losses["adapter"] = float(lorapass.evaluate(learner.model, held_out))
        learner.save(adapter)
        for dtype in (torch.float32, torch.bfloat16):
            merge_checkpoint(model, adapter, Path(folder, str(dtype)), plan, dtype)
            merged = transformers.AutoModelForCausalLM.from_pretrained(
                Path(folder, str(dtype)), dtype=torch.float32
            )
            losses[f"merged, stored as {dtype}"] = merged(**held_out).loss.item()
    gain = losses["base"] - losses["adapter"]
    rows = ([n, f"{v:.4f}", f"{(losses['base'] - v) / gain:.1%}"] for n, v in losses.items())
    report.print_table(["", "loss", "share of the gain"], rows)


if __name__ == "__main__":
    main()
