// Products of matrices that are in cache already, and so need no packing.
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

inline void clear(const Dense& matrix, int64_t rows) {
  std::memset(matrix.data, 0, rows * matrix.stride * sizeof(float));
}

// A matrix of words. Integers also have `steps`, one for each row or column.
struct Factor {
  Dense words;
  float* steps;

  Factor from(int64_t row) const { return {words.from(row), steps ? steps + row : nullptr}; }
  Factor without_steps() const { return {words, nullptr}; }
};

// A left operand is read one word at a time, so it may lie either way.
struct Left {
  const float* data;
  int64_t row_stride;
  int64_t depth_stride;
  const float* steps;
};

inline Left straight(const Factor& left) {
  return {left.words.data, left.words.stride, 1, left.steps};
}
inline Left transposed(const Dense& words) { return {words.data, 1, words.stride, nullptr}; }

struct SmallProduct {
  Dense result;
  Left left;
  Factor right;
  int64_t depth;
  bool accumulate;
  float factor = 1;
};

template <class Math, int kRows, int kVectors>
void multiply_small_tile(const SmallProduct& product, int64_t row, int64_t col) {
  const Dense result = product.result.from(row, col);
  const int64_t row_stride = product.left.row_stride, depth_stride = product.left.depth_stride;
  const int64_t right_stride = product.right.words.stride;
  const float *left = product.left.data + row * row_stride, *right = product.right.words.at(0, col);
  Floats sums[kRows][kVectors];
  const auto update = [&](auto value) LORAPASS_INLINE_LAMBDA {
    for_each_sum<kRows, kVectors>([&](int r, int v)
                                      LORAPASS_INLINE_LAMBDA { sums[r][v] = value(r, v); });
  };
  update([](int, int) LORAPASS_INLINE_LAMBDA { return Floats{}; });
  _Pragma("GCC unroll 2")
  for (int64_t words = ceil_div(product.depth, Math::kPerWord); words; --words) {
    Floats vectors[kVectors];
    LORAPASS_UNROLL
    for (int v = 0; v < kVectors; ++v) vectors[v] = load(right + v * kLanes);
    update([&](int r, int v) LORAPASS_INLINE_LAMBDA {
      return Math::dot(splat(load<float>(left + r * row_stride)), vectors[v], sums[r][v]);
    });
    left += depth_stride, right += right_stride;
  }
  if constexpr (Math::kIsInteger) {
    Floats steps[kVectors];
    LORAPASS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      steps[v] = product.right.steps ? load(product.right.steps + col + v * kLanes) * product.factor
                                     : splat(product.factor);
    }
    update([&](int r, int v) LORAPASS_INLINE_LAMBDA { return Math::value(sums[r][v]) * steps[v]; });
    if (const float* rows = product.left.steps) {
      update([&](int r, int v) LORAPASS_INLINE_LAMBDA { return sums[r][v] * rows[row + r]; });
    }
  } else if (const float factor = product.factor; factor != 1) {
    update([&](int r, int v) LORAPASS_INLINE_LAMBDA { return sums[r][v] * factor; });
  }
  if (product.accumulate) {
    update([&](int r, int v)
               LORAPASS_INLINE_LAMBDA { return sums[r][v] + load(result.at(r, v * kLanes)); });
  }
  for_each_sum<kRows, kVectors>(
      [&](int r, int v) LORAPASS_INLINE_LAMBDA { store(result.at(r, v * kLanes), sums[r][v]); });
}

template <class Math, int kRows = Math::kRows, int kVectors = kTileVectors>
void multiply_small_panel(const SmallProduct& product, int64_t row, int64_t rows, int64_t col,
                          int64_t vectors) {
  if constexpr (kVectors > 1 && kRows == Math::kRows) {
    if (vectors < kVectors) {
      return multiply_small_panel<Math, kRows, kVectors - 1>(product, row, rows, col, vectors);
    }
  }
  for (; row + kRows <= rows; row += kRows) {
    multiply_small_tile<Math, kRows, kVectors>(product, row, col);
  }
  if constexpr (kRows > 1) {
    constexpr int kFewer = kRows > 4 ? 4 : kRows / 2;
    if (row < rows) multiply_small_panel<Math, kFewer, kVectors>(product, row, rows, col, vectors);
  }
}

// `cols` is rounded up to whole vectors.
template <class Math>
void multiply_small(int64_t rows, int64_t cols, const SmallProduct& product) {
  for (int64_t col = 0; col < cols; col += kTileCols) {
    multiply_small_panel<Math>(product, 0, rows, col, ceil_div(cols - col, kLanes));
  }
}

}  // namespace lorapass::LORAPASS_PATH
