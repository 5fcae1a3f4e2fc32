"""Find an expert's rows in a matrix that is sorted by expert. The host never learns them."""

import triton
import triton.language as tl


@triton.jit
def rows_of_expert(ends, expert, count):
    """Where they start and stop among `count` rows. Without `ends`, it has them all."""
    if ends is None:
        start, stop = count * 0, count
    else:
        start = tl.load(ends + expert - 1, mask=expert > 0, other=0)
        start, stop = tl.maximum(start, 0), tl.minimum(tl.load(ends + expert), count)
    return start, stop


@triton.jit
def block_of_rows(ends, experts, count, block, EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """With each expert's rows cut into blocks of `ROWS`: a block's expert, the start and the stop
    of that expert's rows, and the block's place among them.

    Rows behind the last expert's belong to one more, and a block beyond those to none of them.
    """
    each = tl.arange(0, EXPERTS)
    starts = tl.load(ends + each - 1, mask=(each > 0) & (each <= experts), other=0)
    starts = tl.where(each <= experts, tl.maximum(starts, 0), count)
    stops = tl.minimum(tl.load(ends + each, mask=each < experts, other=count), count)
    blocks = tl.cdiv(tl.maximum(stops - starts, 0), ROWS)
    is_before = tl.cumsum(blocks, 0) <= block
    expert = tl.sum(is_before.to(tl.int64), 0)
    start = tl.sum(tl.where(each == expert, starts, 0), 0)
    stop = tl.sum(tl.where(each == expert, stops, 0), 0)
    return expert, start, stop, (block - tl.sum(tl.where(is_before, blocks, 0), 0)) * ROWS


@triton.jit
def source_rows(sources, rows, inside):
    """The rows of a matrix that `sources` puts at `rows`. Without it, they stay where they are."""
    if sources is not None:
        rows = tl.load(sources + rows, mask=inside, other=0).to(tl.int64)
    return rows
