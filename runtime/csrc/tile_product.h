// What a matrix unit is asked for: `sums = left x right`, plus `sums` if accumulating.
//
// A word is 32 bits: two consecutive steps of the sum in bf16, or four in int8. The factors are
// matrices of words, `[rows, words]` and `[words, cols]`. The sums are fp32, or int32.
#pragma once

#include <cstdint>

namespace lorapass {

// A tile has so many rows, of so many words.
constexpr int64_t kTileSide = 16;

// The sizes are multiples of `kTileSide`, and above 0. Strides count words.
struct TileProduct {
  int64_t rows, cols, words;
  const float* left;
  int64_t left_stride;
  const float* right;
  int64_t right_stride;
  float* sums;
  int64_t sums_stride;
  bool accumulate;
};

// The operand of `ldtilecfg`.
struct alignas(64) TileConfig {
  uint8_t palette;
  uint8_t start_row;
  uint8_t reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};
static_assert(sizeof(TileConfig) == 64);

}  // namespace lorapass
