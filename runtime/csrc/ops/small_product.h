// Products of matrices that are in cache already, and so need no packing.
#pragma once

#include "tiles/vectors.h"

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

// The sums of one tile, for factors that start at its corner.
template <class Math, int kRows, int kVectors>
LORAPASS_INLINE void sum_small_tile(const Left left, const Dense right, int64_t words,
                                    Floats (&sums)[kRows][kVectors]) {
  for_each_sum<kRows, kVectors>([&](int r, int v)
                                    LORAPASS_INLINE_LAMBDA { sums[r][v] = Floats{}; });
  const float *column = left.data, *row = right.data;
  _Pragma("GCC unroll 2")
  for (; words; --words, column += left.depth_stride, row += right.stride) {
    Floats vectors[kVectors];
    LORAPASS_UNROLL
    for (int v = 0; v < kVectors; ++v) vectors[v] = load(row + v * kLanes);
    for_each_sum<kRows, kVectors>([&](int r, int v) LORAPASS_INLINE_LAMBDA {
      const float* at = column + r * left.row_stride;
      // Integer units get a word sooner if it is loaded as an integer.
      if constexpr (Math::kIsInteger) {
        sums[r][v] = Math::dot(Floats(Words{} + load<uint32_t>(at)), vectors[v], sums[r][v]);
      } else {
        sums[r][v] = Math::dot(word_factor(load<float>(at)), vectors[v], sums[r][v]);
      }
    });
  }
}

// Does whole tiles, from `row` on. Returns the first row that is left.
template <class Math, int kRows, int kVectors>
__attribute__((noinline)) int64_t multiply_small_tiles(const SmallProduct& product, int64_t row,
                                                       int64_t rows, int64_t col) {
  Dense result = product.result.from(row, col);
  Left left = product.left;
  left.data += row * left.row_stride;
  const Dense right = product.right.words.from(0, col);
  const int64_t words = ceil_div(product.depth, Math::kPerWord);
  const bool accumulate = product.accumulate, has_row_steps = Math::kIsInteger && left.steps;
  const bool has_column_steps = Math::kIsInteger && product.right.steps;
  const bool has_factors = has_column_steps || product.factor != 1;
  float factors[kVectors * kLanes];
  for (int at = 0; at < kVectors * kLanes; at += kLanes) {
    const Floats steps = has_column_steps ? load(product.right.steps + col + at) : splat(1);
    store(factors + at, steps * product.factor);
  }
  for (; row + kRows <= rows; row += kRows) {
    Floats sums[kRows][kVectors];
    sum_small_tile<Math>(left, right, words, sums);
    const auto update = [&](auto value) LORAPASS_INLINE_LAMBDA {
      for_each_sum<kRows, kVectors>([&](int r, int v)
                                        LORAPASS_INLINE_LAMBDA { sums[r][v] = value(r, v); });
    };
    const auto earlier = [&](int r, int v)
                             LORAPASS_INLINE_LAMBDA { return load(result.at(r, v * kLanes)); };
    const auto finish = [&](auto factor) LORAPASS_INLINE_LAMBDA {
      if (accumulate) {
        update([&](int r, int v) LORAPASS_INLINE_LAMBDA {
          return multiply_add(sums[r][v], factor(r, v), earlier(r, v));
        });
      } else {
        update([&](int r, int v) LORAPASS_INLINE_LAMBDA { return sums[r][v] * factor(r, v); });
      }
    };
    const auto of_column = [&](int, int v)
                               LORAPASS_INLINE_LAMBDA { return load(factors + v * kLanes); };
    if constexpr (Math::kIsInteger) {
      update([&](int r, int v) LORAPASS_INLINE_LAMBDA { return Math::value(sums[r][v]); });
    }
    if (has_row_steps) {
      if (has_factors) {
        update([&](int r, int v) LORAPASS_INLINE_LAMBDA { return sums[r][v] * of_column(r, v); });
      }
      finish([&](int r, int) LORAPASS_INLINE_LAMBDA { return splat(left.steps[row + r]); });
    } else if (has_factors) {
      finish(of_column);
    } else if (accumulate) {
      update([&](int r, int v) LORAPASS_INLINE_LAMBDA { return sums[r][v] + earlier(r, v); });
    }
    for_each_sum<kRows, kVectors>(
        [&](int r, int v) LORAPASS_INLINE_LAMBDA { store(result.at(r, v * kLanes), sums[r][v]); });
    result = result.from(kRows), left.data += kRows * left.row_stride;
  }
  return row;
}

template <class Math, int kRows = Math::kRows, int kVectors = kTileVectors>
void multiply_small_panel(const SmallProduct& product, int64_t row, int64_t rows, int64_t col,
                          int64_t vectors) {
  if constexpr (kVectors > 1 && kRows == Math::kRows) {
    if (vectors < kVectors) {
      return multiply_small_panel<Math, kRows, kVectors - 1>(product, row, rows, col, vectors);
    }
  }
  if (row + kRows <= rows) {
    row = multiply_small_tiles<Math, kRows, kVectors>(product, row, rows, col);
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
