"""`lorapass generate`: answer a prompt or a file of them, with or without an adapter."""

import json
from dataclasses import replace
from pathlib import Path

import click

from lorapass.chat.conversations import Conversation
from lorapass.cli.flags.counts import COUNT
from lorapass.cli.flags.data import with_data_options
from lorapass.cli.terminal import write_result
from lorapass.cli.using.flags import AnswerFlags, ModelFlags, with_answer_flags, with_model_flags
from lorapass.data.image_sources import ImageSpool, find_image
from lorapass.data.layouts.images import request_with
from lorapass.data.locations import Tally, within
from lorapass.data.options import DataOptions
from lorapass.data.row_kinds import Prompt, images_of
from lorapass.data.values import LONE_SURROGATE
from lorapass.errors import DataError
from lorapass.notices import notice


@click.command()
@click.argument("prompt", required=False)
@click.option(
    "--image",
    "images",
    multiple=True,
    metavar="FILE",
    help="An image that PROMPT is about. Several stand at its <image> tags, or else before it.",
)
@click.option(
    "--prompts",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="Answer each row of a data file, as JSON lines with `prompt` and `answer`.",
)
@click.option(
    "--batch-size",
    type=COUNT,
    default=8,
    show_default=True,
    metavar="N",
    help="Rows of --prompts that are answered together.",
)
@with_model_flags
@with_answer_flags
@with_data_options
def generate(
    prompt: str | None,
    images: tuple[str, ...],
    prompts: Path | None,
    batch_size: int,
    model_flags: ModelFlags,
    answer_flags: AnswerFlags,
    data_options: DataOptions,
) -> None:
    """Stream an answer to PROMPT, or answer each row of --prompts.

    The base, its quantization and the system prompt are those of training, if they are known.
    Flags win. Without --adapter, the base alone answers.
    """
    if prompts is not None and images:
        raise click.UsageError("--image goes with PROMPT: the rows of --prompts name their own.")
    if prompts is None and replace(data_options, template_date=None) != DataOptions():
        raise click.UsageError("The flags for reading data need --prompts.")
    if prompts is not None and prompt is None:
        _answer_file(prompts, data_options.for_one_source(), batch_size, model_flags, answer_flags)
    elif prompt is not None and prompts is None:
        _answer_one(prompt, images, data_options.template_date, model_flags, answer_flags)
    else:
        raise click.UsageError("Give either PROMPT or --prompts FILE.")


def _answer_one(
    prompt: str, sources: tuple[str, ...], day: str | None, model: ModelFlags, flags: AnswerFlags
) -> None:
    if not prompt.strip():
        raise DataError("PROMPT is empty")
    if LONE_SURROGATE.search(prompt):
        raise DataError("PROMPT is not valid UTF-8")
    with within("--image"):
        images = tuple(find_image(source, Path()) for source in sources)
    with within("PROMPT"):
        conversation = Conversation([request_with(prompt, images)], images=images)
    opened = model.open(images=bool(images))
    answerer = flags.answerer(opened, model.system, day)
    with within("PROMPT"):
        request = answerer.request(conversation)
    opened.load()
    answer, _ = answerer.stream(request, write_result)
    write_result("\n")
    if not answerer.has_ended(answer):
        notice(f"the answer was cut off after {len(answer)} tokens: see --max-new-tokens")


def _answer_file(
    file: Path, options: DataOptions, batch_size: int, model: ModelFlags, flags: AnswerFlags
) -> None:
    from lorapass.data.prompts import read_prompts

    tally, cut_off, spool = Tally(), Tally(), ImageSpool()
    rows = [(at, _spooled(prompt, spool)) for at, prompt in read_prompts(file, options, tally)]
    tally.report()
    opened = model.open(images=any(images_of(prompt) for _, prompt in rows))
    answerer, requests = flags.answerer(opened, model.system, options.template_date), []
    for location, prompt in rows:
        with within(location):
            requests.append(answerer.request(prompt.request))
    opened.load()
    for first in range(0, len(rows), batch_size):
        batch = slice(first, first + batch_size)
        answers = answerer.answers(requests[batch])
        for (location, prompt), answer in zip(rows[batch], answers, strict=True):
            # As ASCII, so that no character of the answer can steer a terminal or end the line.
            write_result(
                json.dumps({"prompt": prompt.text, "answer": answerer.text_of(answer)}) + "\n"
            )
            if not answerer.has_ended(answer):
                cut_off.note("with an answer that was cut off: see --max-new-tokens", location)
    cut_off.report()


def _spooled(prompt: Prompt, spool: ImageSpool) -> Prompt:
    """The prompt without the bytes of any image that it embeds."""
    if not isinstance(request := prompt.request, Conversation):
        return prompt
    return replace(prompt, request=replace(request, images=spool.keep(request.images)), record={})
