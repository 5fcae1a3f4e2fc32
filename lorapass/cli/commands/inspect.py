"""`lorapass inspect`: report what a plan does to a model, without its weights."""

import json
import os
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import lorapass
from lorapass.cli.flags.costs import with_cost_flags
from lorapass.cli.flags.data import with_data_options
from lorapass.cli.flags.plan import with_plan
from lorapass.cli.flags.revision import with_revision
from lorapass.cli.terminal import say, write_result
from lorapass.config.plan import Plan
from lorapass.data.options import DataOptions
from lorapass.errors import LorapassError
from lorapass.utils.text import printable

_NO_PASS_NAMED = "all"


def _pass_option(flag: str, help: str) -> Any:
    return click.option(flag, is_flag=False, flag_value=_NO_PASS_NAMED, metavar="[PASS]", help=help)


@click.command()
@click.argument("model")
@click.option(
    "--data",
    multiple=True,
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="Estimate an epoch on these rows, at their own lengths. --max-length cuts them.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@_pass_option("--graph", "Print the graph before and after one pass, or each. Put it after MODEL.")
@_pass_option("--diff", "Print what one pass, or each, changes in the graph.")
@_pass_option("--dot", "Print the graph after one pass, or the last, for Graphviz.")
@click.option("--unfolded", is_flag=True, help="With --dot: every layer, not one of each kind.")
@click.option(
    "--html",
    type=click.Path(dir_okay=False, readable=False, writable=True, path_type=Path),
    help="Also write the report as one page that needs no network.",
)
@click.option("--every-layer", is_flag=True, help="Trace the layers that repeat another too.")
@with_revision
@with_plan
@with_cost_flags
@with_data_options
def inspect(
    model: str,
    data: tuple[Path, ...],
    data_options: DataOptions,
    as_json: bool,
    graph: str | None,
    diff: str | None,
    dot: str | None,
    unfolded: bool,
    html: Path | None,
    every_layer: bool,
    costs: dict[str, Any],
    plan: Plan,
) -> None:
    """Show if a run fits, its speed, and what its plan does to MODEL.

    MODEL is a Hugging Face name, a GGUF file, a checkpoint folder, or a folder with only
    config.json. No weights are loaded.
    """
    if graph is not None and diff == _NO_PASS_NAMED:
        graph, diff = None, graph
    outputs = {"--json": as_json or None, "--graph": graph, "--diff": diff, "--dot": dot}
    if len(asked := [flag for flag, value in outputs.items() if value is not None]) > 1:
        raise click.UsageError(f"{asked[0]} and {asked[1]} cannot be used together.")
    if unfolded and dot is None:
        raise click.UsageError("--unfolded needs --dot.")
    if not data and data_options != DataOptions():
        raise click.UsageError("The flags for reading data need --data.")
    if data and costs["images"]:
        raise click.UsageError("--images and --data cannot be used together: the rows tell.")
    if html is not None:
        _check_destination(html)
    name = next((each for each in (graph, diff, dot) if each not in (None, _NO_PASS_NAMED)), None)
    if name is not None:
        _check_pass(name, plan)
    if data:
        from lorapass.cli.data_size import shapes_of_data

        source = click.get_current_context().get_parameter_source("max_length")
        rows, tokens = costs["batch_shape"]
        max_length = None if source is ParameterSource.DEFAULT else tokens
        costs |= shapes_of_data(model, data, data_options, plan, rows, max_length)

    report = lorapass.inspect(model, plan, every_layer=every_layer or unfolded, **costs)
    if as_json:
        text = json.dumps(report.to_dict(), indent=2)
    elif graph is not None:
        text = report.graph_text(name)
    elif diff is not None:
        text = report.graph_diff(name)
    elif dot is not None:
        text = report.to_dot(name, fold=not unfolded)
    else:
        text = str(report)
    if report.repeats and (graph is not None or diff is not None):
        say(f"{len(report.repeats)} layers that repeat another are left out: see --every-layer")
    if html is not None:
        _write_page(html, report.to_html())
    write_result(printable(text).rstrip("\n") + "\n")


def _check_pass(name: str, plan: Plan) -> None:
    """Refuse a name that is no pass now, rather than after a large model's trace."""
    from lorapass.analysis.views.text import pass_before
    from lorapass.compiler.compile import possible_passes
    from lorapass.passes.analysis.snapshots import TRACE

    pass_before([TRACE, *possible_passes(plan)], name)


def _check_destination(path: Path) -> None:
    if not path.name:
        raise LorapassError("--html needs the name of a file")
    if not os.path.isdir(path.parent):  # noqa: PTH112 (Path's raises on a name that is too long)
        raise LorapassError(f"--html {path}: there is no folder {path.parent}")


def _write_page(path: Path, page: str) -> None:
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise LorapassError(f"--html {path} cannot be written: {error.strerror}") from None
    say(f"wrote {path}")
