"""`lorapass inspect`."""

import json

import click

import lorapass
from lorapass.cli.plan_flags import with_plan
from lorapass.cli.reserved import reserved_option
from lorapass.cli.terminal import write_result
from lorapass.plan import Plan

_EVERY_PASS = "all"
_COUNT = click.IntRange(1, 10**9)


@click.command()
@click.argument("model")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option(
    "--graph",
    is_flag=False,
    flag_value=_EVERY_PASS,
    metavar="[PASS]",
    help="Print the graph before and after one pass, or each. Put it after MODEL.",
)
@click.option("--batch-size", type=_COUNT, default=4, show_default=True, help="Rows, for bytes.")
@click.option("--max-length", type=_COUNT, default=512, show_default=True, help="Tokens of each.")
@reserved_option("--html")
@with_plan
def inspect(
    model: str, as_json: bool, graph: str | None, batch_size: int, max_length: int, plan: Plan
) -> None:
    """Show what a plan does to MODEL, without loading weights.

    MODEL is a Hugging Face name, a checkpoint folder, or a folder with only config.json.
    """
    if as_json and graph is not None:
        raise click.UsageError("--json and --graph cannot be used together.")
    report = lorapass.inspect(model, plan, batch_shape=(batch_size, max_length))
    if as_json:
        text = json.dumps(report.to_dict(), indent=2)
    elif graph is not None:
        text = report.graph_text(None if graph == _EVERY_PASS else graph)
    else:
        text = str(report)
    write_result(text.rstrip("\n") + "\n")
