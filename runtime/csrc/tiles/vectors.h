// Vector operations that every instruction set shares, on top of its header in `isa/`.
//
// `tiles/` and `ops/` are compiled once per path, in a namespace of the path's name. They must call
// no inline function or template from outside that namespace: the linker keeps one copy of those.
#pragma once

#include <cstring>

#include "abi.h"
#include "integers.h"
#include LORAPASS_ISA_HEADER

#define LORAPASS_INLINE inline __attribute__((always_inline))
#define LORAPASS_INLINE_LAMBDA __attribute__((always_inline))
#define LORAPASS_UNROLL _Pragma("GCC unroll 32")

namespace lorapass::LORAPASS_PATH {

constexpr int kTileCols = kTileVectors * kLanes;

using Ints = int32_t __attribute__((vector_size(sizeof(Floats))));

template <class Value = Floats>
LORAPASS_INLINE Value load(const void* at) {
  Value value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

LORAPASS_INLINE void store(void* at, Floats value) { std::memcpy(at, &value, sizeof value); }

// Into L2. The empty statement stops GCC from dropping a loop that only prefetches.
LORAPASS_INLINE void prefetch(const void* at) {
  __builtin_prefetch(at, 0, 2);
  __asm__ volatile("");
}

LORAPASS_INLINE void prefetch_bytes(const void* at, int64_t bytes) {
  for (int64_t done = 0; done < bytes; done += kLineBytes) {
    prefetch(static_cast<const char*>(at) + done);
  }
}

#ifndef LORAPASS_HAS_WORD_FACTORS
// One word as the left factor of an arithmetic's `dot`, for all lanes.
LORAPASS_INLINE Floats word_factor(float word) { return splat(word); }
#endif

#ifndef LORAPASS_HAS_BFLOAT16
// Rounds to the nearest, ties to even. A NaN must not carry over into an infinity or a zero.
LORAPASS_INLINE void store_bfloat16(uint16_t* at, Floats values) {
  const Words bits = Words(values), is_nan = Words(values != values);
  const Words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  store_halves(at, (rounded & ~is_nan) | (is_nan & 0x7FC0));
}
#endif

LORAPASS_INLINE int64_t element_bytes(Encoding encoding) {
  return encoding == Encoding::kFloat32 ? 4 : 2;
}

LORAPASS_INLINE char* address_of(const Matrix& matrix, int64_t row, int64_t col) {
  return static_cast<char*>(matrix.data) +
         (row * matrix.stride + col) * element_bytes(matrix.encoding);
}

LORAPASS_INLINE Floats load_as_floats(const void* at, Encoding encoding) {
  if (encoding == Encoding::kFloat32) return load(at);
  const auto* halves = static_cast<const uint16_t*>(at);
  return encoding == Encoding::kBfloat16 ? Floats(load_halves(halves) << 16) : load_float16(halves);
}

// Reads at most `count` elements. The other lanes are 0.
LORAPASS_INLINE Floats load_some(const void* at, Encoding encoding, int64_t count) {
  if (count >= kLanes) return load_as_floats(at, encoding);
  if (count <= 0) return Floats{};
  uint16_t padded[2 * kLanes] = {};
  std::memcpy(padded, at, count * element_bytes(encoding));
  return load_as_floats(padded, encoding);
}

// Writes at most `count` elements, as fp32 or bfloat16.
LORAPASS_INLINE void store_some(void* at, Encoding encoding, int64_t count, Floats values) {
  uint16_t padded[2 * kLanes];
  void* target = count >= kLanes ? at : padded;
  if (encoding == Encoding::kFloat32) {
    store(target, values);
  } else {
    store_bfloat16(static_cast<uint16_t*>(target), values);
  }
  if (count < kLanes) std::memcpy(at, padded, count * element_bytes(encoding));
}

LORAPASS_INLINE Floats magnitude(Floats values) { return Floats(Words(values) & 0x7FFFFFFF); }

LORAPASS_INLINE Floats square_roots(Floats values) {
  float roots[kLanes];
  store(roots, values);
  for (float& root : roots) root = __builtin_sqrtf(root);
  return load(roots);
}

// Passes over a NaN in `candidate`.
LORAPASS_INLINE Floats larger(Floats candidate, Floats best) {
  return candidate > best ? candidate : best;
}

LORAPASS_INLINE float sum_of_lanes(Floats values) {
  float sums[kLanes];
  store(sums, values);
  LORAPASS_UNROLL
  for (int half = kLanes / 2; half; half /= 2) {
    LORAPASS_UNROLL
    for (int lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
  }
  return sums[0];
}

// Lane `i` of the result is `join` over the lanes of `vectors[i]`.
template <class Join>
LORAPASS_INLINE Floats join_lanes(const Floats* vectors, Join join) {
  Floats level[kLanes];
  LORAPASS_UNROLL
  for (int i = 0; i < kLanes; ++i) level[i] = vectors[i];
  LORAPASS_UNROLL
  for (int round = 1; round <= __builtin_ctz(kLanes); ++round) {
    const int half = kLanes >> round;
    LORAPASS_UNROLL
    for (int i = 0; i < half; ++i) {
      level[i] = join(zip_low(level[i], level[i + half]), zip_high(level[i], level[i + half]));
    }
  }
  return level[0];
}

LORAPASS_INLINE Floats sums_of_lanes(const Floats* vectors) {
  return join_lanes(vectors, [](Floats a, Floats b) LORAPASS_INLINE_LAMBDA { return a + b; });
}

// Calls `visit(row, vector)` for a whole tile, unrolled so that its sums can stay in registers.
template <int kRows, int kVectors, class Visit>
LORAPASS_INLINE void for_each_sum(Visit visit) {
  LORAPASS_UNROLL
  for (int r = 0; r < kRows; ++r) {
    LORAPASS_UNROLL
    for (int v = 0; v < kVectors; ++v) visit(r, v);
  }
}

LORAPASS_INLINE void transpose_square(Floats (&square)[kLanes]) {
  LORAPASS_UNROLL
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Floats zipped[kLanes];
    LORAPASS_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip_low(square[i], square[i + kLanes / 2]);
      zipped[2 * i + 1] = zip_high(square[i], square[i + kLanes / 2]);
    }
    LORAPASS_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = zipped[i];
  }
}

// An arithmetic says how factors are held and multiplied. A word is the 32 bits of one lane, and
// holds `kPerWord` consecutive steps of a sum. Vectors of words travel as `Floats`.
struct Float32 {
  using Element = float;
  static constexpr Encoding kEncoding = Encoding::kFloat32;
  static constexpr int kPerWord = 1;

  // `kPerWord` vectors of fp32 become one vector of elements.
  static Floats round(const Floats* values) { return values[0]; }
  template <class Factor>
  static Floats dot(Factor a, Floats b, Floats sum) {
    return multiply_add(a, b, sum);
  }
  // `kPerWord` vectors, one from each of as many rows, become words of one column each.
  static void interleave(Floats*) {}
  static CodeTable code_table(const float* values, float scale) {
    return scale_codes(values, scale);
  }
  static Floats decode(const CodeTable& table, const uint8_t* codes) {
    return look_up(table, codes);
  }
};

template <class Math>
constexpr int kPerVector = kLanes * Math::kPerWord;

}  // namespace lorapass::LORAPASS_PATH
