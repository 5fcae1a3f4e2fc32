"""Print results as Markdown tables, which read well in a terminal and paste into the docs."""

from collections.abc import Iterable, Mapping, Sequence

import torch
import transformers
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.harness.measurement import Measurement

_FIGURES = {
    "tokens_per_s": ("tokens/s", ".0f"),
    "first_step_s": ("start to end of step 1, s", ".1f"),
    "peak_mib": ("peak memory, MiB", ".0f"),
    "peak_over_imports_mib": ("peak over imports, MiB", ".0f"),
}


def print_machine() -> None:
    cpu = torch.cpu.get_capabilities()
    names = ("avx2", "avx512_f", "avx512_vnni", "avx512_bf16", "amx_bf16")
    features = [name for name in names if cpu.get(name)]
    print(
        f"CPU: {cpu['cpu_name']} ({', '.join(features) or cpu['architecture']}), "
        f"{torch.get_num_threads()} threads; "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*header, box=box.MARKDOWN)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*row)
    Console(width=200, markup=False).print(table)


def print_comparison(ours: Measurement, *peers: Measurement) -> None:
    everyone = [ours, *peers]
    for each in everyone:
        print(f"{each.name}: {each.description}")
    header = ["", *(each.name for each in everyone), *(f"{ours.name} / {p.name}" for p in peers)]
    rows = []
    for figure, (title, style) in _FIGURES.items():
        values = [getattr(each, figure) for each in everyone]
        ratios = [f"{values[0] / value:.2f}x" for value in values[1:]]
        rows.append([title, *(format(value, style) for value in values), *ratios])
    print_table(header, rows)
    print_losses({each.name: each.losses for each in everyone})


def print_layouts(layouts: Sequence[Sequence[Measurement]]) -> None:
    """Each layout's ranks, beside the first layout. Memory is in MiB, rank by rank."""
    memory = {
        "weights_mib": "weights",
        "weights_but_embedding_mib": "without embedding and head",
        "saved_mib": "saved for backward",
        "loading_peak_mib": "loading peak",
        "peak_over_imports_mib": "peak",
    }
    first = layouts[0][0]
    print(f"{first.description}; memory in MiB for each rank, peaks over imports")
    rows = (
        [
            ranks[0].name,
            f"{ranks[0].tokens_per_s:.0f}",
            f"{ranks[0].tokens_per_s / first.tokens_per_s:.2f}x",
            *(", ".join(f"{getattr(each, figure):.0f}" for each in ranks) for figure in memory),
            f"{ranks[0].losses[-1]:.4f}",
        ]
        for ranks in layouts
    )
    print_table(["", "tokens/s", "ratio", *memory.values(), "last loss"], rows)


def print_losses(curves: Mapping[str, Sequence[float]]) -> None:
    steps = enumerate(zip(*curves.values(), strict=True), start=1)
    rows = [[str(step), *(f"{loss:.4f}" for loss in losses)] for step, losses in steps]
    print_table(["loss at step", *curves], rows)
