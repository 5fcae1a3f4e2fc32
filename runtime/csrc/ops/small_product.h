// Products of fp32 matrices that are in cache already, and so need no packing.
#pragma once

#include "tiles/microkernel.h"

namespace lorapass::LORAPASS_PATH {

// Its rows are whole vectors.
struct Dense {
  float* data;
  int64_t stride;

  float* at(int64_t row, int64_t col = 0) const { return data + row * stride + col; }
  Dense from(int64_t row, int64_t col = 0) const { return {at(row, col), stride}; }
};

// A left operand is read one element at a time, so it may lie either way.
struct Left {
  const float* data;
  int64_t row_stride;
  int64_t depth_stride;
};

inline Left straight(const Dense& matrix) { return {matrix.data, matrix.stride, 1}; }
inline Left transposed(const Dense& matrix) { return {matrix.data, 1, matrix.stride}; }

struct SmallProduct {
  Dense result;
  Left left;
  Dense right;
  int64_t depth;
  bool accumulate;
};

template <int kRows, int kVectors>
void multiply_small_tile(const SmallProduct& product, int64_t row, int64_t col) {
  const Dense result = product.result.from(row, col);
  const int64_t row_stride = product.left.row_stride, depth_stride = product.left.depth_stride;
  const int64_t right_stride = product.right.stride;
  const float *left = product.left.data + row * row_stride, *right = product.right.at(0, col);
  Floats sums[kRows][kVectors];
  for_each_sum<kRows, kVectors>([&](int r, int v)
                                    LORAPASS_INLINE_LAMBDA { sums[r][v] = Floats{}; });
  for (int64_t steps = product.depth; steps; --steps, left += depth_stride, right += right_stride) {
    Floats vectors[kVectors];
    LORAPASS_UNROLL
    for (int v = 0; v < kVectors; ++v) vectors[v] = load(right + v * kLanes);
    for_each_sum<kRows, kVectors>([&](int r, int v) LORAPASS_INLINE_LAMBDA {
      sums[r][v] = multiply_add(splat(left[r * row_stride]), vectors[v], sums[r][v]);
    });
  }
  if (product.accumulate) {
    for_each_sum<kRows, kVectors>(
        [&](int r, int v) LORAPASS_INLINE_LAMBDA { sums[r][v] += load(result.at(r, v * kLanes)); });
  }
  for_each_sum<kRows, kVectors>(
      [&](int r, int v) LORAPASS_INLINE_LAMBDA { store(result.at(r, v * kLanes), sums[r][v]); });
}

template <int kRows = kTileRows, int kVectors = kTileVectors>
void multiply_small_panel(const SmallProduct& product, int64_t row, int64_t rows, int64_t col,
                          int64_t vectors) {
  if constexpr (kVectors > 1 && kRows == kTileRows) {
    if (vectors < kVectors) {
      return multiply_small_panel<kRows, kVectors - 1>(product, row, rows, col, vectors);
    }
  }
  for (; row + kRows <= rows; row += kRows) multiply_small_tile<kRows, kVectors>(product, row, col);
  if constexpr (kRows > 1) {
    constexpr int kFewer = kRows > 4 ? 4 : kRows / 2;
    if (row < rows) multiply_small_panel<kFewer, kVectors>(product, row, rows, col, vectors);
  }
}

// `cols` is rounded up to whole vectors.
inline void multiply_small(int64_t rows, int64_t cols, const SmallProduct& product) {
  for (int64_t col = 0; col < cols; col += kTileCols) {
    multiply_small_panel(product, 0, rows, col, ceil_div(cols - col, kLanes));
  }
}

}  // namespace lorapass::LORAPASS_PATH
