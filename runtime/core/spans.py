"""Divide a count into spans."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def even_spans(count: int, parts: int) -> list[slice]:
    """Consecutive spans whose lengths differ by at most 1, the longer ones first."""
    size, longer = divmod(count, parts)
    starts = [part * size + min(part, longer) for part in range(parts + 1)]
    return [slice(starts[part], starts[part + 1]) for part in range(parts)]


def length(span: slice) -> int:
    return span.stop - span.start
