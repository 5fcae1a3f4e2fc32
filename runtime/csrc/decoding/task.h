// One matrix of `Linears` and its inputs, and what all ways to multiply them share.
#pragma once

#include "decoding/frame.h"

namespace lorapass::LORAPASS_PATH::decoding {

// How far the prefetches run ahead of the reads.
constexpr int64_t kBytesAhead = 2048;
// So many rows stay in the cache while one tile of inputs after another passes over them.
constexpr int64_t kRowsAtOnce = 32;

// One matrix times `count` inputs. Without an adapter, `b` has no columns.
struct Task {
  Matrix weight;
  int64_t count;
  const float* const* x;
  float* results[kInputsAtOnce];
  float factor;
  const float* bias;
  Matrix b;
  const float* projections;  // h of each input
  int64_t projections_stride;
};

// Lane by lane, the output's row of B times each input's h.
template <int kInputs>
LORAPASS_INLINE void start_with_adapter(const Task& task, int64_t output, int64_t first_input,
                                        Floats (&sums)[kInputs]) {
  LORAPASS_UNROLL
  for (int i = 0; i < kInputs; ++i) sums[i] = Floats{};
  const Matrix& b = task.b;
  const float* h = task.projections + first_input * task.projections_stride;
  for (int64_t col = 0; col < b.cols; col += kRankUnit) {
    const int64_t at = output * b.cols + col;
    const auto* halves = static_cast<const uint16_t*>(b.data) + at;
    const auto* floats = static_cast<const float*>(b.data) + at;
    const bool is_half = b.encoding == Encoding::kBfloat16;
    __builtin_prefetch(is_half ? static_cast<const void*>(halves + 256) : floats + 256);
    LORAPASS_UNROLL
    for (int lane = 0; lane < kRankUnit; lane += kLanes) {
      const Floats factors =
          is_half ? load_as_floats(halves + lane, Encoding::kBfloat16) : load(floats + lane);
      LORAPASS_UNROLL
      for (int i = 0; i < kInputs; ++i) {
        const Floats projection = load(h + i * task.projections_stride + col + lane);
        sums[i] = multiply_add(factors, projection, sums[i]);
      }
    }
  }
}

}  // namespace lorapass::LORAPASS_PATH::decoding
