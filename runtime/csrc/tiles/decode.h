// Decodes part of a row of a quantized weight: see `formats.py`.
#pragma once

#include "tiles/vectors.h"

namespace lorapass::LORAPASS_PATH {

constexpr int kNestedShift = 8;

// The scales of one row, by the number of the block in the whole matrix.
class RowScales {
 public:
  RowScales(const Matrix& weight, int64_t row) : table_(weight.quantization->scale_table) {
    const Quantization& layout = *weight.quantization;
    const auto* stored = static_cast<const uint8_t*>(weight.data);
    scales_ = stored + layout.scales_offset;
    nested_ = stored + layout.nested_offset;
    start_ = layout.row_starts ? layout.row_starts[row] : row * weight.cols;
    bias_ = layout.row_starts ? row * layout.scales_per_row - (start_ >> layout.block_shift) : 0;
    offset_ = table_ ? load<float>(nested_ + 4 * layout.nested_count) : 0;
  }

  // Where the row starts in the flattened whole matrix.
  int64_t start() const { return start_; }

  float of_block(int64_t block) const {
    if (!table_) return load<float>(scales_ + 4 * (block + bias_));
    const float nested = load<float>(nested_ + 4 * (block >> kNestedShift));
    return table_[scales_[block + bias_]] * nested + offset_;
  }

 private:
  const float* table_;
  const uint8_t *scales_, *nested_;
  int64_t start_, bias_;
  float offset_;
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

// Writes `count` elements, and may spoil one vector after them.
template <class Math, class Codes>
void decode_row(const Matrix& weight, int64_t row, int64_t col, int64_t count,
                typename Math::Element* target) {
  constexpr int kStep = kPerVector<Math>, kPerByte = Codes::kPerByte;
  const auto* codes = static_cast<const uint8_t*>(weight.data);
  const float* table = weight.quantization->code_table;
  const int64_t shift = weight.quantization->block_shift, block_size = int64_t{1} << shift;
  const RowScales scales(weight, row);
  const int64_t first = row * weight.cols + col, place = scales.start() + col;

  // The usual case: no vector straddles a byte, a block or the end.
  if ((place | count | block_size) % kStep == 0 && first % kPerByte == 0) {
    const uint8_t* at = codes + first / kPerByte;
    for (int64_t done = 0, block = place >> shift; done < count; ++block) {
      const auto scale = Codes::prepare(table, scales.of_block(block));
      const int64_t end = least(count, ((block + 1) << shift) - place);
      for (; done < end; done += kStep, at += kStep / kPerByte) {
        store(target + done, Codes::decode(scale, at));
      }
    }
    return;
  }

  const int64_t code_count = weight.rows * weight.cols;
  for (int64_t done = 0, block = place >> shift; done < count; ++block) {
    const auto scale = Codes::prepare(table, scales.of_block(block));
    const int64_t end = least(count, ((block + 1) << shift) - place);
    while (done < end) {
      const int64_t code = first + done;
      const bool starts_byte = code % kPerByte == 0;
      if (starts_byte && code + kStep <= code_count) {
        store(target + done, Codes::decode(scale, codes + code / kPerByte));
        done += kStep;
        continue;
      }
      // A byte's second code, or the last few of the matrix.
      const uint8_t alone[kStep] = {Codes::byte_from(codes, code)};
      store(target + done, Codes::decode(scale, alone));
      done += 1;
    }
    done = end;
  }
}

}  // namespace lorapass::LORAPASS_PATH
