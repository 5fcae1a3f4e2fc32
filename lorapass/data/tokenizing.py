"""Renders and tokenizes a source a few rows at a time, and marks the tokens that are labels."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lorapass.chat.chat_format import ChatFormat, Rendered
from lorapass.chat.conversations import Row
from lorapass.chat.markers import Span
from lorapass.data.locations import RowLocation, Tally, within
from lorapass.errors import ModelError

# Enough text for the tokenizer's threads, and little enough that its offsets stay small.
_CHARACTERS_PER_CALL = 200_000


@dataclass(frozen=True, eq=False)
class Tokenized:
    """A row's text and tokens, before it is cut to a length."""

    location: RowLocation
    is_text: bool  # and not a conversation
    rendered: Rendered
    ids: NDArray[np.int32]
    offsets: list[Span]
    is_label: NDArray[np.bool_]
    labels: NDArray[np.intp]  # the positions where `is_label` holds; never none

    def kept(self, max_length: int) -> int:
        """How many tokens are trained on. Those after the last label cannot change the loss."""
        count = int(np.searchsorted(self.labels, max_length))
        return int(self.labels[count - 1]) + 1 if count else 0

    def rendered_within(self, max_length: int | None) -> Rendered | None:
        """The text that is left at this length, or None if the row is skipped."""
        if max_length is None or self.labels[-1] < max_length:
            return self.rendered
        kept = self.kept(max_length)
        return self.rendered.cut(self.offsets[kept - 1][1]) if kept else None


def tokenize_rows(
    rows: Iterable[tuple[RowLocation, Row]], chat: ChatFormat, tally: Tally
) -> Iterator[Tokenized]:
    """The tokens of each row. A conversation may become several texts."""
    if not getattr(chat.tokenizer, "is_fast", False):
        raise ModelError(
            f"{type(chat.tokenizer).__name__} gives no character offsets, which are needed to "
            "find the answers: the model needs a tokenizer.json"
        )
    for chunk in _rendered_chunks(rows, chat, tally):
        texts = [rendered.text for *_, rendered in chunk]
        encodings = chat.tokenizer(texts, add_special_tokens=False, verbose=False).encodings
        for (location, is_text, rendered), encoding in zip(chunk, encodings, strict=True):
            id_list, offsets = encoding.ids, encoding.offsets
            if rendered.escaped:
                with within(location):
                    id_list, offsets = chat.encoder.encode_escaped(rendered.escaped)
            ids = np.array(id_list, np.int32)
            is_label = _labelled(ids, offsets, rendered.spans, chat.special_ids)
            if not (labels := np.flatnonzero(is_label)).size:
                raise location.error("the tokenizer leaves no token to train on")
            yield Tokenized(location, is_text, rendered, ids, offsets, is_label, labels)


def _rendered_chunks(
    rows: Iterable[tuple[RowLocation, Row]], chat: ChatFormat, tally: Tally
) -> Iterator[list[tuple[RowLocation, bool, Rendered]]]:
    chunk, characters = [], 0
    for location, row in rows:
        with within(location):
            texts = chat.render(row)
        for rendered in texts:
            for note in rendered.notes:
                tally.note(note, location)
            chunk.append((location, isinstance(row, str), rendered))
            characters += len(rendered.text)
            if characters >= _CHARACTERS_PER_CALL:
                yield chunk
                chunk, characters = [], 0
    if chunk:
        yield chunk


def _labelled(
    ids: NDArray[np.int32], offsets: list[Span], spans: tuple[Span, ...], special_ids: list[int]
) -> NDArray[np.bool_]:
    """Which tokens overlap a span, also one that joins a space to the answer's first word."""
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
