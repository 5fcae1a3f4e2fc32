// The inner loop: a strip times a panel, summed in registers.
#pragma once

#include "tiles/strip.h"

namespace lorapass::LORAPASS_PATH {

// Where a tile goes: `target = factor * sums + addend`, in whole vectors.
struct Sink {
  char* target;
  int64_t stride_bytes;
  Encoding encoding;
  float factor;
  const float* addend;  // may be null
  int64_t addend_stride;
};

template <class Math, int kRows, int kVectors>
void multiply_tile(const Strip& strip, const float* panel, const Sink& destination) {
  Floats sums[kRows][kVectors];
  LORAPASS_UNROLL
  for (int r = 0; r < kRows; ++r) {
    LORAPASS_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = Floats{};
  }
  for (int i = 0; i < strip.span_count; ++i) {
    const Span span = strip.spans[i];
    const char* const end = span.data + 4 * span.words;
    _Pragma("GCC unroll 2")
    for (const char* left = span.data; left != end; left += 4, panel += kVectors * kLanes) {
      Floats right[kVectors];
      LORAPASS_UNROLL
      for (int v = 0; v < kVectors; ++v) right[v] = load(panel + v * kLanes);
      LORAPASS_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats word = splat(load<float>(left + r * span.stride_bytes));
        LORAPASS_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = Math::dot(word, right[v], sums[r][v]);
      }
    }
  }
  const Sink sink = destination;
  LORAPASS_UNROLL
  for (int r = 0; r < kRows; ++r) {
    char* target = sink.target + r * sink.stride_bytes;
    LORAPASS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Floats value = sums[r][v] * sink.factor;
      if (sink.addend) value += load(sink.addend + r * sink.addend_stride + v * kLanes);
      if (sink.encoding == Encoding::kFloat32) {
        store(target + v * kLanes * 4, value);
      } else {
        store_bfloat16(reinterpret_cast<uint16_t*>(target) + v * kLanes, value);
      }
    }
  }
}

using TileFunction = void (*)(const Strip&, const float*, const Sink&);

// The instance for a tile, which is smaller at the edges of the result.
template <class Math, int kRows = kTileRows, int kVectors = kTileVectors>
TileFunction tile_function(int64_t rows, int64_t vectors) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return tile_function<Math, kRows - 1, kVectors>(rows, vectors);
  }
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return tile_function<Math, kRows, kVectors - 1>(rows, vectors);
  }
  return multiply_tile<Math, kRows, kVectors>;
}

}  // namespace lorapass::LORAPASS_PATH
