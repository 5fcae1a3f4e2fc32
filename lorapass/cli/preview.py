"""`lorapass preview`."""

import json
from pathlib import Path

import click

from lorapass.cli.data_flags import with_data_options
from lorapass.cli.terminal import write_result
from lorapass.data.options import DataOptions


@click.command()
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@click.option("--model", required=True, metavar="NAME", help="A Hugging Face name or a folder.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each row.")
@with_data_options
def preview(file: Path, model: str, as_json: bool, data_options: DataOptions) -> None:
    """Show the rows of FILE as the model sees them, and what is trained."""
    from lorapass.data.chat import ChatFormat
    from lorapass.data.rows import check_rows, read_rows

    check_rows(file, data_options)

    from lorapass.pretrained import open_pretrained

    chat = ChatFormat(open_pretrained(model).tokenizer())
    for _, row in read_rows(file):
        rendered = chat.render(row)
        shown = {"text": rendered.text, "trained": rendered.trained}
        write_result(json.dumps(shown, indent=None if as_json else 2) + "\n")
