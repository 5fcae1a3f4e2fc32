"""Norms, gates, rotary embeddings and the scan of logits. `operations.py` has the formulas."""

import triton
import triton.language as tl

from lorapass.runtime.kernels.gpu.programs.elements import read, span, write

# tanh_gelu(x) = x * sigmoid(_GELU_SLOPE * (x + _GELU_CUBIC * x^3))
_GELU_SLOPE, _GELU_CUBIC = tl.constexpr(1.5957691216057308), tl.constexpr(0.044715)


@triton.jit
def _weighted(values, weight, col, inside):
    if weight is not None:
        values = values * read(weight + col, inside)
    return values


@triton.jit
def rms_norm(
    result, result_stride, x, x_stride, grad, grad_stride, weight, epsilon,
    WIDTH: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """One row. Its second reading comes from the cache."""
    row = tl.program_id(0).to(tl.int64)
    squares, products = tl.zeros((COLS,), tl.float32), tl.zeros((COLS,), tl.float32)
    for first in range(0, WIDTH, COLS):
        col = first + tl.arange(0, COLS)
        values = read(x + row * x_stride + col, col < WIDTH)
        squares += values * values
        if grad is not None:
            incoming = read(grad + row * grad_stride + col, col < WIDTH)
            products += values * _weighted(incoming, weight, col, col < WIDTH)
    factor = 1.0 / tl.sqrt(tl.sum(squares, 0) / WIDTH + epsilon)
    along = tl.sum(products, 0) / WIDTH * factor * factor
    for first in range(0, WIDTH, COLS):
        col = first + tl.arange(0, COLS)
        values = read(x + row * x_stride + col, col < WIDTH)
        if grad is None:
            values = _weighted(values * factor, weight, col, col < WIDTH)
        else:
            incoming = read(grad + row * grad_stride + col, col < WIDTH)
            values = (_weighted(incoming, weight, col, col < WIDTH) - values * along) * factor
        write(result + row * result_stride + col, values, col < WIDTH)


@triton.jit
def gate(
    result, result_stride, gates, gates_stride, up, up_stride,
    grad, grad_stride, grad_up, grad_up_stride, width, COLS: tl.constexpr, IS_GELU: tl.constexpr,
):  # fmt: skip
    """Given `grad`, `result` is the gradient of `gates`."""
    row, col = tl.program_id(0).to(tl.int64), span(tl.program_id(1), COLS)
    inside = col < width
    x = read(gates + row * gates_stride + col, inside)
    others = read(up + row * up_stride + col, inside)
    if IS_GELU:
        inner = _GELU_SLOPE * (x + _GELU_CUBIC * x * x * x)
        steepness = _GELU_SLOPE * (1.0 + 3.0 * _GELU_CUBIC * x * x)
    else:
        inner = x
        steepness = 1.0
    opening = tl.sigmoid(inner)
    if grad is None:
        write(result + row * result_stride + col, x * opening * others, inside)
    else:
        incoming = read(grad + row * grad_stride + col, inside)
        slope = opening + x * opening * (1.0 - opening) * steepness
        write(result + row * result_stride + col, incoming * others * slope, inside)
        write(grad_up + row * grad_up_stride + col, incoming * x * opening, inside)


@triton.jit(do_not_specialize=["count", "size_1", "size_2"])
def rotary(
    result, result_0, result_1, result_2, x, x_0, x_1, x_2,
    cos, cos_0, cos_1, cos_2, sin, sin_0, sin_1, sin_2, count, size_1, size_2,
    HALF: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, IS_BACKWARD: tl.constexpr,
):  # fmt: skip
    """`ROWS` of the `count` vectors of a 4-D tensor. `x_1` is the stride of `x` in dim 1."""
    row, col = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, COLS)[None, :]
    inside = (row < count) & (col < HALF)
    i = (row // size_2 // size_1).to(tl.int64)
    j = (row // size_2 % size_1).to(tl.int64)
    k = (row % size_2).to(tl.int64)
    x += i * x_0 + j * x_1 + k * x_2 + col
    cos += i * cos_0 + j * cos_1 + k * cos_2 + col
    sin += i * sin_0 + j * sin_1 + k * sin_2 + col
    result += i * result_0 + j * result_1 + k * result_2 + col
    first, second = read(x, inside), read(x + HALF, inside)
    if IS_BACKWARD:
        into_first, into_second = read(sin + HALF, inside), -read(sin, inside)
    else:
        into_first, into_second = -read(sin, inside), read(sin + HALF, inside)
    write(result, first * read(cos, inside) + second * into_first, inside)
    write(result + HALF, second * read(cos + HALF, inside) + first * into_second, inside)


@triton.jit(do_not_specialize=["first_class"])
def scan_logits(
    logits, stride, width, labels, first_class, peak, others, label_logits, decay,
    COLS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """One token, whose `width` logits fit in `STEPS` times `COLS`."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    label = tl.load(labels + row) - first_class
    old_peak, old_others = tl.load(peak + row), tl.load(others + row)
    tops, at_label = tl.zeros((COLS,), tl.float32) + old_peak, tl.zeros((COLS,), tl.float32)
    for step in range(STEPS):
        col = step * COLS + tl.arange(0, COLS)
        values = tl.load(logits + col, mask=col < width, other=float("-inf"))
        tops = tl.maximum(tops, values)
        at_label = tl.where(col == label, values, at_label)
    new_peak = tl.max(tops, 0)
    sums = tl.zeros((COLS,), tl.float32)
    for step in range(STEPS):
        col = step * COLS + tl.arange(0, COLS)
        values = tl.load(logits + col, mask=col < width, other=float("-inf"))
        values = tl.where(col == label, 0.0, tl.exp(values - new_peak))
        tl.store(logits + col, values, mask=col < width)
        sums += values
    shrinking = tl.exp(old_peak - new_peak)
    tl.store(others + row, old_others * shrinking + tl.sum(sums, 0))
    tl.store(label_logits + row, tl.sum(at_label, 0), mask=(label >= 0) & (label < width))
    tl.store(decay + row, shrinking)
    tl.store(peak + row, new_peak)
