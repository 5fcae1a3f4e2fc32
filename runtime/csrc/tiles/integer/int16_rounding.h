// Rounds the rows of a left operand and the columns of a right one to int16.
//
// Each is divided by its own step, which is its Euclidean norm over `kNorm`. By Cauchy-Schwarz no
// sum of products then exceeds about 2^30, whatever the values are, so int32 cannot overflow.
#pragma once

#include "tiles/rows.h"

namespace lorapass::LORAPASS_PATH::int16 {

// The error grows as the root of the depth that shares a step.
constexpr int64_t kMaxDepth = 768;
// Below 2^15 by more than the error of a norm that is summed in fp32.
constexpr float kNorm = 32760;

// Vectors whose squares would underflow or overflow are first multiplied by a power of two.
LORAPASS_INLINE Floats lifts_for(Floats squares) {
  return squares < 0x1p-80f ? splat(0x1p90f) : squares > 0x1p100f ? splat(0x1p-90f) : splat(1);
}

struct Steps {
  Floats steps;     // NaN for a vector that is not finite, which spoils every sum that it enters
  Floats inverses;  // for the lifted values
};

LORAPASS_INLINE Steps steps_for(Floats lifted_squares, Floats lifts) {
  const Floats norms = square_roots(lifted_squares);
  // A subnormal step must not be rounded down.
  const Floats steps = norms == 0 ? Floats{} : norms * (1 / kNorm) / lifts + 0x1p-149f;
  return {steps + (norms - norms), steps == 0 ? Floats{} : 1 / (steps * lifts)};
}

// The nearest integer, in the low half of each word.
LORAPASS_INLINE Words round_low(Floats values, Floats inverse) {
  return Words(multiply_add(values, inverse, splat(0x1.8p23f))) & 0xFFFF;
}

LORAPASS_INLINE Floats round_pair(Floats even, Floats odd, Floats inverse) {
  return Floats(round_low(even, inverse) | round_low(odd, inverse) << 16);
}

// How one vector of a row is read, in each of the two encodings.
struct Float32Row {
  static constexpr int kCount = kLanes;

  static Floats add_squares(const char* at, Floats sum) {
    return multiply_add(load(at), load(at), sum);
  }
  static void round(const char* at, Floats inverse, uint16_t* target) {
    store_halves(target, round_low(load(at), inverse));
  }
};

struct Bfloat16Row {
  static constexpr int kCount = 2 * kLanes;

  static Floats even(const char* at) { return Floats(load<Words>(at) << 16); }
  static Floats odd(const char* at) { return Floats(load<Words>(at) & 0xFFFF0000); }
  static Floats add_squares(const char* at, Floats sum) {
    return multiply_add(even(at), even(at), multiply_add(odd(at), odd(at), sum));
  }
  static void round(const char* at, Floats inverse, uint16_t* target) {
    store(target, round_pair(even(at), odd(at), inverse));
  }
};

template <class Row>
LORAPASS_INLINE void round_row(const char* at, int64_t count, float inverse, uint16_t* target) {
  _Pragma("GCC unroll 2")
  for (int64_t done = 0; done < count; done += Row::kCount, at += sizeof(Floats)) {
    Row::round(at, splat(inverse), target + done);
  }
}

// One tile's rows of a left operand. Rows past the operand's end hold what they held.
struct RoundedStrip {
  static constexpr int64_t kStride = kMaxDepth + 32;
  static constexpr int64_t kStagedStride = kMaxDepth + 16;
  static_assert(kTileRows <= kLanes && 2 * (kStride - kMaxDepth) >= kLineBytes);

  // Each row ends in a cache line of zeros, where loops may read past its end.
  void read(const Operand& left, const Region& region) {
    alignas(kLineBytes) float staged[kTileRows * kStagedStride];
    if (left.matrix.encoding == Encoding::kBfloat16 && is_plain(left) &&
        region.cols % Bfloat16Row::kCount == 0) {
      const Rows rows{address_of(left.matrix, region.row, region.col), 2 * left.matrix.stride};
      round<Bfloat16Row>(left, region, rows, staged);
    } else {
      const Rows rows = view_rows<Float32>(left, region, staged, kStagedStride);
      round<Float32Row>(left, region, rows, staged);
    }
    for (int r = 0; r < kTileRows; ++r) {
      std::memset(values + r * kStride + region.cols, 0, kLineBytes);
    }
  }

  alignas(kLineBytes) uint16_t values[kTileRows * kStride];
  Floats steps;

 private:
  template <class Row>
  void round(const Operand& left, const Region region, const Rows rows, float* staged) {
    const char* starts[kTileRows];
    Floats sums[kTileRows] = {};
    for (int r = 0; r < kTileRows; ++r) starts[r] = rows.at(least(r, region.rows - 1), 0);
    const int64_t bytes = ceil_div(region.cols, Row::kCount) * sizeof(Floats);
    for (int64_t at = 0; at < bytes; at += sizeof(Floats)) {
      LORAPASS_UNROLL
      for (int r = 0; r < kTileRows; ++r) sums[r] = Row::add_squares(starts[r] + at, sums[r]);
    }
    Floats squares = splat(1);
    LORAPASS_UNROLL
    for (int r = 0; r < kTileRows; ++r) squares[r] = sum_of_lanes(sums[r]);
    const Floats lifts = lifts_for(squares);
    for (int r = 0; r < region.rows; ++r) {
      if (lifts[r] != 1) squares[r] = stage_lifted(left, region, r, lifts[r], staged);
    }
    const Steps found = steps_for(squares, lifts);
    steps = found.steps;
    for (int r = 0; r < region.rows; ++r) {
      if (lifts[r] == 1) {
        round_row<Row>(starts[r], region.cols, found.inverses[r], values + r * kStride);
      } else {
        const auto* lifted = reinterpret_cast<char*>(staged + r * kStagedStride);
        round_row<Float32Row>(lifted, region.cols, found.inverses[r], values + r * kStride);
      }
    }
  }

  // Returns the sum of the lifted row's squares.
  static float stage_lifted(const Operand& left, const Region& region, int r, float lift,
                            float* staged) {
    float* row = staged + r * kStagedStride;
    read_rows<Float32>(left, {region.row + r, 1, region.col, region.cols}, row, kStagedStride);
    Floats sum{};
    for (int64_t at = 0; at < region.cols; at += kLanes) {
      const Floats lifted = load(row + at) * lift;
      store(row + at, lifted);
      sum = multiply_add(lifted, lifted, sum);
    }
    return sum_of_lanes(sum);
  }
};

// For one vector of columns of an fp32 panel, which is `width` wide.
LORAPASS_INLINE Floats column_squares(const float* columns, int64_t depth, int64_t width) {
  constexpr int kChains = 4;
  Floats sums[kChains] = {};
  int64_t step = 0;
  const auto add = [&](Floats& sum) LORAPASS_INLINE_LAMBDA {
    const Floats values = load(columns + step++ * width);
    sum = multiply_add(values, values, sum);
  };
  while (step + kChains <= depth) {
    LORAPASS_UNROLL
    for (Floats& sum : sums) add(sum);
  }
  while (step < depth) add(sums[0]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Writes those columns as words of two steps each, and returns their steps.
inline Floats round_columns(float* columns, int64_t depth, int64_t width, float* target) {
  Floats squares = column_squares(columns, depth, width);
  const Floats lifts = lifts_for(squares);
  if (sum_of_lanes(lifts != 1 ? splat(1) : Floats{}) != 0) {
    for (float* at = columns; at < columns + depth * width; at += width)
      store(at, load(at) * lifts);
    squares = column_squares(columns, depth, width);
  }
  const Steps found = steps_for(squares, lifts);
  for (; depth > 1; depth -= 2, columns += 2 * width, target += width) {
    store(target, round_pair(load(columns), load(columns + width), found.inverses));
  }
  if (depth) store(target, round_pair(load(columns), Floats{}, found.inverses));
  return found.steps;
}

}  // namespace lorapass::LORAPASS_PATH::int16
