"""Tokenizes a data file into compact rows of tokens and labels."""

import hashlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lorapass.data.chat import ChatFormat, Rendered, Span
from lorapass.data.jsonl import row_error
from lorapass.data.limits import ModelLimits
from lorapass.data.options import DataOptions
from lorapass.data.rows import read_rows
from lorapass.errors import DataError, ModelError
from lorapass.notices import notice

# Enough text for the tokenizer's threads, and little enough that its offsets stay small.
_CHARACTERS_PER_CALL = 200_000

Example = tuple[NDArray[np.int32], NDArray[np.bool_]]


@dataclass(frozen=True, eq=False)
class Examples:
    """The rows of one file, end to end, at five bytes a token."""

    path: Path
    tokens: NDArray[np.int32]
    trained: NDArray[np.bool_]
    bounds: NDArray[np.int64]  # row i is tokens[bounds[i] : bounds[i + 1]]
    pad_id: int
    max_length: int
    truncated_rows: int  # kept, with some of their labels cut off
    skipped_rows: int  # left out, with no label
    fingerprint: str  # a hash of every row's tokens and labels

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, row: int) -> Example:
        """The row's token ids, and which of them are labels."""
        span = slice(self.bounds[row], self.bounds[row + 1])
        return self.tokens[span], self.trained[span]

    def summary(self) -> str:
        line = (
            f"{self.path}: {len(self):,} rows, {len(self.tokens):,} tokens, "
            f"{int(self.trained.sum()):,} of them labelled"
        )
        if self.truncated_rows or self.skipped_rows:
            line += (
                f"; at --max-length {self.max_length}, {self.truncated_rows:,} truncated and "
                f"{self.skipped_rows:,} skipped with no labels left"
            )
        return line


def load_examples(
    path: str | Path,
    tokenizer: Any,
    config: Any,
    max_length: int | None = None,
    options: DataOptions | None = None,
) -> Examples:
    """Validate and tokenize a whole file for the model that `config` describes."""
    path, limits = Path(path), ModelLimits.of(config)
    max_length = limits.max_length(max_length)
    tokens, trained, bounds = array("i"), bytearray(), array("q", [0])
    truncated = 0
    needed_lengths = array("q")
    for line, (ids, is_label) in _tokenized_rows(path, ChatFormat(tokenizer)):
        labels = np.flatnonzero(is_label)
        if not labels.size:
            raise row_error(path, line, "the tokenizer leaves no token to train on")
        kept = labels[labels < max_length]
        if not kept.size:
            needed_lengths.append(labels[0] + 1)
            continue
        truncated += kept.size < labels.size
        length = kept[-1] + 1  # Tokens after the last label cannot change the loss.
        try:
            limits.check_token(int(ids[:length].max()), tokenizer)
        except DataError as error:
            raise row_error(path, line, error) from None
        tokens.frombytes(ids[:length].tobytes())
        trained += is_label[:length].tobytes()
        bounds.append(len(tokens))
    if not tokens:
        raise DataError(
            f"{path}: --max-length {max_length} leaves no labels in any row: the earliest "
            f"answer begins at token {min(needed_lengths)}"
        )
    return Examples(
        path,
        np.frombuffer(tokens, np.int32),
        np.frombuffer(trained, np.bool_),
        np.frombuffer(bounds, np.int64),
        pad_id=padding_id(tokenizer, limits),
        max_length=max_length,
        truncated_rows=truncated,
        skipped_rows=len(needed_lengths),
        fingerprint=hashlib.sha256(tokens.tobytes() + trained + bounds.tobytes()).hexdigest(),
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


def _tokenized_rows(path: Path, chat: ChatFormat) -> Iterator[tuple[int, Example]]:
    if not getattr(chat.tokenizer, "is_fast", False):
        raise ModelError(
            f"{type(chat.tokenizer).__name__} gives no character offsets, which are needed to "
            "find the answers: the model needs a tokenizer.json"
        )
    for chunk in _rendered_chunks(path, chat):
        encoded = chat.tokenizer(
            [rendered.text for rendered in chunk.values()],
            add_special_tokens=False,  # They are in the text already.
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        for (line, rendered), id_list, offsets in zip(
            chunk.items(), encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            ids = np.array(id_list, np.int32)
            yield line, (ids, _labelled(ids, offsets, rendered.spans, chat.special_ids))


def _rendered_chunks(path: Path, chat: ChatFormat) -> Iterator[dict[int, Rendered]]:
    chunk: dict[int, Rendered] = {}
    characters = 0
    for line, row in read_rows(path):
        try:
            chunk[line] = chat.render(row)
        except DataError as error:
            raise row_error(path, line, error) from None
        characters += len(chunk[line].text)
        if characters >= _CHARACTERS_PER_CALL:
            yield chunk
            chunk, characters = {}, 0
    if chunk:
        yield chunk


def _labelled(
    ids: NDArray[np.int32], offsets: list[Span], spans: tuple[Span, ...], special_ids: list[int]
) -> NDArray[np.bool_]:
    """Tokens that overlap a span, so also one that joins a space to the answer's first word."""
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    is_label = np.zeros(len(ids), np.bool_)
    for start, end in spans:
        inside = np.flatnonzero((starts < end) & (ends > start))
        # A header token may swallow the answer's leading whitespace, but is still the header.
        if inside.size and starts[inside[0]] < start and ids[inside[0]] in special_ids:
            inside = inside[1:]
        is_label[inside] = True
    is_label[:1] = False  # Nothing predicts the first token.
    return is_label
