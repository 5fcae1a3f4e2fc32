// The cache-blocked product in int8, on the tile registers. Shallow terms stay in bf16.
//
// The rounding is that of `integer/int8_rounding.h`, with signed bytes and longer groups: a group's
// sums must leave the tiles to be scaled, which takes as long as two steps of 64 on them.
#pragma once

#include "tiles/matrix/blocked.h"
#include "tiles/integer/blocked.h"
#include "tiles/integer/int8_rounding.h"

namespace lorapass::LORAPASS_PATH::matrix {

// The steps in one row of a tile. Byte `b` of its word `w` holds step `16 b + w`.
constexpr int64_t kTileSteps = 4 * kTileSide;
constexpr int64_t kGroup = 4 * kTileSteps, kMaxGroups = 3;

static_assert(!kHalfSums);  // So a step needs no sum of squares.

// Four vectors that lie `stride` apart.
LORAPASS_INLINE Floats signed_bytes(const float* values, int64_t stride, Floats inverse) {
  const auto value = [&](int b) LORAPASS_INLINE_LAMBDA { return load(values + b * stride); };
  const auto same = [&](int) LORAPASS_INLINE_LAMBDA { return inverse; };
  return Floats(int8::round_bytes(value, same) ^ int8::kUnsignedZeros);
}

// A panel starts with a word for each group's steps. See `integer/blocked.h` for the rest.
struct Int8Format {
  static constexpr int64_t kDepth = kMaxGroups * kGroup, kUnit = kTileSteps;

  static constexpr int64_t words_of(int64_t count) {
    return kMaxGroups + round_up(count, kTileSteps) / 4;
  }

  // Returns the columns' means, which it takes out.
  static Floats round_columns(float* columns, int64_t depth, int64_t width, float* target) {
    const int64_t padded = round_up(depth, kTileSteps);
    const Floats mean = int8::column_means(columns, depth, width);
    for (int64_t step = depth; step < padded; ++step) store(columns + step * width, mean);
    for (int64_t first = 0; first < padded; first += kGroup) {
      const int64_t end = least(first + kGroup, padded);
      Floats top{};
      for (float* at = columns + first * width; at < columns + end * width; at += width) {
        store(at, load(at) - mean);
        top = larger(magnitude(load(at)), top);
      }
      const Floats step = int8::step_for(top, Floats{}), inverse = 1 / step;
      store(target + first / kGroup * width, step);
      for (int64_t word = first / 4; word < end / 4; ++word) {
        const float* values = columns + (word / kTileSide * kTileSteps + word % kTileSide) * width;
        store(target + (kMaxGroups + word) * width, signed_bytes(values, kTileSide * width, inverse));
      }
    }
    return mean;
  }
};

// One strip of a left operand.
struct Int8Strip {
  static constexpr int64_t kStride = Int8Format::kDepth / 4 + kTileSide;

  void read(const Operand& left, const Region& region) {
    const int64_t padded = round_up(region.cols, kTileSteps);
    alignas(kLineBytes) float row[Int8Format::kDepth + kLanes];
    for (int64_t r = 0; r < region.rows; ++r) {
      read_rows<Float32>(left, {region.row + r, 1, region.col, region.cols}, row, 0);
      std::memset(row + region.cols, 0, (padded - region.cols) * sizeof(float));
      Floats sum{};
      for (int64_t first = 0; first < padded; first += kGroup) {
        const int64_t end = least(first + kGroup, padded);
        Floats top{};
        for (int64_t at = first; at < end; at += kLanes) {
          top = larger(magnitude(load(row + at)), top);
          sum += load(row + at);
        }
        for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
          top = larger(zip_low(top, top), zip_high(top, top));
        }
        const Floats step = int8::step_for(top, Floats{}), inverse = 1 / step;
        steps[first / kGroup][r] = step[0];
        for (int64_t at = first; at < end; at += kTileSteps) {
          store(words + r * kStride + at / 4, signed_bytes(row + at, kLanes, inverse));
        }
      }
      sums[r] = sum_of_lanes(sum);
    }
  }

  alignas(kLineBytes) float words[kStripRows * kStride];
  float steps[kMaxGroups][kStripRows];
  float sums[kStripRows];  // of the rows as they were
};

struct Int8Scratch {
  Scratch floats;  // first, because bf16 products use the same memory
  float staged[Int8Format::kDepth * integer::kStagedCols];
  float means[kMaxBlockCols];
  float group_sums[kStripRows * kTileCols];
  Int8Strip strip;
};

// Adds the deep piece's product to the sums of one panel.
inline void add_int8_panel(const Block& deep, const float* means, const Region& place,
                           Int8Scratch& scratch) {
  const Int8Strip& strip = scratch.strip;
  const int64_t col = place.col - deep.col, width = deep.width_at(col);
  const int64_t words = deep.words - kMaxGroups;
  for (int64_t word = 0, group = 0; word < words; word += kGroup / 4, ++group) {
    TileUnit::multiply_int8({round_up(place.rows, kTileSide), width, least(kGroup / 4, words - word),
                             strip.words + word, Int8Strip::kStride,
                             deep.address(kMaxGroups + word, col), width, scratch.group_sums,
                             kTileCols, false});
    for (int64_t at = 0; at < width; at += kLanes) {
      const Floats steps = load(deep.address(group, col + at)), mean = load(means + col + at);
      for (int64_t r = 0; r < place.rows; ++r) {
        float* target = scratch.floats.sums + r * kTileCols + at;
        const Floats exact = from_int32(load(scratch.group_sums + r * kTileCols + at));
        Floats sum = multiply_add(exact * steps, splat(strip.steps[group][r]), load(target));
        if (!group) sum = multiply_add(splat(strip.sums[r]), mean, sum);
        store(target, sum);
      }
    }
  }
}

// The shallow term of a mixed chunk, with two steps in a word.
inline Chunk in_bfloat16(Chunk shallow) {
  shallow.words = shallow.pieces->words = ceil_div(shallow.words, 2);
  return shallow;
}

inline int64_t int8_block_cols(const Product& product) {
  if (!integer::suits(product)) return block_cols(product);
  return cols_in_block(Int8Format::words_of(Int8Format::kDepth) + integer::kMinDepth);
}

inline void multiply_int8_strip(const Piece& piece, const Block& deep, const float* means,
                                const Chunk& rest, const Block& shallow, const Region& strip,
                                const Results& results, Int8Scratch& scratch) {
  scratch.strip.read(integer::balanced_left(piece), {strip.row, strip.rows, piece.first, piece.count});
  copy_strip(rest, strip.row, strip.rows, scratch.floats.strip);
  const auto prefetch = [&](int64_t row, int64_t rows) { prefetch_left(piece, row, rows); };
  const Acquired<TileUnit> unit;
  for_each_panel(strip, results, scratch.floats.sums, prefetch, [&](const Region& place) {
    multiply_panel<TileUnit>(shallow, place, scratch.floats);
    add_int8_panel(deep, means, place, scratch);
  });
}

inline void compute_int8(const Product& product, const Region& whole, WorkQueue& queue) {
  using MixedChunks = integer::MixedChunks<Int8Format>;
  auto& scratch = *reinterpret_cast<Int8Scratch*>(queue.scratch);
  const Partials partials = MixedChunks(product).next().shallow.is_last ? kNoPartials : kPartials;
  for_each_region(whole, int8_block_cols(product), partials, [&](const Region& region) {
    MixedChunks chunks(product);
    integer::MixedChunk chunk;
    do {
      chunk = chunks.next();
      const Chunk rest = in_bfloat16(chunk.shallow);
      const Block deep{scratch.floats.block, chunk.deep.words, region.col, region.cols};
      const Block shallow{deep.data + deep.words * round_up(region.cols, kLanes), padded_words(rest),
                          region.col, region.cols};
      const Results results(product, rest, region, scratch.floats.partials);
      pack_padded(rest, shallow);
      if (deep.words) {
        integer::pack_rounded<Int8Format>(chunk.deep, deep, scratch.staged, scratch.means);
      }
      share_rows<Int8Scratch, kStripRows>(queue, region, [&](const Region& strip, auto& own) {
        if (!deep.words) return multiply_strip<TileUnit>(rest, shallow, strip, results, own.floats);
        multiply_int8_strip(chunk.deep, deep, scratch.means, rest, shallow, strip, results, own);
      });
    } while (!chunk.shallow.is_last);
  });
}

}  // namespace lorapass::LORAPASS_PATH::matrix
