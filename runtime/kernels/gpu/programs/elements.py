"""Read and write elements of any float dtype."""

import triton
import triton.language as tl

IS_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def rounded(values, DTYPE: tl.constexpr):
    """fp32 `values` as factors of `tl.dot`. The interpreter has no bf16, so there they stay."""
    if IS_INTERPRETED and tl.bfloat16 == DTYPE:
        bits = values.to(tl.uint32, bitcast=True)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        result = nearest.to(tl.float32, bitcast=True)
    else:
        result = values.to(DTYPE)
    return result


@triton.jit
def read(places, inside):
    return tl.load(places, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def write(places, values, inside):
    tl.store(places, rounded(values, places.dtype.element_ty), mask=inside)


@triton.jit
def span(block, SIZE: tl.constexpr):
    """The indices of a block, in 64 bits, so that an offset may pass 2**31."""
    return block.to(tl.int64) * SIZE + tl.arange(0, SIZE)
