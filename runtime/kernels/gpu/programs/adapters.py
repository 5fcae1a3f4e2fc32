"""An adapter's narrow products. Each is bound by reading its wide factor, and reads it once."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lorapass.runtime.kernels.gpu.programs.dropout import MaskWords, dropped
from lorapass.runtime.kernels.gpu.programs.elements import (
    bound,
    read,
    read_factor,
    rounded,
    span,
    write,
)
from lorapass.runtime.kernels.gpu.programs.groups import rows_of_expert, source_rows


class Projection(NamedTuple):
    """A job that multiplies by one factor of an adapter: `x` to `h`, or `g` to `u`.

    The offsets count elements of the buffer, or columns of `left`.
    """

    source: Tensor
    stride: int
    width: int
    copy_at: int | None  # where the source itself goes
    factor_at: int | None
    rank: int
    narrow_at: int
    unrounded: Tensor | None  # gets the product too
    mask: MaskWords | None


class Gradient(NamedTuple):
    """A job for an adapter's gradient.

    `scale * (m * wide)^T narrow`, by the programs from `first_program` on.
    """

    first_program: int
    result: Tensor
    col_stride: int
    rank_stride: int
    wide: Tensor
    wide_stride: int
    sources: Tensor | None  # the rows of `wide` to take
    width: int
    narrow: Tensor
    narrow_stride: int
    rank: int
    scale: float
    mask: MaskWords | None


class Spread(NamedTuple):
    """A job for an adapter's part of `dx`, which is `m * (u A)`.

    The offsets count columns of `left`, and elements of the buffer.
    """

    narrow_at: int
    factor_at: int
    rank: int
    mask: MaskWords | None


@triton.jit(do_not_specialize=["tokens"])
def project(
    left, left_stride, buffer, stride, tokens, jobs, COUNT: tl.constexpr, IS_BACKWARD: tl.constexpr,
    TOKENS: tl.constexpr, COLS: tl.constexpr, RANKS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """Fill `left` with each `Projection`'s source, and with its product with `A^T` or `s B`."""
    for index in tl.static_range(COUNT):
        if tl.program_id(0) % COUNT == index:
            token = span(tl.program_id(0) // COUNT, TOKENS)[:, None]
            _project_tokens(
                left + token * left_stride, buffer, stride, token, token < tokens, jobs[index],
                IS_BACKWARD, TOKENS, COLS, RANKS, DTYPE,
            )  # fmt: skip


@triton.jit
def _project_tokens(
    left_rows, buffer, stride, token, has_token, job, IS_BACKWARD: tl.constexpr,
    TOKENS: tl.constexpr, COLS: tl.constexpr, RANKS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    rank = span(tl.program_id(1), RANKS)[None, :]
    total = tl.zeros((TOKENS, RANKS), tl.float32)
    for first in range(0, bound(job.width), COLS):
        cols = first + tl.arange(0, COLS)
        inside = has_token & (cols[None, :] < job.width)
        values = read_factor(job.source + token * job.stride + cols[None, :], inside, DTYPE)
        if job.copy_at is not None and tl.program_id(1) == 0:
            tl.store(left_rows + job.copy_at + cols[None, :], values, mask=inside)
        if job.factor_at is not None:
            if job.mask is not None:
                values = rounded(
                    dropped(values, job.mask, 0, token, cols[None, :], has_token), DTYPE
                )
            col = cols.to(tl.int64)[:, None]
            offsets = col * stride + rank if IS_BACKWARD else rank * stride + col
            in_factor = (col < job.width) & (rank < job.rank)
            factor = read_factor(buffer + job.factor_at + offsets, in_factor, DTYPE)
            total = tl.dot(values, factor, total, input_precision="ieee")
    if job.factor_at is not None:
        in_result = has_token & (rank < job.rank)
        write(left_rows + job.narrow_at + rank, total, in_result)
        if job.unrounded is not None:
            write(job.unrounded + token * job.rank + rank, total, in_result)


@triton.jit(do_not_specialize=["tokens"])
def adapter_gradients(
    jobs, tokens, ends, factors, COUNT: tl.constexpr,
    TOKENS: tl.constexpr, COLS: tl.constexpr, RANKS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """Each `Gradient`; with `ends`, for each expert over its own rows, each times its factor."""
    for index in tl.static_range(COUNT):
        own = tl.program_id(0) - jobs[index].first_program
        if (own >= 0) & (own * COLS < jobs[index].width):
            _gradient_columns(jobs[index], own, tokens, ends, factors, TOKENS, COLS, RANKS, DTYPE)


@triton.jit
def _gradient_columns(
    job, col_block, tokens, ends, factors,
    TOKENS: tl.constexpr, COLS: tl.constexpr, RANKS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    cols, rank = span(col_block, COLS), span(tl.program_id(1), RANKS)[None, :]
    expert = tl.program_id(2).to(tl.int64)
    start, stop = rows_of_expert(ends, expert, tokens)
    total = tl.zeros((COLS, RANKS), tl.float32)
    for first in range(0, bound(stop - start), TOKENS):
        place = (first + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
        token, has_token = start + place, start + place < stop
        rows = job.wide + source_rows(job.sources, token, has_token) * job.wide_stride
        wide = read_factor(rows + cols[None, :], has_token & (cols[None, :] < job.width), DTYPE)
        if job.mask is not None:
            wide = rounded(dropped(wide, job.mask, expert, place, cols[None, :], has_token), DTYPE)
        places = job.narrow + token * job.narrow_stride + rank
        narrow = read_factor(places, has_token & (rank < job.rank), DTYPE)
        if factors is not None:
            narrow = rounded(narrow * read(factors + token, has_token), DTYPE)
        total = tl.dot(tl.trans(wide), narrow, total, input_precision="ieee")
    col, result = cols[:, None], job.result + expert * job.width * job.rank
    places = result + col * job.col_stride + rank * job.rank_stride
    write(places, total * job.scale, (col < job.width) & (rank < job.rank))


@triton.jit(do_not_specialize=["tokens"])
def add_dropped(
    result, result_stride, left, left_stride, buffer, stride, tokens, width, jobs,
    COUNT: tl.constexpr, TOKENS: tl.constexpr, COLS: tl.constexpr, RANKS: tl.constexpr,
    DTYPE: tl.constexpr,
):  # fmt: skip
    """Add each `Spread` to `result`."""
    token, col = span(tl.program_id(0), TOKENS)[:, None], span(tl.program_id(1), COLS)[None, :]
    places, inside = result + token * result_stride + col, (token < tokens) & (col < width)
    total = read(places, inside)
    for index in tl.static_range(COUNT):
        term = tl.zeros((TOKENS, COLS), tl.float32)
        for first in range(0, bound(jobs[index].rank), RANKS):
            ranks = (first + tl.arange(0, RANKS)).to(tl.int64)
            has_rank = ranks < jobs[index].rank
            of_u = left + token * left_stride + jobs[index].narrow_at + ranks[None, :]
            of_a = buffer + jobs[index].factor_at + ranks[:, None] * stride + col
            term = tl.dot(
                read_factor(of_u, (token < tokens) & has_rank[None, :], DTYPE),
                read_factor(of_a, has_rank[:, None] & (col < width), DTYPE),
                term, input_precision="ieee",
            )  # fmt: skip
        if jobs[index].mask is not None:
            term = dropped(term, jobs[index].mask, 0, token, col, token < tokens)
        total += term
    write(places, total, inside)
