"""The choices about reading data, for where the data alone does not tell."""

import dataclasses
import io
from dataclasses import dataclass
from datetime import date
from typing import Self

from lorapass.data.row_kinds import RowKind
from lorapass.errors import DataError

TEXT_ROWS = ("line", "paragraph", "file")


@dataclass(frozen=True)
class DataOptions:
    """How to read a data source. Each field but `held_out` and `kind` is the flag of its name.

    Args:
        messages_column, text_column: The column with a list of messages, or with a whole text.
        prompt_column, input_column, completion_column, system_column: The columns with the request,
            what is appended to it, the answer and the system prompt.
        chosen_column, rejected_column, label_column: The columns with the sides of a pair, and with
            the label of an answer.
        subset, split, eval_split: Which part of a dataset to read.
        encoding: That of a file which is not Unicode, such as "cp1252".
        text_rows: What a row of plain text is: "line", "paragraph" or "file".
        skip_broken_rows: Count and skip rows with missing or wrong fields.
        held_out: Read the evaluation split, and not the training split.
        template_date: The date that a chat template prints, as YYYY-MM-DD.
        kind: What to read each row as. By default, as answers or texts to imitate.

    Example:
        >>> DataOptions(prompt_column="ticket", completion_column="reply")
    """

    messages_column: str | None = None
    prompt_column: str | None = None
    input_column: str | None = None
    completion_column: str | None = None
    system_column: str | None = None
    text_column: str | None = None
    subset: str | None = None
    split: str | None = None
    eval_split: str | None = None
    encoding: str | None = None
    text_rows: str | None = None
    skip_broken_rows: bool = False
    held_out: bool = False
    template_date: str | None = None
    chosen_column: str | None = None
    rejected_column: str | None = None
    label_column: str | None = None
    kind: RowKind = RowKind.ANSWERS

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if isinstance(value, str) and not value.strip():
                raise DataError(f"{flag_of(name)} is empty")
        exchange = ("prompt_column", "input_column", "completion_column")
        for name, others in (("messages_column", exchange), ("text_column", self.columns())):
            other = next((each for each in others if each != name and getattr(self, each)), None)
            if getattr(self, name) and other:
                raise DataError(f"{flag_of(name)} and {flag_of(other)} cannot be used together")
        if self.text_rows not in (None, *TEXT_ROWS):
            raise DataError(f"--text-rows {self.text_rows} is not one of {', '.join(TEXT_ROWS)}")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise DataError(f"--encoding {self.encoding} is not a known text encoding") from None
        try:
            date.fromisoformat(self.template_date or "2000-01-31")
        except ValueError:
            raise DataError(f"--template-date {self.template_date} is not YYYY-MM-DD") from None

    def columns(self) -> dict[str, str]:
        """The columns that were named, by the field that names each."""
        given = vars(self).items()
        return {field: name for field, name in given if name and field.endswith("_column")}

    def for_evaluation(self) -> Self:
        """The options for `--eval-data`: the same columns, and a dataset's held-out split."""
        return dataclasses.replace(self, held_out=True)

    def for_one_source(self) -> Self:
        """The options for a command that reads one split: the `eval_split`, if one is named."""
        return self.for_evaluation() if self.eval_split else self


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")
