"""Train the same run as one process, with TP and with TP+SP, and plot the three loss curves.

    python examples/parallel_curves.py GSM8K_TRAIN_JSONL [FOLDER [STEPS]]

GSM8K is at github.com/openai/grade-school-math. The runs and curves.png go to FOLDER (by default
run-curves), and replace earlier ones there.
"""

import json
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYOUTS = {"one process": [], "TP": ["--tp", "2"], "TP+SP": ["--tp", "2", "--sp"]}
STYLES = (
    {"linewidth": 5, "color": "0.8"},
    {"linewidth": 1.5},
    {"linewidth": 1.5, "linestyle": ":"},
)


def losses_of(data: str, out: Path, steps: str, flags: list[str]) -> list[float]:
    command = [sys.executable, "-P", "-m", "lorapass", "train", "--model", MODEL, "--data", data]
    command += ["--out", str(out), "--overwrite", "--steps", steps, "--batch-size", "1", *flags]
    if status := subprocess.run(command, check=False).returncode:
        sys.exit(status)
    return [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]


def main(data: str, folder: str = "run-curves", steps: str = "100") -> None:
    curves = {
        name: losses_of(data, Path(folder, name), steps, flags) for name, flags in LAYOUTS.items()
    }
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    axes = figure.subplots()
    for (name, losses), style in zip(curves.items(), STYLES, strict=True):
        axes.plot(range(1, len(losses) + 1), losses, label=name, **style)
    axes.set(xlabel="step", ylabel="training loss")
    axes.legend()
    figure.savefig(Path(folder, "curves.png"))
    alone = curves.pop("one process")
    for name, losses in curves.items():
        gap = max(abs(ours - theirs) for ours, theirs in zip(losses, alone, strict=True))
        print(f"{name}: at most {gap:.4f} from one process")
    print(f"The plot is {Path(folder, 'curves.png')}")


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
