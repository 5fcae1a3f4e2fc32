// Reads rectangles of any operand as elements of an arithmetic.
#pragma once

#include "product.h"
#include "tiles/decode.h"
#include "tiles/dropout.h"
#include "tiles/records.h"

namespace lorapass::LORAPASS_PATH {

LORAPASS_INLINE bool is_plain(const Operand& operand) {
  return operand.factor == 1 && !operand.mask && !operand.col_factors;
}

template <class Math>
LORAPASS_INLINE bool needs_no_conversion(const Operand& operand) {
  return operand.matrix.encoding == Math::kEncoding && is_plain(operand);
}

template <class Math, Encoding kEncoding, class Adjust>
LORAPASS_INLINE void convert_row(const char* source, int64_t count, typename Math::Element* target,
                                 Adjust adjust) {
  const int64_t bytes = element_bytes(kEncoding);
  const auto convert_vector = [&](int64_t done, int64_t left) LORAPASS_INLINE_LAMBDA {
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

LORAPASS_INLINE void scale_row(float* row, const float* factors, int64_t count) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) store(row + at, load(row + at) * load(factors + at));
  for (; at < count; ++at) row[at] *= factors[at];
}

template <class Math, Encoding kEncoding>
void convert_rows(const Operand operand, const Region region, float* buffer, int64_t stride) {
  const float factor = operand.factor;
  for (int64_t row = region.row; row < region.row + region.rows; ++row, buffer += stride) {
    const char* source = address_of(operand.matrix, row, region.col);
    auto* target = reinterpret_cast<typename Math::Element*>(buffer);
    if (operand.mask) {
      const RowMask mask(*operand.mask, row);
      convert_row<Math, kEncoding>(source, region.cols, target, [&](Floats values, int64_t at) {
        return mask.apply(values * factor, region.col + at);
      });
    } else {
      convert_row<Math, kEncoding>(source, region.cols, target,
                                   [&](Floats values, int64_t) { return values * factor; });
    }
    if constexpr (Math::kEncoding == Encoding::kFloat32) {
      if (operand.col_factors) scale_row(target, operand.col_factors + region.col, region.cols);
    }
  }
}

// Writes each row's elements, then zeros up to a whole vector. Rows lie `stride` words apart, and
// need one more vector to spare.
template <class Math>
LORAPASS_INLINE void read_rows(const Operand& operand, const Region& region, float* buffer,
                               int64_t stride) {
  switch (operand.matrix.encoding) {
    case Encoding::kFloat32:
      return convert_rows<Math, Encoding::kFloat32>(operand, region, buffer, stride);
    case Encoding::kBfloat16:
      return convert_rows<Math, Encoding::kBfloat16>(operand, region, buffer, stride);
    case Encoding::kFloat16:
      return convert_rows<Math, Encoding::kFloat16>(operand, region, buffer, stride);
    case Encoding::kNibbles:
      return decode_rows<Math, NibbleCodes<Math>>(operand.matrix, region, buffer, stride);
    case Encoding::kInt8:
      return decode_rows<Math, Int8Codes<Math>>(operand.matrix, region, buffer, stride);
    case Encoding::kRecords:
      return records::decode_rows<Math>(operand.matrix, region, buffer, stride);
  }
}

// Rows of words.
struct Rows {
  const char* data;
  int64_t stride_bytes;

  const char* at(int64_t row, int64_t word) const { return data + row * stride_bytes + 4 * word; }
};

// Rows stay in place if they need no conversion and are a multiple of `unit` elements long.
// Otherwise they are read into `buffer`.
template <class Math>
LORAPASS_INLINE Rows view_rows(const Operand& operand, const Region& region, float* buffer,
                               int64_t stride, int64_t unit = kPerVector<Math>) {
  if (needs_no_conversion<Math>(operand) && region.cols % unit == 0) {
    return {address_of(operand.matrix, region.row, region.col),
            operand.matrix.stride * element_bytes(Math::kEncoding)};
  }
  read_rows<Math>(operand, region, buffer, stride);
  return {reinterpret_cast<char*>(buffer), 4 * stride};
}

// Asks the cache for a rectangle that will be read soon. It may reach below the matrix.
inline void prefetch_rows(const Matrix& matrix, const Region& region) {
  if (matrix.encoding == Encoding::kRecords) return records::prefetch_sections(matrix, region);
  const int64_t bits = matrix.encoding == Encoding::kNibbles ? 4
                       : matrix.encoding == Encoding::kInt8  ? 8
                                                             : 8 * element_bytes(matrix.encoding);
  const int64_t bytes = region.cols * bits >> 3, end = least(region.row + region.rows, matrix.rows);
  for (int64_t row = region.row; row < end; ++row) {
    const char* at = static_cast<char*>(matrix.data) + ((row * matrix.stride + region.col) * bits >> 3);
    prefetch_bytes(at, bytes);
    prefetch(at + bytes - 1);
  }
}

}  // namespace lorapass::LORAPASS_PATH
