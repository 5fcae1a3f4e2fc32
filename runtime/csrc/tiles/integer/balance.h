// Evens out a product's inner dimension before it is rounded to integers.
//
// A row has one step for all its elements. If a few of them are huge and meet tiny weights, as in a
// model's outlier channels, the others lose their digits although they make the result. So a weak
// row `k` of the right operand is divided by a factor `f[k] < 1`, and column `k` of the left is
// multiplied by it. Each left element is then as large as its share of the result, whatever it was.
//
// The factors come from the right operand alone: no token affects how another is rounded.
#pragma once

#include "tiles/pack.h"

namespace lorapass::LORAPASS_PATH::integer {

constexpr int64_t kMaxBalancedSteps = 768;
// So many columns tell whether a piece needs factors. Only then are all of them read.
constexpr int64_t kSampledCols = 16;
// The error grows at most as the root of the mean energy over the least, and int16 has about this
// much to spare against bf16.
constexpr float kUnevenEnergy = 1.0f / 64;
// Stronger rows stay as they are, so that int8 still finds what the rows of a head share.
constexpr float kWeakEnergy = 1.0f / 16;
// In the place of the first factor of a piece that has none.
constexpr float kIsEven = -1;

inline bool is_balanced(const Piece& piece) { return piece.term->balance[piece.first] != kIsEven; }

inline Operand balanced_left(const Piece& piece) {
  Operand left = piece.term->left;
  if (is_balanced(piece)) left.col_factors = piece.term->balance;
  return left;
}

// Decodes some columns of a piece's right operand into fp32 panels.
inline void stage_right(const Piece& piece, const Block& floats) {
  Chunk decoded{};
  decoded.pieces[decoded.piece_count++] = {piece.term, piece.first, piece.count, piece.count};
  pack_block<Float32>(decoded, floats);
}

inline void balance_right(const Piece& piece, const Block& floats) {
  for (int64_t step = 0; step < piece.count; ++step) {
    const float factor = piece.term->balance[piece.first + step];
    if (factor == 0 || factor == 1) continue;
    const Floats lift = splat(1 / factor);
    for (int64_t at = 0; at < floats.cols; at += kLanes) {
      store(floats.address(step, at), load(floats.address(step, at)) * lift);
    }
  }
}

// The geometric mean of the sizes that are not zero, which a few outliers hardly move. The bits of a
// float stand for its logarithm.
struct GeometricMean {
  LORAPASS_INLINE void add(Floats sizes) {
    logarithms += __builtin_convertvector(Ints(sizes), Floats);
    counts += Floats((Ints(sizes) > 0) & Ints(splat(1)));
  }
  LORAPASS_INLINE Floats value() const {
    return Floats(__builtin_convertvector(logarithms / larger(counts, splat(1)), Ints));
  }

  Floats logarithms, counts;
};

// A column has a step of its own, so its elements count relative to their typical size. That becomes
// `kTypical`, which leaves room in fp32 for the squares of all others.
constexpr float kTypical = 0x1p20f, kLargestRelative = 0x1p44f;

LORAPASS_INLINE Floats scales_of(const float* columns, int64_t depth, int64_t width) {
  GeometricMean mean{};
  Floats top = splat(0x1p-80f);
  for (int64_t step = 0; step < depth; ++step) {
    const Floats sizes = larger(magnitude(load(columns + step * width)), Floats{});
    top = larger(sizes, top);
    mean.add(sizes);
  }
  return kTypical / larger(mean.value(), top * (kTypical / kLargestRelative));
}

// A row's energy is about its sum of squares. A few huge elements must not make it strong: the other
// columns would pay for them. So squares are capped, and the geometric mean finds the strong rows.
struct Energies {
  void measure(const Piece& piece, int64_t col, int64_t cols) {
    const int64_t padded = round_up(piece.count, kLanes);
    for (int64_t step = 0; step < padded; ++step) {
      squares[step] = logarithms[step] = counts[step] = Floats{};
    }
    for (const int64_t end = col + cols; col < end; col += kTileCols) {
      const Block floats{staged, padded, col, least(kTileCols, end - col)};
      stage_right(piece, floats);
      for (int64_t at = 0; at < floats.cols; at += kLanes) {
        add_columns(staged + at, piece.count, floats.width_at(0));
      }
    }
    for (int64_t step = 0; step < piece.count; step += kLanes) {
      const GeometricMean mean{sums_of_lanes(logarithms + step), sums_of_lanes(counts + step)};
      const Floats by_mean = mean.value() * mean.value() * mean.counts * kSquareOverMean;
      store(values + step, larger(by_mean, sums_of_lanes(squares + step)));
    }
  }

  float values[kMaxBalancedSteps];

 private:
  static constexpr float kCap = 16 * kTypical;
  // For normally distributed values.
  static constexpr float kSquareOverMean = 3.5f;

  void add_columns(const float* columns, int64_t depth, int64_t width) {
    const Floats scales = scales_of(columns, depth, width);
    for (int64_t step = 0; step < depth; ++step) {
      const Floats sizes = larger(magnitude(load(columns + step * width)) * scales, Floats{});
      const Floats capped = sizes < kCap ? sizes : splat(kCap);
      squares[step] = multiply_add(capped, capped, squares[step]);
      GeometricMean mean{logarithms[step], counts[step]};
      mean.add(sizes);
      logarithms[step] = mean.logarithms, counts[step] = mean.counts;
    }
  }

  Floats squares[kMaxBalancedSteps], logarithms[kMaxBalancedSteps], counts[kMaxBalancedSteps];
  float staged[kMaxBalancedSteps * kTileCols];
};

inline bool is_even(const float* energies, int64_t count) {
  float sum = 0, weakest = energies[0];
  for (int64_t step = 0; step < count; ++step) {
    sum += energies[step];
    weakest = energies[step] < weakest ? energies[step] : weakest;
  }
  return weakest > sum / count * kUnevenEnergy;
}

// See `Engine`. A row of zeros gets the factor 0.
inline void balance(const Term& term, int64_t first, int64_t count, char* scratch) {
  const Piece piece{&term, first, count, count};
  const int64_t cols = term.right_is_transposed ? term.right.matrix.rows : term.right.matrix.cols;
  Energies& measured = *reinterpret_cast<Energies*>(scratch);
  const float* energies = measured.values;
  float* factors = term.balance + first;
  const int64_t middle = cols / 2 / kCutUnit * kCutUnit;
  measured.measure(piece, middle, least(kSampledCols, cols));
  if (cols > kSampledCols && !is_even(energies, count)) measured.measure(piece, 0, cols);
  if (is_even(energies, count)) {
    factors[0] = kIsEven;
    return;
  }
  float strongest = 0;
  for (int64_t step = 0; step < count; ++step) {
    strongest = energies[step] > strongest ? energies[step] : strongest;
  }
  for (int64_t step = 0; step < count; ++step) {
    const bool is_weak = energies[step] < strongest * kWeakEnergy;
    factors[step] = is_weak ? __builtin_sqrtf(energies[step]) / __builtin_sqrtf(strongest) : 1;
  }
}

}  // namespace lorapass::LORAPASS_PATH::integer
