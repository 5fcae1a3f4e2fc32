// One tile of an integer product. Its sums become fp32 in their registers, where a shallow term is
// added to them unrounded.
#pragma once

#include "tiles/microkernel.h"

namespace lorapass::LORAPASS_PATH::integer {

template <class Format>
struct Tile {
  const typename Format::Strip* strip;
  int64_t words;
  const float* panel;
  const float* column_steps;
  Span shallow;
  const float* shallow_panel;
};

template <int kVectors, class Format>
void multiply_tile(const Tile<Format>& tile, const Sink& sink) {
  Floats sums[kTileRows][kVectors];
  prefetch_target<kTileRows, kVectors>(sink);
  if (sink.addend_stride) {
    for_each_sum<kTileRows, kVectors>([&](int r, int v) LORAPASS_INLINE_LAMBDA {
      prefetch(sink.addend + r * sink.addend_stride + v * kLanes);
    });
  }
  Format::multiply(*tile.strip, tile.panel, tile.words, tile.column_steps, sums);
  add_span<Float32>(tile.shallow, tile.shallow_panel, sums);
  write_sums(sums, sink);
}

template <int kVectors = kTileVectors, class Format>
LORAPASS_INLINE void multiply_vectors(int64_t vectors, const Tile<Format>& tile, const Sink& sink) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return multiply_vectors<kVectors - 1>(vectors, tile, sink);
  }
  multiply_tile<kVectors>(tile, sink);
}

}  // namespace lorapass::LORAPASS_PATH::integer
