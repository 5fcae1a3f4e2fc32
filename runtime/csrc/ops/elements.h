// Rows of activations in either encoding, and functions of their elements.
#pragma once

#include "tiles/vectors.h"

namespace lorapass::LORAPASS_PATH {

constexpr float kLog2E = 1.44269504088896341f;
constexpr float kInfinity = __builtin_inff();

struct Row {
  char* data;
  Encoding encoding;

  LORAPASS_INLINE Floats read(int64_t col, int64_t count) const {
    return load_some(data + col * element_bytes(encoding), encoding, count);
  }
  LORAPASS_INLINE void write(int64_t col, int64_t count, Floats values) const {
    store_some(data + col * element_bytes(encoding), encoding, count, values);
  }
};

LORAPASS_INLINE Row row_of(const Matrix& matrix, int64_t row, int64_t first_col = 0) {
  return {address_of(matrix, row, first_col), matrix.encoding};
}

LORAPASS_INLINE Row row_of(const Heads& heads, int64_t sequence, int64_t head, int64_t token) {
  const int64_t at =
      sequence * heads.batch_stride + head * heads.head_stride + token * heads.token_stride;
  return {static_cast<char*>(heads.data) + at * element_bytes(heads.encoding), heads.encoding};
}

// Calls `visit(col, count)`. Only the last vector may have a count below `kLanes`.
template <class Visit>
LORAPASS_INLINE void for_each_vector(int64_t cols, Visit visit) {
  int64_t col = 0;
  for (; col + kLanes <= cols; col += kLanes) visit(col, kLanes);
  if (col < cols) visit(col, cols - col);
}

// For powers up to 127, within 3e-7. Results below 2^-100 are 0, which keeps their products clear
// of subnormals.
LORAPASS_INLINE Floats two_to_the(Floats power) {
  constexpr float kRounder = 0x1.8p23f + 127, kLn2 = 1 / kLog2E;
  const Floats shifted = power + kRounder, fraction = power - (shifted - kRounder);
  float terms[7] = {1};
  LORAPASS_UNROLL
  for (int i = 1; i < 7; ++i) terms[i] = terms[i - 1] * kLn2 / i;
  Floats series = splat(terms[6]);
  LORAPASS_UNROLL
  for (int i = 5; i >= 0; --i) series = multiply_add(series, fraction, splat(terms[i]));
  return power < -100 ? Floats{} : series * Floats(Words(shifted) << 23);
}

}  // namespace lorapass::LORAPASS_PATH
