// Decodes rectangles of a quantized weight: see `quant/blockwise.py`.
#pragma once

#include "product.h"
#include "tiles/vectors.h"

namespace lorapass::LORAPASS_PATH {

constexpr int kNestedShift = 8;

// The scales of a weight, by the number of the block in the whole matrix.
class Scales {
 public:
  explicit Scales(const Matrix& weight)
      : layout_(*weight.quantization),
        scales_(static_cast<const uint8_t*>(weight.data) + layout_.scales_offset),
        nested_(static_cast<const uint8_t*>(weight.data) + layout_.nested_offset),
        offset_(layout_.scale_table ? load<float>(nested_ + 4 * layout_.nested_count) : 0),
        cols_(weight.cols) {}

  // Moves to a row, and returns where it starts in the flattened whole matrix.
  LORAPASS_INLINE int64_t enter_row(int64_t row) {
    if (!layout_.row_starts) return row * cols_;
    const int64_t start = layout_.row_starts[row];
    bias_ = row * layout_.scales_per_row - (start >> layout_.block_shift);
    return start;
  }

  LORAPASS_INLINE float of_block(int64_t block) const {
    if (!layout_.scale_table) return load<float>(scales_ + 4 * (block + bias_));
    const float nested = load<float>(nested_ + 4 * (block >> kNestedShift));
    return layout_.scale_table[scales_[block + bias_]] * nested + offset_;
  }

 private:
  const Quantization layout_;
  const uint8_t *const scales_, *const nested_;
  const float offset_;
  const int64_t cols_;
  int64_t bias_ = 0;  // from a block's number to its place among a shard's scales
};

// Each kind of code turns into vectors of elements, given its block's `Scale`.
template <class Math>
struct NibbleCodes {
  static constexpr int kPerByte = 2;
  using Scale = CodeTable;

  static Scale prepare(const float* table, float scale) { return Math::code_table(table, scale); }
  static Floats decode(const Scale& scale, const uint8_t* at) { return Math::decode(scale, at); }
  // A byte whose first code is the one at `index`.
  static uint8_t byte_from(const uint8_t* codes, int64_t index) {
    return static_cast<uint8_t>(codes[index / 2] << index % 2 * 4);
  }
};

template <class Math>
struct Int8Codes {
  static constexpr int kPerByte = 1;
  using Scale = Floats;

  static Scale prepare(const float*, float scale) { return splat(scale); }
  static Floats decode(Scale scale, const uint8_t* at) {
    Floats values[Math::kPerWord];
    for (int i = 0; i < Math::kPerWord; ++i) {
      values[i] = load_int8(reinterpret_cast<const int8_t*>(at) + i * kLanes) * scale;
    }
    return Math::round(values);
  }
  static uint8_t byte_from(const uint8_t* codes, int64_t index) { return codes[index]; }
};

// Decodes any `count` codes of one block, from number `first` on. May spoil one vector after them.
template <class Math, class Codes>
void decode_ragged(const Matrix& weight, float block_scale, int64_t first, int64_t count,
                   typename Math::Element* target) {
  constexpr int kStep = kPerVector<Math>;
  const auto* codes = static_cast<const uint8_t*>(weight.data);
  const auto scale = Codes::prepare(weight.quantization->code_table, block_scale);
  for (int64_t done = 0; done < count;) {
    const int64_t code = first + done;
    if (code % Codes::kPerByte == 0 && code + kStep <= weight.rows * weight.cols) {
      store(target + done, Codes::decode(scale, codes + code / Codes::kPerByte));
      done += kStep;
    } else {
      // A byte's second code, or one of the last few of the matrix.
      const uint8_t alone[kStep] = {Codes::byte_from(codes, code)};
      store(target + done, Codes::decode(scale, alone));
      done += 1;
    }
  }
}

// See `read_rows`.
template <class Math, class Codes>
void decode_rows(const Matrix& weight, const Region region, float* buffer, int64_t stride) {
  constexpr int kStep = kPerVector<Math>, kPerByte = Codes::kPerByte;
  const auto* codes = static_cast<const uint8_t*>(weight.data);
  const float* table = weight.quantization->code_table;
  const int64_t shift = weight.quantization->block_shift, block_size = int64_t{1} << shift;
  const int64_t count = region.cols, cols = weight.cols;
  Scales scales(weight);
  for (int64_t row = region.row; row < region.row + region.rows; ++row, buffer += stride) {
    auto* target = reinterpret_cast<typename Math::Element*>(buffer);
    const int64_t first = row * cols + region.col, place = scales.enter_row(row) + region.col;
    int64_t block = place >> shift, block_end = ((block + 1) << shift) - place, done = 0;
    // The usual case: no vector straddles a byte, a block or the end.
    if ((place | count | block_size) % kStep == 0 && first % kPerByte == 0) {
      const uint8_t* at = codes + first / kPerByte;
      for (; done < count; ++block, block_end += block_size) {
        const auto scale = Codes::prepare(table, scales.of_block(block));
        const int64_t end = least(count, block_end);
        do {
          store(target + done, Codes::decode(scale, at));
          at += kStep / kPerByte;
        } while ((done += kStep) < end);
      }
      continue;
    }
    for (; done < count; done = block_end, ++block, block_end += block_size) {
      decode_ragged<Math, Codes>(weight, scales.of_block(block), first + done,
                                 least(count, block_end) - done, target + done);
    }
    store(target + count, Floats{});
  }
}

}  // namespace lorapass::LORAPASS_PATH
