// The inner loop in int16. Its sums are exact. They become fp32 in their registers, where a shallow
// term is added to them unrounded.
#pragma once

#include "tiles/int16/rounding.h"
#include "tiles/microkernel.h"

namespace lorapass::LORAPASS_PATH::int16 {

// As much of an arithmetic as `add_span` needs.
struct Pairs {
  static constexpr int kPerWord = 2;

  static Floats dot(Floats a, Floats b, Floats sum) { return add_pair_products(a, b, sum); }
};

struct Tile {
  const RoundedStrip* strip;
  int64_t words;
  const float* panel;
  const float* column_steps;
  Span shallow;
  const float* shallow_panel;
};

template <int kVectors>
LORAPASS_INLINE void sum_pairs(const Tile& tile, Floats (&sums)[kTileRows][kVectors]) {
  constexpr int kStrideBytes = 2 * RoundedStrip::kStride;
  const auto* left = reinterpret_cast<const char*>(tile.strip->values);
#ifdef LORAPASS_HAS_PAIR_TILE
  if constexpr (kVectors == kTileVectors) {
    // A strip's rows end in zeros, so one word more adds nothing.
    return sum_pair_tile<kStrideBytes>(left, tile.panel, round_up(tile.words, 2), sums);
  }
#endif
  for_each_sum<kTileRows, kVectors>(
      [&](int r, int v) LORAPASS_INLINE_LAMBDA { sums[r][v] = Floats{}; });
  add_span<Pairs>({{left, kStrideBytes}, tile.words}, tile.panel, sums);
}

template <int kVectors>
void multiply_tile(const Tile& tile, const Sink& sink) {
  Floats sums[kTileRows][kVectors];
  prefetch_target<kTileRows, kVectors>(sink);
  if (sink.addend_stride) {
    for_each_sum<kTileRows, kVectors>([&](int r, int v) LORAPASS_INLINE_LAMBDA {
      prefetch(sink.addend + r * sink.addend_stride + v * kLanes);
    });
  }
  sum_pairs(tile, sums);
  for_each_sum<kTileRows, kVectors>([&](int r, int v) LORAPASS_INLINE_LAMBDA {
    sums[r][v] =
        from_int32(sums[r][v]) * load(tile.column_steps + v * kLanes) * tile.strip->steps[r];
  });
  add_span<Float32>(tile.shallow, tile.shallow_panel, sums);
  write_sums(sums, sink);
}

template <int kVectors = kTileVectors>
LORAPASS_INLINE void multiply_vectors(int64_t vectors, const Tile& tile, const Sink& sink) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return multiply_vectors<kVectors - 1>(vectors, tile, sink);
  }
  multiply_tile<kVectors>(tile, sink);
}

}  // namespace lorapass::LORAPASS_PATH::int16
