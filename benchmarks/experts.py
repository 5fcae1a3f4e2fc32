"""Speed and memory of lorapass and of PEFT with bitsandbytes, on a mixture-of-experts model.

The model is random, with the layers of OLMoE-1B-7B but fewer of them, and a smaller vocabulary so
that its head has no more than its usual share of the work. Both adapt attention and every expert.
"""

import click
import transformers

from benchmarks.harness import report, workloads
from benchmarks.harness.measurement import LORAPASS, PEFT_KEEPING_PAGES, measure

_HEAD_WIDTH, _CHOICES, _VOCABULARY = 128, 8, 4096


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
    config = transformers.OlmoeConfig(
        vocab_size=_VOCABULARY, eos_token_id=0, num_hidden_layers=layers, hidden_size=width,
        num_attention_heads=width // _HEAD_WIDTH, intermediate_size=width // 2,
        num_experts=experts, num_experts_per_tok=_CHOICES,
    )  # fmt: skip
    print(f"{layers} x {experts} experts of width {width}, {_CHOICES} for each token")
    with workloads.random_model(config, rows, length, steps, warmup) as workload:
        # Stock PEFT would fault in fresh pages for the merged experts at each step.
        (ours,), (theirs,) = measure([LORAPASS, PEFT_KEEPING_PAGES], workload)
    report.print_comparison(ours, theirs)


if __name__ == "__main__":
    main()
