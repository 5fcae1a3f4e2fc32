// Rounds the rows of a left operand and the columns of a right one to bytes. A group is the steps of
// the inner dimension that share a scale: byte `b` of its word `w` holds step `kGroupWords b + w`.
//
// On x86, left bytes are unsigned, with 128 for zero. A column's mean is taken out before it is
// rounded: the rows of an output head share a large part, which would drown their differences.
//
// With `kHalfSums`, each half of a group is summed in an int16 that may wrap on the way. Both
// factors' halves are kept within `kNorm`, so by Cauchy-Schwarz the final sum fits.
#pragma once

#include "tiles/rows.h"

namespace lorapass::LORAPASS_PATH::int8 {

constexpr int64_t kMaxDepth = 768;
constexpr int kGroupWords = kHalfSums ? 8 : 16;
constexpr int kGroup = 4 * kGroupWords, kMaxGroups = kMaxDepth / kGroup;
// In a panel, a group has a word for its first sums and one for its steps. The means come first.
constexpr int kPanelWords = kGroupWords + 2;
// Rounding adds at most 2 to the norm of sixteen values, and 181^2 is below 2^15.
constexpr float kNorm = 179;
constexpr float kLargest = 127;
// A group's step is a whole multiple of its column's, up to this.
constexpr float kMaxMultiple = 16000;

// Words of zeros.
constexpr uint32_t kUnsignedZeros = 0x80808080;
#ifdef LORAPASS_HAS_SIGNED_BYTES
constexpr uint32_t kLeftZeros = 0;
#else
constexpr uint32_t kLeftZeros = kUnsignedZeros;
#endif

// The step for values whose largest magnitude is `top`, and whose halves have at most `squares`.
LORAPASS_INLINE Floats step_for(Floats top, Floats squares) {
  Floats step = top * (1 / kLargest);
  if constexpr (kHalfSums) {
    // Where the squares underflow or overflow, 16 times the largest stands for their sum.
    const Ints is_usable = (top > 0x1p-50f) & (top < 0x1p50f);
    step = is_usable ? larger(square_roots(squares) * (1 / kNorm), step) : top * (4 / kNorm);
  }
  return larger(step, splat(0x1p-110f));
}

// With this added, a byte appears in the low bits of a float. Shifts push the other bits out.
constexpr float kByteBias = 0x1p23f + 128;
constexpr uint32_t kBiasBits = 0x4B000000;

// Four vectors as unsigned bytes. `value(b)` and `inverse(b)` are those of byte `b`.
template <class Value, class Inverse>
LORAPASS_INLINE Words round_bytes(Value value, Inverse inverse) {
  Words word = Words{} - kBiasBits;
  LORAPASS_UNROLL
  for (int b = 0; b < 4; ++b) {
    word += Words(multiply_add(value(b), inverse(b), splat(kByteBias))) << 8 * b;
  }
  return word;
}

// Writes one group of a row as left bytes. `vector(i)` is its `i`th vector.
template <class Vector>
LORAPASS_INLINE void round_group(Vector vector, Floats inverse, uint8_t* target) {
  const auto same = [&](int) LORAPASS_INLINE_LAMBDA { return inverse; };
  if constexpr (kGroupWords >= kLanes) {
    constexpr int kVectors = kGroupWords / kLanes;
    LORAPASS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto value = [&](int b) LORAPASS_INLINE_LAMBDA { return vector(b * kVectors + v); };
      const Words bytes = round_bytes(value, same) ^ kUnsignedZeros ^ kLeftZeros;
      store(target + v * sizeof bytes, Floats(bytes));
    }
  } else {
    // The group has two vectors. Their upper lanes become the odd bytes.
    using Group = uint32_t __attribute__((vector_size(kGroup)));
    const auto rounded = [&](int i) LORAPASS_INLINE_LAMBDA {
      return Words(multiply_add(vector(i), inverse, splat(kByteBias)));
    };
    const Words even = rounded(0) + (rounded(1) << 16) - kBiasBits;
    const auto* halves = reinterpret_cast<const Group*>(&even);
    const Group bytes = halves[0] + (halves[1] << 8);
    std::memcpy(target, &bytes, kGroup);
  }
}

// One tile's rows of a left operand. Rows past the operand's end repeat its last.
struct RoundedStrip {
  static constexpr int64_t kStride = kMaxDepth + kLineBytes;
  static constexpr int64_t kStagedStride = kMaxDepth + 16;
  static constexpr int64_t kMaxSteps = round_up(kMaxGroups * kTileRows, kLanes);

  void read(const Operand& left, const Region& region) {
    const Matrix& matrix = left.matrix;
    if (is_plain(left) && region.cols % kGroup == 0) {
      const Rows rows{address_of(matrix, region.row, region.col),
                      matrix.stride * element_bytes(matrix.encoding)};
      if (matrix.encoding == Encoding::kBfloat16) return round<Encoding::kBfloat16>(region, rows);
      if (matrix.encoding == Encoding::kFloat32) return round<Encoding::kFloat32>(region, rows);
    }
    alignas(kLineBytes) float staged[kTileRows * kStagedStride];
    read_rows<Float32>(left, region, staged, kStagedStride);
    for (int r = 0; r < region.rows; ++r) {
      std::memset(staged + r * kStagedStride + region.cols, 0, 4 * (-region.cols & (kGroup - 1)));
    }
    round<Encoding::kFloat32>(region, {reinterpret_cast<char*>(staged), 4 * kStagedStride});
  }

  alignas(kLineBytes) uint8_t values[kTileRows * kStride];
  alignas(kLineBytes) float steps[kMaxSteps];  // by group, then row
  float sums[kTileRows];                       // of the rows as they were

 private:
  template <Encoding kEncoding>
  void round(const Region region, const Rows rows) {
    const int64_t groups = ceil_div(region.cols, kGroup), count = groups * kTileRows;
    const auto vector_at = [](const char* row, int64_t col) LORAPASS_INLINE_LAMBDA {
      return load_as_floats(row + col * element_bytes(kEncoding), kEncoding);
    };
    Floats tops[kMaxSteps], squares[2][kMaxSteps];
    for (int64_t i = count; i < round_up(count, kLanes); ++i) {
      tops[i] = squares[0][i] = squares[1][i] = Floats{};
    }
    for (int r = 0; r < kTileRows; ++r) {
      const char* row = rows.at(least(r, region.rows - 1), 0);
      Floats row_sum{};
      for (int64_t group = 0; group < groups; ++group) {
        Floats top{}, sum{}, halves[2] = {};
        LORAPASS_UNROLL
        for (int at = 0; at < kGroup; at += kLanes) {
          const Floats value = vector_at(row, group * kGroup + at);
          Floats& half = halves[2 * at / kGroup];
          top = at ? larger(magnitude(value), top) : magnitude(value);
          sum = at ? sum + value : value;
          half = multiply_add(value, value, half);
        }
        row_sum += sum;
        tops[group * kTileRows + r] = top;
        if constexpr (kHalfSums) {
          for (int h = 0; h < 2; ++h) squares[h][group * kTileRows + r] = halves[h];
        }
      }
      sums[r] = sum_of_lanes(row_sum);
    }
    alignas(kLineBytes) float inverses[kMaxSteps];
    for (int64_t i = 0; i < count; i += kLanes) {
      const auto max = [](Floats a, Floats b) LORAPASS_INLINE_LAMBDA { return larger(a, b); };
      Floats most_squares{};
      if constexpr (kHalfSums) {
        most_squares = larger(sums_of_lanes(squares[0] + i), sums_of_lanes(squares[1] + i));
      }
      const Floats step = step_for(join_lanes(tops + i, max), most_squares);
      store(steps + i, step);
      store(inverses + i, 1 / step);
    }
    for (int r = 0; r < kTileRows; ++r) {
      const char* row = rows.at(least(r, region.rows - 1), 0);
      for (int64_t group = 0; group < groups; ++group) {
        const auto vector = [&](int i) LORAPASS_INLINE_LAMBDA {
          return vector_at(row, group * kGroup + i * kLanes);
        };
        round_group(vector, splat(inverses[group * kTileRows + r]),
                    values + r * kStride + group * kGroup);
      }
    }
  }
};

// For one vector of columns of an fp32 panel, which is `width` wide.
LORAPASS_INLINE Floats column_means(const float* columns, int64_t depth, int64_t width) {
  Floats sums[4] = {};
  int64_t step = 0;
  while (step + 4 <= depth) {
    LORAPASS_UNROLL
    for (Floats& sum : sums) sum += load(columns + step++ * width);
  }
  while (step < depth) sums[0] += load(columns + step++ * width);
  return ((sums[0] + sums[1]) + (sums[2] + sums[3])) / static_cast<float>(depth);
}

// Takes the mean out of one group, and gives the steps of its halves.
LORAPASS_INLINE void center_group(float* group, int64_t width, Floats mean, Floats (&steps)[2]) {
  Floats tops[2] = {}, squares[4] = {};
  for (int word = 0; word < kGroupWords; ++word) {
    Floats sizes[4];
    LORAPASS_UNROLL
    for (int b = 0; b < 4; ++b) {
      float* at = group + (b * kGroupWords + word) * width;
      const Floats value = load(at) - mean;
      store(at, value);
      sizes[b] = magnitude(value);
      squares[b] = multiply_add(value, value, squares[b]);
    }
    LORAPASS_UNROLL
    for (int h = 0; h < 2; ++h) {
      // Two products are added with saturation before they join a half's sum.
      const Floats first = sizes[2 * h], second = sizes[2 * h + 1];
      tops[h] = larger(kHalfSums ? first + second : larger(first, second), tops[h]);
    }
  }
  if constexpr (!kHalfSums) tops[0] = tops[1] = larger(tops[0], tops[1]);
  for (int h = 0; h < 2; ++h) steps[h] = step_for(tops[h], squares[2 * h] + squares[2 * h + 1]);
}

// Writes one vector of columns of an fp32 panel, which has room for whole groups. Returns their
// steps.
inline Floats round_columns(float* columns, int64_t depth, int64_t width, float* target) {
  using Halves = uint16_t __attribute__((vector_size(sizeof(Floats))));
  const int64_t groups = ceil_div(depth, kGroup);
  const Floats mean = column_means(columns, depth, width);
  for (int64_t step = depth; step < groups * kGroup; ++step) store(columns + step * width, mean);
  Floats steps[kMaxGroups][2], largest{};
  for (int64_t group = 0; group < groups; ++group) {
    center_group(columns + group * kGroup * width, width, mean, steps[group]);
    largest = larger(larger(steps[group][0], steps[group][1]), largest);
  }
  const Floats unit = largest * (1 / kMaxMultiple), per_unit = 1 / unit;
  store(target, mean);
  target += width;
  for (int64_t group = 0; group < groups; ++group) {
    Words multiples[2];
    Floats inverses[2], offset{};
    for (int h = 0; h < 2; ++h) {
      multiples[h] = Words(multiply_add(steps[group][h], per_unit, splat(0x1p23f + 1))) & 0x7FFF;
      inverses[h] = per_unit / from_int32(Floats(multiples[h]));
    }
    for (int word = 0; word < kGroupWords; ++word) {
      const auto value = [&](int b) LORAPASS_INLINE_LAMBDA {
        return load(columns + (b * kGroupWords + word) * width);
      };
      const auto inverse = [&](int b) LORAPASS_INLINE_LAMBDA { return inverses[b / 2]; };
      const Floats bytes = Floats(round_bytes(value, inverse) ^ kUnsignedZeros);
      store(target + (1 + word) * width, bytes);
      offset = add_byte_products(Floats(Words{} + kLeftZeros), bytes, offset);
    }
    store(target, kHalfSums ? Floats(-Halves(offset)) : Floats(-Words(offset)));
    store(target + (kPanelWords - 1) * width,
          kHalfSums ? Floats(multiples[0] | multiples[1] << 16) : from_int32(Floats(multiples[0])));
    columns += kGroup * width;
    target += kPanelWords * width;
  }
  return unit;
}

}  // namespace lorapass::LORAPASS_PATH::int8
