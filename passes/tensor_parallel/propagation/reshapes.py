"""Carry a split from the result of a reshape back to its input."""

import functools
import math
from typing import Any

from lorapass.passes.tensor_parallel.propagation.demands import Split
from lorapass.runtime.core.tensor_type import Shape


@functools.lru_cache(maxsize=256)  # Every layer asks the same, for thousands of positions.
def through_reshape(before: Shape, after: Shape, wanted: Split) -> tuple[Split, Split] | None:
    """The splits of the input and of the result that hold the same elements, and cover `wanted`.

    They may hold more: half of a head, or of a group of heads, cannot be had alone.
    """
    dims, merged_after = _group_of(before, after, wanted.dim)
    stride = math.prod(merged_after)
    if not isinstance(stride, int):
        return None
    flat_period = wanted.period * stride
    rounded = None
    for dim in dims:
        inner = math.prod(before[dim + 1 : dims.stop])
        if not isinstance(inner, int) or flat_period % inner or inner == flat_period:
            continue
        period = _period_in(before[dim], flat_period // inner)
        if period is None:
            continue
        source = _regrouped(wanted, stride, inner, dim, period)
        result = _regrouped(source.with_period(flat_period // inner), inner, stride, wanted.dim,
                            wanted.period)  # fmt: skip
        shares = zip(source.indices, result.indices, strict=True)
        if all(len(s) * wanted.period == len(r) * period for s, r in shares):
            if result == wanted:
                return source, result
            rounded = rounded or (source, result)
    return rounded


def _regrouped(split: Split, stride: int, new_stride: int, dim: int, period: int) -> Split:
    """The runs of `new_stride` elements that the split's runs of `stride` elements touch."""

    def touched(index: int) -> list[int]:
        first, last = index * stride // new_stride, ((index + 1) * stride - 1) // new_stride
        return [run % period for run in range(first, last + 1)]

    return split.mapped(dim, period, touched).sorted()


def _period_in(size: Any, runs: int) -> int | None:
    """The period, along a dim of this size, of a pattern that repeats after `runs` steps."""
    if not isinstance(size, int):
        return runs if (size / runs).is_integer else None
    if size % runs == 0:
        return runs
    return size if size > 1 and runs % size == 0 else None


def _group_of(before: Shape, after: Shape, dim: int) -> tuple[range, Shape]:
    """The fewest input dims that are regrouped with `dim`, and the result's dims after it there."""
    ends = {math.prod(before[:end]): end for end in range(len(before) + 1)}
    first = next(s for s in range(dim, -1, -1) if math.prod(after[:s]) in ends)
    last = next((e for e in range(dim + 1, len(after)) if math.prod(after[:e]) in ends), None)
    stop = len(before) if last is None else ends[math.prod(after[:last])]
    return range(ends[math.prod(after[:first])], stop), after[dim + 1 : last]
