// The fp32 product of a few rows and a deep matrix of activations, as for dA and dB. Packing that
// matrix would cost more than multiplying it, so it is read where it lies.
#pragma once

#include "tiles/blocked.h"

namespace lorapass::LORAPASS_PATH::thin {

constexpr int64_t kMaxRows = 32;
// A tile is one vector wide. Its sums wait in scratch between stretches of the depth.
constexpr int kRows = kLanes > 8 ? 16 : 8;
constexpr int64_t kStretch = 32, kLeftStride = kStretch + kLanes;
constexpr int64_t kPanelFloats = kMaxRows * kTileCols;
constexpr int64_t kMaxCols = kBlockFloats / kMaxRows / kTileCols * kTileCols;

inline bool suits(const Product& product) {
  for (const Term* term = product.terms; term != product.terms + product.term_count; ++term) {
    const Operand& right = term->right;
    const Encoding encoding = right.matrix.encoding;
    if (encoding != Encoding::kFloat32 && encoding != Encoding::kBfloat16) return false;
    if (term->right_is_transposed || term->result_mask || right.mask || right.factor != 1) {
      return false;
    }
  }
  return product.rows <= kMaxRows && product.cols % kLanes == 0;
}

template <Encoding kEncoding>
LORAPASS_INLINE void add_tile(const float* left, const Rows right, int64_t steps, float* totals) {
  Floats sums[kRows];
  LORAPASS_UNROLL
  for (int r = 0; r < kRows; ++r) sums[r] = load(totals + r * kTileCols);
  for (const char* at = right.data; steps; --steps, ++left, at += right.stride_bytes) {
    prefetch(at + kStretch * right.stride_bytes);
    const Floats values = load_as_floats(at, kEncoding);
    LORAPASS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      sums[r] = multiply_add(splat(left[r * kLeftStride]), values, sums[r]);
    }
  }
  LORAPASS_UNROLL
  for (int r = 0; r < kRows; ++r) store(totals + r * kTileCols, sums[r]);
}

template <Encoding kEncoding>
void add_term(const Term& term, const Region region, float* panels) {
  alignas(kLineBytes) float left[kMaxRows * kLeftStride] = {};
  const Matrix right = term.right.matrix;
  for (int64_t first = 0; first < term.left.matrix.cols; first += kStretch) {
    const int64_t steps = least(kStretch, term.left.matrix.cols - first);
    read_rows<Float32>(term.left, {region.row, region.rows, first, steps}, left, kLeftStride);
    for (int64_t at = 0; at < region.cols; at += kLanes) {
      const Rows rows{address_of(right, first, region.col + at),
                      right.stride * element_bytes(kEncoding)};
      float* totals = panels + at / kTileCols * kPanelFloats + at % kTileCols;
      for (int64_t r = 0; r < region.rows; r += kRows) {
        add_tile<kEncoding>(left + r * kLeftStride, rows, steps, totals + r * kTileCols);
      }
    }
  }
}

inline void compute(const Product& product, const Region& whole, Scratch& scratch) {
  Chunk everything{};
  everything.is_first = everything.is_last = true;
  for_each_region(whole, kMaxCols, kNoPartials, [&](const Region& region) {
    std::memset(scratch.block, 0, ceil_div(region.cols, kTileCols) * kPanelFloats * sizeof(float));
    for (const Term* term = product.terms; term != product.terms + product.term_count; ++term) {
      if (term->right.matrix.encoding == Encoding::kFloat32) {
        add_term<Encoding::kFloat32>(*term, region, scratch.block);
      } else {
        add_term<Encoding::kBfloat16>(*term, region, scratch.block);
      }
    }
    const Results results(product, everything, region, nullptr);
    for_each_live(product, region, [&](const Region& live) {
      const float* sums = scratch.block + (live.row - region.row) * kTileCols;
      for (int64_t at = 0; at < live.cols; at += kTileCols, sums += kPanelFloats) {
        const Region place{live.row, live.rows, live.col + at, least(kTileCols, live.cols - at)};
        results.finish(place, sums);
      }
    });
  });
}

}  // namespace lorapass::LORAPASS_PATH::thin
