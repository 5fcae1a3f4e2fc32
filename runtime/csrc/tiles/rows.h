// Reads part of a row of any operand as elements of an arithmetic.
#pragma once

#include "product.h"
#include "tiles/decode.h"
#include "tiles/dropout.h"

namespace lorapass::LORAPASS_PATH {

template <class Math>
LORAPASS_INLINE bool needs_no_conversion(const Operand& operand) {
  return operand.matrix.encoding == Math::kEncoding && operand.factor == 1 && !operand.mask;
}

template <class Math, Encoding kEncoding, class Adjust>
LORAPASS_INLINE void convert_row(const char* source, int64_t count, typename Math::Element* target,
                                 Adjust adjust) {
  const int64_t bytes = element_bytes(kEncoding);
  const auto convert_vector = [&](int64_t done, int64_t left) __attribute__((always_inline)) {
    Floats values[Math::kPerWord];
    LORAPASS_UNROLL
    for (int i = 0; i < Math::kPerWord; ++i) {
      const int64_t at = done + i * kLanes;
      values[i] = adjust(load_some(source + at * bytes, kEncoding, left - i * kLanes), at);
    }
    store(target + done, Math::round(values));
  };
  int64_t done = 0;
  for (; done + kPerVector<Math> <= count; done += kPerVector<Math>) {
    convert_vector(done, kPerVector<Math>);
  }
  if (done < count) convert_vector(done, count - done);
}

template <class Math, Encoding kEncoding>
void read_float_row(const Operand& operand, int64_t row, int64_t col, int64_t count,
                    typename Math::Element* target) {
  const char* source = address_of(operand.matrix, row, col);
  const float factor = operand.factor;
  if (operand.mask) {
    const RowMask mask(*operand.mask, row);
    convert_row<Math, kEncoding>(source, count, target, [&](Floats values, int64_t at) {
      return mask.apply(values * factor, col + at);
    });
  } else {
    convert_row<Math, kEncoding>(source, count, target,
                                 [&](Floats values, int64_t) { return values * factor; });
  }
}

// Writes `count` elements, then zeros up to a whole vector. `target` needs a vector to spare.
template <class Math>
void read_row(const Operand& operand, int64_t row, int64_t col, int64_t count,
              typename Math::Element* target) {
  switch (operand.matrix.encoding) {
    case Encoding::kFloat32:
      return read_float_row<Math, Encoding::kFloat32>(operand, row, col, count, target);
    case Encoding::kBfloat16:
      return read_float_row<Math, Encoding::kBfloat16>(operand, row, col, count, target);
    case Encoding::kFloat16:
      return read_float_row<Math, Encoding::kFloat16>(operand, row, col, count, target);
    case Encoding::kNibbles:
      decode_row<Math, NibbleCodes<Math>>(operand.matrix, row, col, count, target);
      break;
    case Encoding::kInt8:
      decode_row<Math, Int8Codes<Math>>(operand.matrix, row, col, count, target);
      break;
  }
  if (count % kPerVector<Math>) store(target + count, Floats{});
}

// Asks the cache for elements that will be read soon.
LORAPASS_INLINE void prefetch_row(const Matrix& matrix, int64_t row, int64_t col, int64_t count) {
  if (row >= matrix.rows) return;
  const int64_t bits = matrix.encoding == Encoding::kNibbles ? 4
                       : matrix.encoding == Encoding::kInt8  ? 8
                                                             : 8 * element_bytes(matrix.encoding);
  const char* at = static_cast<const char*>(matrix.data) + ((row * matrix.stride + col) * bits >> 3);
  const int64_t bytes = count * bits >> 3;
  for (int64_t done = 0; done < bytes; done += kLineBytes) __builtin_prefetch(at + done, 0, 2);
  __builtin_prefetch(at + bytes - 1, 0, 2);
}

// The same elements as `read_row` gives, in place if they need no change and otherwise in `buffer`.
template <class Math>
LORAPASS_INLINE const float* view_row(const Operand& operand, int64_t row, int64_t col,
                                      int64_t count, float* buffer) {
  if (needs_no_conversion<Math>(operand) && count % kPerVector<Math> == 0) {
    return reinterpret_cast<const float*>(address_of(operand.matrix, row, col));
  }
  read_row<Math>(operand, row, col, count, reinterpret_cast<typename Math::Element*>(buffer));
  return buffer;
}

}  // namespace lorapass::LORAPASS_PATH
