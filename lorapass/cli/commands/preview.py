"""`lorapass preview`: show a data file's rows as the model will see them."""

import itertools
import json
import os
import sys
from pathlib import Path

import click

from lorapass.chat.chat_format import ChatFormat, Rendered
from lorapass.cli.flags.data import with_data_options
from lorapass.cli.terminal import say, write_result
from lorapass.data.options import DataOptions
from lorapass.errors import DataError
from lorapass.utils.text import count_of, printable

_MARKS = ("⟦", "⟧")
_ASCII_MARKS = ("[[", "]]")


@click.command()
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@click.option("--model", required=True, metavar="NAME", help="A Hugging Face name or a folder.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each row.")
@click.option("--rows", type=click.IntRange(1, sys.maxsize), metavar="N", help="Stop after N rows.")
@click.option(
    "--max-length",
    type=click.IntRange(1, 10**9),
    metavar="TOKENS",
    help="Cut rows as training would.  [default: show them whole]",
)
@click.option("--color/--no-color", default=None, help="[default: colour on a terminal]")
@with_data_options
def preview(
    file: Path,
    model: str,
    as_json: bool,
    rows: int | None,
    max_length: int | None,
    color: bool | None,
    data_options: DataOptions,
) -> None:
    """Show the rows of FILE as the model sees them, and what is trained."""
    from lorapass.data.examples import losses
    from lorapass.data.lengths import Lengths
    from lorapass.data.limits import ModelLimits
    from lorapass.data.locations import Tally
    from lorapass.data.rows import check_rows, read_rows
    from lorapass.data.tokenizing import tokenize_rows

    check_rows(file, data_options)

    # torch and transformers take seconds to import: a broken file should not wait for them.
    from lorapass.pretrained import Pretrained
    from lorapass.pretrained.config import read_generation_config
    from lorapass.pretrained.repository import find_repository

    repository = find_repository(model)
    pretrained, tally = Pretrained(repository), Tally()
    lengths = Lengths(ModelLimits.of(pretrained.config), max_length, tally)
    configs = pretrained.config, read_generation_config(repository)
    chat = ChatFormat(pretrained.tokenizer(), *configs, day=data_options.template_date)
    if color is None:
        color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    chosen = itertools.islice(read_rows(file, data_options, tally), rows)
    count = 0
    for row in tokenize_rows(chosen, chat, tally):
        count += 1
        try:
            lengths.pieces(row)
        except DataError:
            tally.note("beyond the model's positions, refused without --max-length", row.location)
        rendered = row.rendered_within(max_length)
        if rendered and as_json:
            _show_json(rendered)
        elif rendered:
            _show_marked(str(row.location), rendered, color)
    lengths.check_some_row_fits(file)
    tally.report()
    cut = losses(max_length, lengths.truncated, lengths.skipped, tally.skipped)
    legend = "" if as_json else f". Trained text is in {' '.join(_marks())}"
    say(f"{file}: {'the first ' if rows else ''}{count_of(count, 'row')}{cut}{legend}")


def _show_json(rendered: Rendered) -> None:
    # As ASCII, so that no character of the row can steer a terminal or end the line.
    write_result(json.dumps({"text": rendered.text, "trained": rendered.trained}) + "\n")


def _show_marked(title: str, rendered: Rendered, color: bool) -> None:
    opening, closing = _marks()

    def spelled(text: str) -> str:
        return _encodable(printable(text))

    def unmarked(text: str) -> str:
        """The row's own brackets are spelled out, so that they cannot pass for marks."""
        return spelled(text.translate({ord(mark): ascii(mark)[1:-1] for mark in _MARKS}))

    pieces, shown = [click.style(f"--- {spelled(title)}", bold=True), "\n"], 0
    for start, end in rendered.spans:
        trained = opening + unmarked(rendered.text[start:end]) + closing
        # Line by line, as a pager forgets the colour at each line's end.
        lines = (click.style(line, fg="green", bold=True) for line in trained.split("\n"))
        pieces += [unmarked(rendered.text[shown:start]), "\n".join(lines)]
        shown = end
    pieces += [unmarked(rendered.text[shown:]).removesuffix("\n"), "\n"]
    click.echo("".join(pieces), color=color)


def _marks() -> tuple[str, str]:
    return _MARKS if _encodable(_MARKS[0]) == _MARKS[0] else _ASCII_MARKS


def _encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
