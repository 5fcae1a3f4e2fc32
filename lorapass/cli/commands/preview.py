"""`lorapass preview`: show a data file's rows as the model will see them."""

import dataclasses
import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import click

from lorapass.chat.chat_format import ChatFormat, Rendered
from lorapass.cli.flags.counts import COUNT
from lorapass.cli.flags.data import with_data_options
from lorapass.cli.flags.image_settings import image_settings_option
from lorapass.cli.flags.revision import with_revision
from lorapass.cli.terminal import say, write_result
from lorapass.data.limits import ModelLimits
from lorapass.data.locations import RowLocation, Tally, within
from lorapass.data.options import DataOptions
from lorapass.data.row_kinds import DataRow, Prompt, RowKind, Verdict
from lorapass.errors import DataError
from lorapass.notices import notice
from lorapass.training.objective_settings import OBJECTIVES, objectives_for
from lorapass.utils.text import count_of, printable

_MARKS = ("⟦", "⟧")
_ASCII_MARKS = ("[[", "]]")
_REPEATED_TOKEN = re.compile(r"([<\[][^<>\[\]\s]{1,40}[>\]])\1{3,}")
_NOUNS = {RowKind.PAIRS: "pair", RowKind.PROMPTS: "prompt"}
_TOO_LONG = "beyond the model's positions, refused without --max-length"


class _Shown(NamedTuple):
    """One text to show: a row, a side of a pair, or a prompt."""

    location: RowLocation
    rendered: Rendered
    verdict: Verdict | None = None


@click.command()
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@click.option(
    "--model", required=True, metavar="NAME", help="A Hugging Face name, a folder or a GGUF file."
)
@with_revision
@click.option(
    "--objective",
    type=click.Choice(list(OBJECTIVES)),
    help="Read the rows as this objective does.  [default: by the data]",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each row.")
@click.option("--rows", type=COUNT, metavar="N", help="Stop after N rows.")
@click.option(
    "--max-length",
    type=COUNT,
    metavar="TOKENS",
    help="Cut rows as training would.  [default: show them whole]",
)
@click.option(
    "--color/--no-color", default=None, help="Colour the trained text.  [default: on a terminal]"
)
@image_settings_option("the model's")
@with_data_options
def preview(
    file: Path,
    model: str,
    objective: str | None,
    as_json: bool,
    rows: int | None,
    max_length: int | None,
    color: bool | None,
    image_settings: str | None,
    data_options: DataOptions,
) -> None:
    """Show the rows of FILE as the model sees them, and what is trained."""
    from lorapass.data.rows import check_rows, has_images, kind_of, read_rows

    data_options = data_options.for_one_source()
    kind = OBJECTIVES[objective].kind if objective else kind_of(file, data_options)
    if not objective and kind is not RowKind.ANSWERS:
        hint = ". If the answers have an unusual name, give it as --completion-column"
        suited = " or ".join(objectives_for(kind))
        notice(f"the rows are {kind}, for --objective {suited}{hint * (kind is RowKind.PROMPTS)}")
    options = dataclasses.replace(data_options, kind=kind)
    check_rows(file, options)

    # torch and transformers take seconds to import: a broken file should not wait for them.
    from lorapass.pretrained import Pretrained
    from lorapass.pretrained.config import read_generation_config
    from lorapass.pretrained.processor import open_processor, reads_images
    from lorapass.pretrained.repository import find_repository

    repository = find_repository(model)
    pretrained, tally = Pretrained(repository), Tally()
    configs = pretrained.config, read_generation_config(repository)
    tokenizer = pretrained.tokenizer()
    if reads_images(pretrained) and has_images(file, options):
        tokenizer = open_processor(pretrained, tokenizer, image_settings)
    chat = ChatFormat(tokenizer, *configs, day=options.template_date)
    if color is None:
        color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    texts = _Texts(chat, ModelLimits.of(pretrained.config), max_length, tally)
    chosen = itertools.islice(read_rows(file, options, tally), rows)
    for shown in texts.of_prompts(chosen) if kind is RowKind.PROMPTS else texts.of(chosen, file):
        if as_json:
            _show_json(shown)
        else:
            title = f"{shown.location}: {shown.verdict}" if shown.verdict else str(shown.location)
            _show_marked(title, shown.rendered, color)
    tally.report()
    has_marks = not as_json and kind is not RowKind.PROMPTS
    legend = f". Trained text is in {' '.join(_marks())}" if has_marks else ""
    count = count_of(texts.count, _NOUNS.get(kind, "row"))
    say(f"{file}: {'the first ' if rows else ''}{count}{texts.losses()}{legend}")


class _Texts:
    """Renders rows as training would, and counts them."""

    def __init__(
        self, chat: ChatFormat, limits: ModelLimits, max_length: int | None, tally: Tally
    ) -> None:
        from lorapass.data.lengths import Lengths

        self.count = 0
        self._chat, self._limits, self._max_length, self._tally = chat, limits, max_length, tally
        self._lengths = Lengths(limits, max_length, tally)

    def of(self, rows: Iterable[tuple[RowLocation, DataRow]], file: Path) -> Iterator[_Shown]:
        from lorapass.data.tokenizing import tokenize_rows

        for texts in tokenize_rows(rows, self._chat, self._tally):
            self.count += 1
            try:
                if not self._lengths.fit(texts):
                    continue
            except DataError:
                self._tally.note(_TOO_LONG, texts[0].location)
            for text in texts:
                yield _Shown(text.location, text.rendered_within(self._max_length), text.verdict)
        self._lengths.check_some_row_fits(file)

    def of_prompts(self, rows: Iterable[tuple[RowLocation, DataRow]]) -> Iterator[_Shown]:
        for location, row in rows:
            assert isinstance(row, Prompt)
            self.count += 1
            with within(location):
                text, ids = self._chat.render_prompt(row.request), self._chat.prompt(row.request)
            if self._max_length and len(ids) >= self._max_length:
                self._lengths.skipped += 1
                continue
            try:
                self._limits.check_prompt(ids, self._chat.tokenizer)
            except DataError:
                self._tally.note(_TOO_LONG, location)
            yield _Shown(location, text)

    def losses(self) -> str:
        from lorapass.data.examples import losses

        lengths = self._lengths
        return losses(self._max_length, lengths.truncated, lengths.skipped, self._tally.skipped)


def _show_json(shown: _Shown) -> None:
    fields: dict[str, object] = {"text": shown.rendered.text, "trained": shown.rendered.trained}
    if shown.verdict:
        fields["verdict"] = shown.verdict
    if shown.verdict in (Verdict.REJECTED, Verdict.UNDESIRABLE):
        fields |= {"trained": [], "trained_against": shown.rendered.trained}
    if images := shown.rendered.images:
        fields["images"] = [image.name for _, image in images]
    # As ASCII, so that no character of the row can steer a terminal or end the line.
    write_result(json.dumps(fields) + "\n")


def _show_marked(title: str, rendered: Rendered, color: bool) -> None:
    opening, closing = _marks()

    def spelled(text: str) -> str:
        return _encodable(printable(text))

    def unmarked(text: str) -> str:
        """The row's own brackets are spelled out, so that they cannot pass for marks."""
        if rendered.images:
            text = _REPEATED_TOKEN.sub(lambda m: f"{m[1]}(x{len(m[0]) // len(m[1])})", text)
        return spelled(text.translate({ord(mark): ascii(mark)[1:-1] for mark in _MARKS}))

    title += "".join(
        f"; {each.name}, {each.size[0]} x {each.size[1]}" for _, each in rendered.images
    )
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
