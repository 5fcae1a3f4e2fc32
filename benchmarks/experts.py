"""Speed and memory of lorapass and of PEFT with bitsandbytes, on a mixture-of-experts model.

The model is random, with the layers of OLMoE-1B-7B but fewer of them, and a smaller vocabulary so
that its head has no more than its usual share of the work. Both adapt attention and every expert.
"""

import tempfile
from pathlib import Path

import click
import torch
import transformers

from benchmarks.harness import report
from benchmarks.harness.measurement import LORAPASS, STOCK_PEFT, Contender, Workload, measure
from benchmarks.harness.ours import save_initial_adapter
from lorapass import Plan

_HEAD_WIDTH, _CHOICES, _VOCABULARY = 128, 8, 4096
# Otherwise each step faults in fresh pages for the merged experts and their gradients.
_KEEP_PAGES = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(2**33))
TUNED_PEFT = Contender("tuned PEFT", STOCK_PEFT.builder, environment=_KEEP_PAGES)


def save_model(folder: Path, layers: int, width: int, experts: int) -> None:
    config = transformers.OlmoeConfig(
        vocab_size=_VOCABULARY, eos_token_id=0, num_hidden_layers=layers, hidden_size=width,
        num_attention_heads=width // _HEAD_WIDTH, intermediate_size=width // 2,
        num_experts=experts, num_experts_per_tok=_CHOICES,
    )  # fmt: skip
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--layers", type=click.IntRange(1), default=1)
@click.option("--width", type=click.Choice([256, 512, 1024, 2048]), default=2048)
@click.option("--experts", type=click.IntRange(_CHOICES), default=64, help="In each layer.")
@click.option("--rows", type=click.IntRange(1), default=2, help="Rows in a batch.")
@click.option("--length", type=click.IntRange(2), default=512, help="Tokens in a row.")
@click.option("--steps", type=click.IntRange(1), default=3, help="Steps that are timed.")
@click.option("--warmup", type=click.IntRange(1), default=2, help="Untimed steps before them.")
def main(
    layers: int, width: int, experts: int, rows: int, length: int, steps: int, warmup: int
) -> None:
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(_VOCABULARY, (warmup + steps, rows, length), generator=generator)
    batches = [{"input_ids": ids, "labels": ids} for ids in tokens]
    report.print_machine()
    print(
        f"{layers} x {experts} experts of width {width}, {_CHOICES} for each token, "
        f"{rows} x {length} random tokens; median of {steps} steps"
    )
    with tempfile.TemporaryDirectory() as folder:
        model, adapter = Path(folder, "model"), Path(folder, "adapter")
        save_model(model, layers, width, experts)
        save_initial_adapter(str(model), adapter, Plan())
        workload = Workload(str(model), adapter, batches, warmup)
        (ours,), (theirs,) = measure([LORAPASS, TUNED_PEFT], workload)
    report.print_comparison(ours, theirs)


if __name__ == "__main__":
    main()
