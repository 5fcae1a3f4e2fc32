"""Run the GPU tests, then time QLoRA on a random model with the shape of Llama 3 8B.

It needs no network, no data and no install. Without a GPU, pass `--model tiny`.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu.setting import BASELINES, BATCHES, CONTENDERS, GENERATORS, SHAPES, Setting

ROOT = Path(__file__).parents[2]
_TEST_PROCESSES = 12
# Contenders hold the same weights but for the rounding of scales, and start with `B = 0`.
_LOSS_TOLERANCE = 0.01


def main() -> int:
    arguments = _parse()

    import torch

    has_gpu = torch.cuda.is_available()
    if arguments.only != "tests" and (reason := _refusal(arguments, has_gpu)):
        print(f"Error: {reason}", file=sys.stderr)
        return 2
    passes = arguments.only == "benchmark" or _run_tests(has_gpu)
    if arguments.only != "tests":
        passes &= _run_benchmark(arguments)
    return 0 if passes else 1


def _parse() -> argparse.Namespace:
    def count(text: str) -> int:
        if int(text) < 1:
            raise ValueError(text)
        return int(text)

    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", choices=("tests", "benchmark"))
    parser.add_argument("--model", choices=SHAPES, default="llama-3-8b")
    parser.add_argument("--rows", type=count, help="default: 1, or 4 unless the batch is full")
    parser.add_argument(
        "--tokens", type=count, help="in a row (default: 2048 in all, or 64 if tiny)"
    )
    parser.add_argument("--batch", choices=BATCHES, default="full")
    parser.add_argument("--generate", type=count, metavar="TOKENS", help="in place of training")
    parser.add_argument("--steps", type=count, default=10, help="timed, after 3 that are not")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    parser.add_argument(
        "--baseline", choices=("peft", "pytorch"), help="default: peft, if it has bitsandbytes"
    )
    parser.add_argument("--profile", action="store_true", help="list a step's GPU kernels")
    return parser.parse_args()


def _refusal(arguments: argparse.Namespace, has_gpu: bool) -> str | None:
    """Why the benchmark cannot run as it is asked to."""
    if not has_gpu and arguments.model != "tiny":
        return "there is no GPU. To try this on the CPU, pass --model tiny."
    if not has_gpu and arguments.profile:
        return "--profile lists a GPU's kernels, and there is no GPU."
    if arguments.baseline == "peft" and not _has_4_bit_peft():
        return "--baseline peft needs peft and bitsandbytes."
    return None


def _run_tests(has_gpu: bool) -> bool:
    if not _is_installed("pytest"):
        print("The tests need pytest, which is not installed.", flush=True)
        return False
    # Most of their time goes to compiling Triton programs.
    workers = ["-n", str(_TEST_PROCESSES)] if has_gpu and _is_installed("xdist") else []
    command = [sys.executable, "-m", "pytest", "tests/gpu", "-q", "-rfEs", "--tb=short", *workers]
    return subprocess.run(command, cwd=ROOT).returncode == 0


def _run_benchmark(arguments: argparse.Namespace) -> bool:
    rows = arguments.rows or (1 if arguments.batch == "full" else 4)
    setting = Setting(
        arguments.model,
        rows,
        arguments.tokens or (64 if arguments.model == "tiny" else max(2048 // rows, 64)),
        arguments.batch,
        arguments.steps,
        arguments.baseline or ("peft" if _has_4_bit_peft() else "pytorch"),
        arguments.profile,
        arguments.generate or 0,
    )
    work = f"{setting.new_tokens} new tokens" if setting.new_tokens else "training"
    shape = f"{setting.batch} {rows} x {setting.tokens} tokens"
    print(f"\n{setting.model}, {shape}, {work}, NF4, rank 16", flush=True)
    names = arguments.contenders or (GENERATORS if setting.new_tokens else CONTENDERS)
    if not _is_installed("peft") and (of_peft := [n for n in names if n.endswith("16bit")]):
        print(f"Left out, as peft is not installed: {', '.join(of_peft)}", flush=True)
        names = [name for name in names if name not in of_peft]
    results = {name: _measure(name, setting) for name in names}
    done = {name: result for name, result in results.items() if result is not None}
    _print_table(done)
    losses = [result["first_loss"] for result in done.values()]
    agree = all(abs(loss - losses[0]) <= _LOSS_TOLERANCE * losses[0] for loss in losses)
    if not agree:
        print("\nThe first losses differ, so the contenders do not compute the same thing.")
    return agree and len(done) == len(results)


def _measure(name: str, setting: Setting) -> dict | None:
    """In a process of its own, so that its memory and its failures are its own."""
    command = [sys.executable, "-m", "benchmarks.gpu.measuring", name, json.dumps(setting)]
    run = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if run.returncode:
        print(f"{name} FAILED with exit status {run.returncode}", flush=True)
        return None
    result = json.loads(run.stdout.splitlines()[-1])
    print(f"{name}: {result['tokens_per_s']:,.0f} tokens/s; {result['description']}", flush=True)
    return result


def _print_table(results: dict[str, dict]) -> None:
    baselines = [name for name in BASELINES if name in results]
    columns = ["tokens/s", *(f"over {name}" for name in baselines), "peak GiB", "first step s"]
    rows = [["contender", *columns, "first loss", "last loss"], ["---"] * (len(columns) + 3)]
    for name, result in results.items():
        speed, peak = result["tokens_per_s"], result["peak_bytes"]
        ratios = [f"{speed / results[baseline]['tokens_per_s']:.2f}x" for baseline in baselines]
        memory = "" if peak is None else f"{peak / 2**30:.2f}"
        losses = [f"{result[key]:.4f}" for key in ("first_loss", "last_loss")]
        rows.append([name, f"{speed:,.0f}", *ratios, memory, f"{result['first_s']:.0f}", *losses])
    print("", *(f"| {' | '.join(row)} |" for row in rows), sep="\n")


def _has_4_bit_peft() -> bool:
    return _is_installed("peft") and _is_installed("bitsandbytes")


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


if __name__ == "__main__":
    sys.exit(main())
