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


@triton.jit
def read_factor(places, inside, DTYPE: tl.constexpr):
    """A factor of `tl.dot`. If it needs no rounding, it goes straight to the matrix units."""
    if IS_INTERPRETED or places.dtype.element_ty != DTYPE:
        values = rounded(read(places, inside), DTYPE)
    else:
        values = tl.load(places, mask=inside, other=0.0)
    return values


@triton.jit
def look_up(table, indices):
    """`table[indices]`. A gathering `tl.load` would first move the indices between threads."""
    if IS_INTERPRETED:
        values = tl.load(table + indices)
    else:
        places = (table + indices).to(tl.int64, bitcast=True)
        values = tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=f,l", [places], tl.float32, is_pure=True, pack=1
        )
    return values


if IS_INTERPRETED:

    def bound(scalar):
        """A scalar as the end of a loop, which the interpreter's `range` refuses."""
        return scalar.handle.data.item()

else:

    @triton.jit
    def bound(scalar):
        """A scalar as the end of a loop."""
        return scalar
