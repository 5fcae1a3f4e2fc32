"""What each pass contributes: lorapass without it, beside lorapass with everything.

Without `fuse-loss` there is no `skip-dead-tokens` either, as that starts from the fused loss.
"""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import ours, report, workloads
from benchmarks.harness.learner import Learner
from benchmarks.harness.measurement import Contender, measure
from lorapass import Plan
from lorapass.runtime.memory import heap
from lorapass.runtime.ops.linear.lora_linears import LoraLinears

_VARIABLE = "LEFT_OUT"
_QUICK_BACKWARD, _HEAP = "the quick backward", "the heap of activations"
# No trial, which might decide otherwise without some pass.
_WITH_INT8 = Plan(int8_backward="on")
_PASSES = ("fuse-siblings", "fuse-loss", "fuse-pointwise", "lower-attention", "narrow-interiors")


def learner(model_name: str, adapter: Path, plan: Plan) -> Learner:
    """lorapass without one thing. In a process of its own, so it may patch what is no pass."""
    left_out = os.environ[_VARIABLE]
    if left_out == _QUICK_BACKWARD:
        LoraLinears.__call__ = _with_adapters_in_autograd
    if left_out == _HEAP:
        heap._heap = functools.cache(lambda: None)
    return ours.learner(
        model_name, adapter, plan, lambda passes: [p for p in passes if p.name != left_out]
    )


_fused = LoraLinears.__call__


def _with_adapters_in_autograd(
    op: LoraLinears, x: Tensor, operands: Sequence[Any], dtypes: Any, **options: Any
) -> tuple[Tensor, ...]:
    """The same kernel for the base, and PEFT's ops for each adapter."""
    dtype = op.compute_dtype if op.compute_dtype.is_floating_point else operands[0][2].dtype
    unadapted = [(*site[:2], None, None, None) for site in operands]
    bases, rows = _fused(op, x, unadapted, [dtype] * len(operands), **options), x.to(dtype)
    return tuple(
        (y + F.linear(F.linear(rows, a.to(dtype)), b.to(dtype)) * site.scale).to(wanted)
        for site, y, (_, _, a, b, _), wanted in zip(op.sites, bases, operands, dtypes, strict=True)
    )


def without(name: str, plan: Plan = _WITH_INT8) -> Contender:
    return Contender(name, f"{__spec__.name}:learner", plan, {_VARIABLE: name})


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M")
@click.option("--rows", type=click.IntRange(1), default=4, help="GSM8K rows in a batch.")
@click.option("--steps", type=click.IntRange(1), default=3, help="Steps that are timed.")
def main(model: str, rows: int, steps: int) -> None:
    contenders = [
        *map(without, ("nothing", _QUICK_BACKWARD, *_PASSES, "skip-dead-tokens", _HEAP)),
        without("the int8 backward", Plan(int8_backward="off")),
        without("anything below fp32", Plan(precision="fp32")),
    ]
    with workloads.gsm8k_batches(model, rows, steps, warmup=1) as workload:
        (whole,), *others = measure(contenders, workload)
    print(
        f"With everything: {whole.tokens_per_s:.0f} tokens/s, {whole.peak_over_imports_mib:.0f} MiB"
    )
    report.print_table(
        ["without", "time", "peak memory", "last loss"],
        (
            [
                each.name,
                f"{whole.tokens_per_s / each.tokens_per_s:.2f}x",
                f"{each.peak_over_imports_mib / whole.peak_over_imports_mib:.2f}x",
                f"{each.losses[-1] - whole.losses[-1]:+.4f}",
            ]
            for (each,) in others
        ),
    )


if __name__ == "__main__":
    main()
