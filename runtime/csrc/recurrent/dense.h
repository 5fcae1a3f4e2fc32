// The fp32 matrices that a recurrent task works on, in its scratch memory.
//
// Their rows are whole vectors. The lanes past a matrix's width hold zeros, unless it says otherwise.
#pragma once

#include "ops/elements.h"
#include "ops/small_product.h"

namespace lorapass::LORAPASS_PATH::recurrent {

// Divides scratch memory. Without any, it only counts.
struct Arena {
  char* memory;
  int64_t used = 0;

  float* floats(int64_t count) {
    float* const taken = memory ? reinterpret_cast<float*>(memory + used) : nullptr;
    used += round_up(count, kLineFloats) * sizeof(float);
    return taken;
  }

  // An odd number of lines in a row spreads each column over all sets of the cache.
  Dense matrix(int64_t rows, int64_t cols) {
    const int64_t stride = (ceil_div(cols, kLineFloats) | 1) * kLineFloats;
    return {floats(rows * stride), stride};
  }
};

// Sets each vector of a row to `value(col)`.
template <class Value>
LORAPASS_INLINE void fill_row(float* row, int64_t cols, Value value) {
  for (int64_t col = 0; col < cols; col += kLanes) store(row + col, value(col));
}

// Sets each vector of a matrix to `value(row, col)`.
template <class Value>
LORAPASS_INLINE void fill(const Dense matrix, int64_t rows, int64_t cols, Value value) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; col += kLanes) store(matrix.at(row, col), value(row, col));
  }
}

LORAPASS_INLINE void add_scaled(float* row, float factor, const float* other, int64_t cols) {
  fill_row(row, cols, [=](int64_t col) {
    return multiply_add(splat(factor), load(other + col), load(row + col));
  });
}

LORAPASS_INLINE float dot(const float* a, const float* b, int64_t cols) {
  Floats sum{};
  for (int64_t col = 0; col < cols; col += kLanes) {
    sum = multiply_add(load(a + col), load(b + col), sum);
  }
  return sum_of_lanes(sum);
}

// Contiguous floats, such as a state, as a matrix of activations.
inline Matrix floats_as_matrix(const float* data, int64_t rows, int64_t cols) {
  return {const_cast<float*>(data), rows, cols, cols, Encoding::kFloat32, nullptr};
}

// Some rows and columns of a matrix of activations.
struct Window {
  int64_t row, col, rows, cols;
};

inline void read_window(const Matrix source, const Window window, const Dense target) {
  constexpr int64_t kRowsAhead = 4;  // Rows lie pages apart, so no prefetcher follows them.
  const int64_t bytes = window.cols * element_bytes(source.encoding);
  for (int64_t i = 0; i < window.rows; ++i) {
    if (const int64_t ahead = window.row + i + kRowsAhead; ahead < source.rows) {
      prefetch_bytes(address_of(source, ahead, window.col), bytes);
    }
    const Row row = row_of(source, window.row + i, window.col);
    for_each_vector(window.cols, [&](int64_t col, int64_t count) LORAPASS_INLINE_LAMBDA {
      store(target.at(i, col), row.read(col, count));
    });
  }
}

inline void write_window(const Dense source, const Matrix target, const Window window) {
  for (int64_t i = 0; i < window.rows; ++i) {
    const Row row = row_of(target, window.row + i, window.col);
    for_each_vector(window.cols, [&](int64_t col, int64_t count) LORAPASS_INLINE_LAMBDA {
      row.write(col, count, load(source.at(i, col)));
    });
  }
}

// `source` has `rows` and `cols`. `target` gets exactly `cols` rows.
inline void transpose_into(const Dense target, const Dense source, int64_t rows, int64_t cols) {
  const auto move_square = [&](int64_t row, int64_t col, int64_t height,
                               int64_t width) LORAPASS_INLINE_LAMBDA {
    Floats square[kLanes];
    LORAPASS_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = i < height ? load(source.at(row + i, col)) : Floats{};
    transpose_square(square);
    LORAPASS_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i < width) store(target.at(col + i, row), square[i]);
    }
  };
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t col = 0; col < cols; col += kLanes) {
      if (row + kLanes <= rows && col + kLanes <= cols) {
        move_square(row, col, kLanes, kLanes);
      } else {
        move_square(row, col, rows - row, cols - col);
      }
    }
  }
}

// Past 2^128 it is infinite, as torch's.
LORAPASS_INLINE Floats exponential(Floats x) {
  const Floats power = x * kLog2E;
  return two_to_the(power > 128 ? splat(128) : power);
}

// A decay too small to matter becomes 0, which keeps its products clear of subnormals.
template <class Value>
LORAPASS_INLINE Value flushed(Value decay) {
  return decay < 0x1p-60f ? Value{} : decay;
}

// Whether each lane of the vector at `col` is before `end`.
LORAPASS_INLINE Ints is_before(int64_t col, int64_t end) {
  static constexpr int32_t kLaneNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kLaneNumbers) < static_cast<int32_t>(end - col);
}

struct Exact : Float32 {
  static constexpr int kRows = kTileRows;
  static constexpr bool kIsInteger = false;
};

// What a product does with its result: sets it, adds to it, or subtracts from it.
struct Into {
  Dense result;
  bool accumulate;
  float factor;
};

inline Into set(const Dense& result, float factor = 1) { return {result, false, factor}; }
inline Into add_to(const Dense& result, float factor = 1) { return {result, true, factor}; }

inline Left as_is(const Dense& matrix) { return {matrix.data, matrix.stride, 1, nullptr}; }

// `[rows, depth] x [depth, cols]`.
__attribute__((noinline)) inline void multiply(const Into& into, const Left& left,
                                               const Dense& right, int64_t rows, int64_t depth,
                                               int64_t cols) {
  multiply_small<Exact>(rows, cols,
                        {into.result, left, {right, nullptr}, depth, into.accumulate, into.factor});
}

// Calls `visit(first, end)` for each strip of a tile's rows.
template <class Visit>
LORAPASS_INLINE void for_each_strip(int64_t rows, Visit visit) {
  for (int64_t first = 0; first < rows; first += kTileRows) {
    visit(first, least(first + kTileRows, rows));
  }
}

inline Into from_row(const Into& into, int64_t row) {
  return {into.result.from(row), into.accumulate, into.factor};
}

// `lower x right`, for a square with zeros above its diagonal.
inline void multiply_lower(const Into& into, const Dense& lower, const Dense& right, int64_t rows,
                           int64_t cols) {
  for_each_strip(rows, [&](int64_t first, int64_t end) {
    multiply(from_row(into, first), as_is(lower.from(first)), right, end - first, end, cols);
  });
}

// The same with the transpose of `lower`.
inline void multiply_upper(const Into& into, const Dense& lower, const Dense& right, int64_t rows,
                           int64_t cols) {
  for_each_strip(rows, [&](int64_t first, int64_t end) {
    multiply(from_row(into, first), transposed(lower.from(first, first)), right.from(first),
             end - first, rows - first, cols);
  });
}

// The square `left x right` up to its diagonal. What lies above that is unspecified.
inline void multiply_to_diagonal(const Into& into, const Dense& left, const Dense& right,
                                 int64_t rows, int64_t depth) {
  for_each_strip(rows, [&](int64_t first, int64_t end) {
    multiply(from_row(into, first), as_is(left.from(first)), right, end - first, depth,
             least(round_up(end, kTileCols), rows));
  });
}

}  // namespace lorapass::LORAPASS_PATH::recurrent
