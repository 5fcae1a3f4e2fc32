#pragma once

#include "tiles/vectors.h"

namespace lorapass::LORAPASS_PATH {

// Writes the transpose of a contiguous fp32 `[rows, cols]` matrix, with the given row stride.
inline void transpose(const float* source, int64_t rows, int64_t cols, float* target,
                      int64_t stride) {
  const auto move_square = [&](int64_t row, int64_t col, int64_t height,
                               int64_t width) LORAPASS_INLINE_LAMBDA {
    Floats square[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      square[i] = i < height ? load_some(source + (row + i) * cols + col, Encoding::kFloat32, width)
                             : Floats{};
    }
    transpose_square(square);
    for (int i = 0; i < least(kLanes, width); ++i) {
      store_some(target + (col + i) * stride + row, Encoding::kFloat32, height, square[i]);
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

}  // namespace lorapass::LORAPASS_PATH
