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

// The sink that leaves a tile's sums as they are, in rows of `kTileCols`.
LORAPASS_INLINE Sink sink_into(float* sums) {
  return {reinterpret_cast<char*>(sums), 4 * kTileCols, Encoding::kFloat32, 1, nullptr, 0};
}

// The lines that a tile ends in arrive while it is summed.
template <int kRows, int kVectors>
LORAPASS_INLINE void prefetch_target(const Sink& sink) {
  const int64_t row_bytes = kVectors * kLanes * element_bytes(sink.encoding);
  for (int r = 0; r < kRows; ++r) prefetch_bytes(sink.target + r * sink.stride_bytes, row_bytes);
}

// Returns where the next span's part of the panel starts.
template <class Math, int kRows, int kVectors>
LORAPASS_INLINE const float* add_span(const Span span, const float* panel,
                                      Floats (&sums)[kRows][kVectors]) {
  const char* const end = span.rows.at(0, span.words);
  _Pragma("GCC unroll 2")
  for (const char* left = span.rows.data; left != end; left += 4, panel += kVectors * kLanes) {
    Floats right[kVectors];
    LORAPASS_UNROLL
    for (int v = 0; v < kVectors; ++v) right[v] = load(panel + v * kLanes);
    LORAPASS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto word = word_factor(load<float>(left + r * span.rows.stride_bytes));
      LORAPASS_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = Math::dot(word, right[v], sums[r][v]);
    }
  }
  return panel;
}

template <int kRows, int kVectors>
LORAPASS_INLINE void write_sums(Floats (&sums)[kRows][kVectors], const Sink& sink) {
  if (sink.factor != 1) {
    const Floats factor = splat(sink.factor);
    for_each_sum<kRows, kVectors>([&](int r, int v)
                                      LORAPASS_INLINE_LAMBDA { sums[r][v] *= factor; });
  }
  if (sink.addend) {
    const float* addend = sink.addend;
    const int64_t stride = sink.addend_stride;
    for_each_sum<kRows, kVectors>([&](int r, int v) LORAPASS_INLINE_LAMBDA {
      sums[r][v] += load(addend + r * stride + v * kLanes);
    });
  }
  char* const target = sink.target;
  const int64_t stride = sink.stride_bytes;
  if (sink.encoding == Encoding::kFloat32) {
    for_each_sum<kRows, kVectors>([&](int r, int v) LORAPASS_INLINE_LAMBDA {
      store(target + r * stride + 4 * v * kLanes, sums[r][v]);
    });
  } else {
    for_each_sum<kRows, kVectors>([&](int r, int v) LORAPASS_INLINE_LAMBDA {
      store_bfloat16(reinterpret_cast<uint16_t*>(target + r * stride) + v * kLanes, sums[r][v]);
    });
  }
}

template <class Math, int kRows, int kVectors>
void multiply_tile(const Strip& strip, const float* panel, const Sink& sink) {
  Floats sums[kRows][kVectors];
  for_each_sum<kRows, kVectors>([&](int r, int v)
                                    LORAPASS_INLINE_LAMBDA { sums[r][v] = Floats{}; });
  prefetch_target<kRows, kVectors>(sink);
  for (int i = 0; i < strip.span_count; ++i) panel = add_span<Math>(strip.spans[i], panel, sums);
  write_sums(sums, sink);
}

// A result of at most half a tile's width gets tiles of twice the height, to fill the pipelines.
constexpr int kTallRows = 2 * kTileRows;
constexpr int kTallVectors = kTileVectors / 2;

using TileFunction = void (*)(const Strip&, const float*, const Sink&);

// The instance for a tile, which is smaller at the edges of the result.
template <class Math, int kRows = kTileRows, int kVectors = kTileVectors>
TileFunction tile_function(int64_t rows, int64_t vectors) {
  if constexpr (kRows == kTileRows && kVectors == kTileVectors) {
    if (rows == kTallRows) return tile_function<Math, kTallRows, kTallVectors>(rows, vectors);
  }
  if constexpr (1 < kRows && kRows <= kTileRows) {
    if (rows < kRows) return tile_function<Math, kRows - 1, kVectors>(rows, vectors);
  }
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return tile_function<Math, kRows, kVectors - 1>(rows, vectors);
  }
  return multiply_tile<Math, kRows, kVectors>;
}

}  // namespace lorapass::LORAPASS_PATH
