"""A source's rows of tokens and labels, cut to length and mapped from disk."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lorapass.data.lengths import Lengths
from lorapass.data.limits import ModelLimits
from lorapass.data.options import DataOptions
from lorapass.data.places import Tally, count_of, within
from lorapass.data.rows import read_rows
from lorapass.data.sources import is_pipe
from lorapass.data.token_store import token_store
from lorapass.data.tokenizing import tokenize_rows
from lorapass.errors import DataError
from lorapass.notices import notice

Example = tuple[NDArray[np.int32], NDArray[np.bool_]]


@dataclass(frozen=True, eq=False)
class Examples:
    """The rows of one source, end to end."""

    path: Path
    tokens: NDArray[np.int32]
    trained: NDArray[np.bool_]
    bounds: NDArray[np.int64]  # row i is tokens[bounds[i] : bounds[i + 1]]
    pad_id: int
    max_length: int
    label_count: int
    truncated_rows: int  # kept, with some of their labels cut off
    overlong_rows: int  # left out, with all of their labels cut off
    unusable_rows: int  # left out for any other cause
    fingerprint: str  # a hash of every row's tokens and labels

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, row: int) -> Example:
        """The row's token ids, and which of them are labels."""
        span = slice(self.bounds[row], self.bounds[row + 1])
        return self.tokens[span], self.trained[span]

    @property
    def skipped_rows(self) -> int:
        return self.overlong_rows + self.unusable_rows

    def summary(self) -> str:
        return (
            f"{self.path}: {count_of(len(self), 'row')}, {len(self.tokens):,} tokens, "
            f"{self.label_count:,} of them labelled"
        ) + losses(self.max_length, self.truncated_rows, self.overlong_rows, self.unusable_rows)


def losses(max_length: int, truncated: int, overlong: int, unusable: int) -> str:
    """The end of a summary: the rows that are not trained on whole."""
    line = ""
    if truncated or overlong:
        line += (
            f"; at --max-length {max_length}, {truncated:,} truncated and "
            f"{overlong:,} skipped with no labels left"
        )
    return line + (f"; {unusable:,} skipped with nothing to train on" if unusable else "")


def load_examples(
    path: str | Path,
    tokenizer: Any,
    config: Any,
    max_length: int | None = None,
    options: DataOptions | None = None,
) -> Examples:
    """Validate and tokenize a whole source for the model that `config` describes."""
    path, limits = Path(path), ModelLimits.of(config)
    length, lengths, tally = limits.max_length(max_length), Lengths(), Tally()
    with token_store() as store:
        for row in tokenize_rows(read_rows(path, options, tally), tokenizer, tally):
            lengths.add(row)
            if kept := row.kept(length):
                with within(row.place):
                    limits.check_token(int(row.ids[:kept].max()), tokenizer)
                store.append(row.ids[:kept], row.is_label[:kept])
        if max_length is None and not is_pipe(path) and lengths.default(limits) > length:
            return load_examples(path, tokenizer, config, lengths.default(limits), options)
        check_some_row_fits(path, lengths, length)
        tally.report()
        return Examples(
            path,
            *store.mapped(),
            pad_id=padding_id(tokenizer, limits),
            max_length=length,
            label_count=store.label_count,
            truncated_rows=lengths.truncated(length),
            overlong_rows=lengths.skipped(length),
            unusable_rows=tally.skipped,
            fingerprint=store.fingerprint(),
        )


def check_some_row_fits(path: Path, lengths: Lengths, max_length: int) -> None:
    if lengths.shortest_useful() > max_length:
        raise DataError(
            f"{path}: --max-length {max_length} leaves no labels in any row: the earliest "
            f"answer begins at token {lengths.shortest_useful()}"
        )


def padding_id(tokenizer: Any, limits: ModelLimits) -> int:
    """Padding is masked by position, never by id, so any token that the model knows will do."""

    def is_usable(token_id: int | None) -> bool:
        return token_id is not None and token_id < (limits.vocabulary or token_id + 1)

    if is_usable(tokenizer.pad_token_id):
        return int(tokenizer.pad_token_id)
    stand_in = int(tokenizer.eos_token_id) if is_usable(tokenizer.eos_token_id) else 0
    name = tokenizer.convert_ids_to_tokens(stand_in)
    notice(f"the tokenizer has no pad token that the model knows; padding with {name!r}, masked")
    return stand_in
