// How each arithmetic turns an fp32 matrix into a factor of a small product. `room` takes the result.
//
//     by_rows      a word holds neighbours in a row, and each row has a step: a left operand
//     by_columns   a word holds neighbours in a column, and each column has a step: a right one
//     by_tokens    the words of `by_columns`, but each row has a step
//     by_features  `by_tokens`, for `features_from` to read as a transposed left operand
//
// The steps of `by_tokens` are the `weights` of the other factor. So no key's value affects the
// rounding for a query that does not see it.
#pragma once

#include "ops/elements.h"
#include "ops/small_product.h"

#ifdef LORAPASS_HAS_INT16
#include "tiles/integer/int16_rounding.h"
#endif

namespace lorapass::LORAPASS_PATH {

// The most rows of `by_tokens` in one sum.
constexpr int64_t kMaxSummedTokens = 96;

struct Source {
  Dense values;
  int64_t rows;
  int64_t cols;
  const float* weights = nullptr;
};

// What the arithmetics share that sum in vector registers.
template <class Math, int kPerWord>
struct VectorFactors {
  struct Acquired {};
  static constexpr bool kIsRounded = kPerWord > 1;
  static constexpr int kFirstKeyUnit = kPerWord;

  static Factor by_features(const Source& source, const Factor& room) {
    return Math::by_tokens(source, room);
  }
  static Left features_from(const Factor& features, int64_t /* width */, int64_t token) {
    return transposed(features.words.from(token / kPerWord));
  }
  // The most in the block that starts at `key`, of `count` keys in all.
  static int64_t keys_in_block(int64_t /* key */, int64_t count) {
    static_assert(Math::kRows % 2 == 0);
    return even_piece(count, kMaxSummedTokens, Math::kRows);
  }
  static void multiply(int64_t rows, int64_t cols, const SmallProduct& product) {
    multiply_small<Math>(rows, cols, product);
  }
};

struct Float32Factors : Float32, VectorFactors<Float32Factors, 1> {
  static constexpr bool kIsInteger = false;
  static constexpr int kRows = kTileRows;

  static Factor by_rows(const Source& source, const Factor&) { return {source.values, nullptr}; }
  static Factor by_columns(const Source& source, const Factor& room) {
    return by_rows(source, room);
  }
  static Factor by_tokens(const Source& source, const Factor& room) { return by_rows(source, room); }
};

#ifdef LORAPASS_HAS_BFLOAT16
// Two vectors of a row, rounded into one. What lies outside the source is zero.
LORAPASS_INLINE Floats rounded_at(const Source& source, int64_t row, int64_t col) {
  if (row >= source.rows) return Floats{};
  const float* at = source.values.at(row, col);
  const Floats values[] = {load(at), col + kLanes < source.cols ? load(at + kLanes) : Floats{}};
  return Bfloat16::round(values);
}

// The words of two vectors of columns.
LORAPASS_INLINE void pair_at(const Source& source, int64_t word, int64_t col, Floats (&words)[2]) {
  words[0] = rounded_at(source, 2 * word, col);
  words[1] = rounded_at(source, 2 * word + 1, col);
  Bfloat16::interleave(words);
}

inline Factor rounded_rows(const Source source, const Factor room, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < source.cols; col += 2 * kLanes) {
      store(room.words.at(row, col / 2), rounded_at(source, row, col));
    }
  }
  return room.without_steps();
}

inline Factor paired_rows(const Source source, const Factor room, int64_t pairs) {
  for (int64_t word = 0; word < pairs; ++word) {
    for (int64_t col = 0; col < source.cols; col += 2 * kLanes) {
      Floats words[2];
      pair_at(source, word, col, words);
      store(room.words.at(word, col), words[0]);
      if (col + kLanes < source.cols) store(room.words.at(word, col + kLanes), words[1]);
    }
  }
  return room.without_steps();
}

struct Bfloat16Factors : Bfloat16, VectorFactors<Bfloat16Factors, 2> {
  static constexpr bool kIsInteger = false;
  static constexpr int kRows = kTileRows;

  static Factor by_rows(const Source& source, const Factor& room) {
    return rounded_rows(source, room, source.rows);
  }

  static Factor by_columns(const Source& source, const Factor& room) {
    return paired_rows(source, room, ceil_div(source.rows, 2));
  }

  static Factor by_tokens(const Source& source, const Factor& room) {
    return by_columns(source, room);
  }
};
#endif

#ifdef LORAPASS_HAS_INT16
// Writes the words of one vector of columns. `halves(row)` has a row's elements in their low bits.
template <class Halves>
LORAPASS_INLINE void pair_rows(int64_t rows, const Dense target, Halves halves) {
  int64_t row = 0;
  for (; row + 1 < rows; row += 2) {
    store(target.at(row / 2), Floats(halves(row) | halves(row + 1) << 16));
  }
  if (row < rows) store(target.at(row / 2), Floats(halves(row)));
}

// As in the linears, norms keep every sum within int32.
struct Int16Factors : VectorFactors<Int16Factors, 2> {
  static constexpr bool kIsInteger = true;
  // With sixteen registers, compilers spill in a taller tile.
  static constexpr int kRows = kLanes > 8 ? kTileRows : 4, kPerWord = 2;

  static Floats dot(Floats a, Floats b, Floats sum) { return add_pair_products(a, b, sum); }
  static Floats value(Floats sum) { return from_int32(sum); }

  static Factor by_rows(const Source source, const Factor room) {
    const auto values = [&](int64_t row, int64_t col) LORAPASS_INLINE_LAMBDA {
      const Floats plain = load(source.values.at(row, col));
      return source.weights ? plain * load(source.weights + col) : plain;
    };
    for (int64_t first = 0; first < source.rows; first += kLanes) {
      const int64_t rows = least(kLanes, source.rows - first);
      const Floats steps = steps_for([&](auto lifted) LORAPASS_INLINE_LAMBDA {
        Floats sums[kLanes] = {};
        for (int64_t col = 0; col < source.cols; col += kLanes) {
          LORAPASS_UNROLL
          for (int i = 0; i < kLanes; ++i) {
            const Floats some = lifted(values(first + least(i, rows - 1), col), i);
            sums[i] = multiply_add(some, some, sums[i]);
          }
        }
        return sums_of_lanes(sums);
      });
      store(room.steps + first, steps);
      float inverses[kLanes];
      store(inverses, 1 / steps);
      for (int64_t row = first; row < first + rows; ++row) {
        auto* target = reinterpret_cast<uint16_t*>(room.words.at(row));
        const Floats inverse = splat(inverses[row - first]);
        for (int64_t col = 0; col < source.cols; col += kLanes) {
          store_halves(target + col, int16::round_low(values(row, col), inverse));
        }
      }
    }
    return room;
  }

  static Factor by_columns(const Source source, const Factor room) {
    for (int64_t col = 0; col < source.cols; col += kLanes) {
      const auto values = [&](int64_t row) LORAPASS_INLINE_LAMBDA {
        const Floats plain = load(source.values.at(row, col));
        return source.weights ? plain * source.weights[row] : plain;
      };
      const Floats steps = steps_for([&](auto lifted) LORAPASS_INLINE_LAMBDA {
        Floats sums[4] = {};
        const auto add = [&](int64_t row, Floats& sum) LORAPASS_INLINE_LAMBDA {
          const Floats some = lifted(values(row), -1);
          sum = multiply_add(some, some, sum);
        };
        int64_t row = 0;
        while (row + 4 <= source.rows) {
          LORAPASS_UNROLL
          for (Floats& sum : sums) add(row++, sum);
        }
        while (row < source.rows) add(row++, sums[0]);
        return (sums[0] + sums[1]) + (sums[2] + sums[3]);
      });
      store(room.steps + col, steps);
      const Floats inverses = 1 / steps;
      pair_rows(source.rows, room.words.from(0, col), [&](int64_t row) LORAPASS_INLINE_LAMBDA {
        return int16::round_low(values(row), inverses);
      });
    }
    return room;
  }

  static Factor by_tokens(const Source source, const Factor room) {
    // So many of these have at most twice the other factor's norm, and their sum stays below 2^31.
    constexpr float kLargest = 6600;
    static_assert(kMaxSummedTokens * kLargest * kLargest < 3.95f * int16::kNorm * int16::kNorm);
    for (int64_t first = 0; first < source.rows; first += kLanes) {
      const int64_t rows = least(kLanes, source.rows - first);
      Ints tops[kLanes] = {};  // As integers, a NaN is the largest.
      const auto max = [](Floats a, Floats b) LORAPASS_INLINE_LAMBDA {
        return Floats(Ints(a) > Ints(b) ? Ints(a) : Ints(b));
      };
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t col = 0; col < source.cols; col += kLanes) {
          tops[i] = Ints(max(Floats(tops[i]), magnitude(load(source.values.at(first + i, col)))));
        }
      }
      const Floats steps =
          join_lanes(reinterpret_cast<Floats*>(tops), max) * (1 / kLargest) + kSmallestStep;
      store(room.steps + first, steps);
      float inverses[kLanes];
      store(inverses, 1 / steps);
      for (int64_t col = 0; col < source.cols; col += kLanes) {
        pair_rows(rows, room.words.from(first / 2, col), [&](int64_t i) LORAPASS_INLINE_LAMBDA {
          return int16::round_low(load(source.values.at(first + i, col)), splat(inverses[i]));
        });
      }
    }
    return room;
  }

 private:
  static constexpr float kSmallestStep = 0x1p-120f;

  // `squares(lifted)` sums the squares of `lifted(values, lane)`. Lane -1 is each in its own.
  template <class Squares>
  LORAPASS_INLINE static Floats steps_for(Squares squares) {
    Floats sums = squares([](Floats values, int) LORAPASS_INLINE_LAMBDA { return values; });
    const Floats lifts = int16::lifts_for(sums);
    if (sum_of_lanes(lifts != 1 ? splat(1) : Floats{}) != 0) {
      sums = squares([&](Floats values, int lane) LORAPASS_INLINE_LAMBDA {
        return values * (lane < 0 ? lifts : splat(lifts[lane]));
      });
    }
    const Floats norms = square_roots(sums);
    return norms * (1 / int16::kNorm) / lifts + kSmallestStep + (norms - norms);
  }
};
#endif

}  // namespace lorapass::LORAPASS_PATH
