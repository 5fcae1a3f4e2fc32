"""One flag for each choice in `DataOptions`."""

import functools
from collections.abc import Callable
from typing import Any

import click

from lorapass.data.options import TEXT_ROWS, DataOptions, flag_of

Command = Callable[..., None]

# Each field's metavar and help. One without a metavar is a switch.
_FLAGS = {
    "messages_column": ("NAME", "The column with a list of messages."),
    "prompt_column": ("NAME", "The column with the user's request."),
    "input_column": ("NAME", "A column to append to the request, such as a context."),
    "completion_column": ("NAME", "The column with the answer."),
    "system_column": ("NAME", "The column with the system prompt."),
    "text_column": ("NAME", "A column to train on whole, without the chat template."),
    "chosen_column": ("NAME", "The column with the better answer of a pair."),
    "rejected_column": ("NAME", "The column with the worse answer of a pair."),
    "label_column": ("NAME", "The column that says whether an answer is desirable."),
    "subset": ("NAME", "Which configuration of a dataset to read."),
    "split": ("NAME", "Which split of a dataset to read.  [default: train]"),
    "eval_split": ("NAME", "Which split to evaluate on.  [default: validation, or else test]"),
    "encoding": ("NAME", "The encoding of a file that is not Unicode, such as cp1252."),
    "text_rows": (f"[{'|'.join(TEXT_ROWS)}]", "What one row of plain text is."),
    "template_date": ("YYYY-MM-DD", "The date that a chat template prints.  [default: today]"),
    "skip_broken_rows": (None, "Count and skip rows with missing or wrong fields."),
}


def with_data_options(command: Command) -> Command:
    """Give a command the data flags. It receives them as one `data_options`."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        options = DataOptions(**{name: arguments.pop(name) for name in _FLAGS})
        command(data_options=options, **arguments)

    for name, (metavar, help) in reversed(_FLAGS.items()):
        is_flag = True if metavar is None else None  # With False, click lets the value be left out.
        click.option(flag_of(name), is_flag=is_flag, metavar=metavar, help=help)(run)
    return run
