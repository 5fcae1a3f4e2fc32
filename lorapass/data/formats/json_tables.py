"""Takes apart a file whose one JSON object is a whole table, as pandas writes it."""

import itertools
from collections.abc import Iterator, Set
from typing import Any

from lorapass.data.fields import plain_name
from lorapass.data.layouts import MESSAGES
from lorapass.data.places import Place
from lorapass.notices import notice

Values = Iterator[tuple[Place, Any]]


def unpacked(values: Values, fields: Set[str]) -> Values:
    for place, value in itertools.islice(values, 1):
        rows = _rows_in(value, fields) if isinstance(value, dict) else None
        following = list(itertools.islice(values, 1)) if rows else []
        if rows and not following:
            notice(f"{place.file}: its one object is read as a table of {len(rows):,} rows")
            yield from ((Place(place.file, number), row) for number, row in enumerate(rows, 1))
        else:
            yield from [(place, value), *following]
    yield from values


def _rows_in(table: dict[str, Any], fields: Set[str]) -> list[Any] | None:
    parts = list(table.values())
    known = [part for name, part in table.items() if plain_name(name) in fields]
    if not known:  # {"id 1": {"question": ...}, ...}
        are_rows = all(
            isinstance(part, dict) and fields & set(map(plain_name, part)) for part in parts
        )
        return parts if are_rows else None
    if all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        # {"question": {"0": ..., "1": ...}, ...}
        keys = list(parts[0])
        is_indexed = all(map(str.isdigit, keys))
        return [{name: table[name][key] for name in table} for key in keys] if is_indexed else None
    if all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        # {"question": [..., ...], ...}, but not one row's list of messages
        is_chat = not set(MESSAGES).isdisjoint(map(plain_name, table))
        if is_chat or any(isinstance(cell, dict | list) for part in known for cell in part):
            return None
        return [dict(zip(table, cells, strict=True)) for cells in zip(*parts, strict=True)]
    return None
