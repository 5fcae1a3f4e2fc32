// The product for a few rows, as in generation. Each row of the weight is decoded into L1 and
// multiplied at once, which saves the transposition that a panel needs.
#pragma once

#include "tiles/blocked.h"

namespace lorapass::LORAPASS_PATH {

constexpr int64_t kDotRows = 6;

inline bool suits_dots(const Product& product) {
  for (int64_t i = 0; i < product.term_count; ++i) {
    if (!product.terms[i].right_is_transposed) return false;
  }
  static_assert(kDotRows <= kTileRows);
  return product.rows <= kDotRows;
}

// For each row and each of `kLanes` columns, a vector whose lanes add up to the result.
using LaneSums = Floats[kTileRows][kLanes];

// Adds to the sums of `kTileVectors` columns, from `first` on.
template <class Math, int kRows = kTileRows>
void add_dots(int64_t rows, const Span& span, const Rows& columns, int first,
              LaneSums& totals) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return add_dots<Math, kRows - 1>(rows, span, columns, first, totals);
  }
  Floats sums[kRows][kTileVectors];
  for_each_sum<kRows, kTileVectors>(
      [&](int r, int c) LORAPASS_INLINE_LAMBDA { sums[r][c] = totals[r][first + c]; });
  for (int64_t word = 0; word < span.words; word += kLanes) {
    LORAPASS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Floats left = load(span.rows.at(r, word));
      LORAPASS_UNROLL
      for (int c = 0; c < kTileVectors; ++c) {
        sums[r][c] = Math::dot(left, load(columns.at(c, word)), sums[r][c]);
      }
    }
  }
  for_each_sum<kRows, kTileVectors>(
      [&](int r, int c) LORAPASS_INLINE_LAMBDA { totals[r][first + c] = sums[r][c]; });
}

// Writes the sums of a tile of at most `kLanes` columns, with rows `kTileCols` apart.
template <class Math>
void dot_tile(const Chunk& chunk, const Strip& strip, const Region& tile, float* buffer,
              float* sums) {
  LaneSums totals;
  std::memset(totals, 0, tile.rows * sizeof totals[0]);
  for (int i = 0; i < chunk.piece_count; ++i) {
    const Piece& piece = chunk.pieces[i];
    const Operand& right = piece.term->right;
    for (int first = 0; first < tile.cols; first += kTileVectors) {
      const Region region{tile.col + first, least(kTileVectors, tile.cols - first), piece.first,
                          piece.count};
      prefetch_rows(right.matrix, {region.row + kPrefetchRows, region.rows, region.col, region.cols});
      Rows columns{reinterpret_cast<char*>(buffer), 4 * kStripStride};
      if (region.rows == kTileVectors) {
        columns = view_rows<Math>(right, region, buffer, kStripStride);
      } else {
        // Columns past the edge are zeros, and their sums are never stored.
        std::memset(buffer, 0, kTileVectors * columns.stride_bytes);
        read_rows<Math>(right, region, buffer, kStripStride);
      }
      add_dots<Math>(tile.rows, strip.spans[i], columns, first, totals);
    }
  }
  for (int64_t r = 0; r < tile.rows; ++r) {
    transpose_square(totals[r]);
    Floats sum = totals[r][0];
    for (int lane = 1; lane < kLanes; ++lane) sum += totals[r][lane];
    store(sums + r * kTileCols, sum);
  }
}

template <class Math>
void compute_dots(const Product& product, const Region& whole, Scratch& scratch) {
  constexpr int64_t kWidth = kPartialFloats / kTileRows / kLanes * kLanes;
  alignas(kLineBytes) float sums[kTileRows * kTileCols];
  for (int64_t col = 0; col < whole.cols; col += kWidth) {
    const Region region{whole.row, whole.rows, whole.col + col, least(kWidth, whole.cols - col)};
    Chunks<Math> chunks(product, kMaxChunkWords);
    Chunk chunk;
    do {
      chunk = chunks.next();
      Strip strip;
      read_strip<Math>(chunk, region.row, region.rows, kPerVector<Math>, scratch.strip, strip);
      const Results results(product, chunk, region, scratch.partials);
      for (int64_t at = 0; at < region.cols; at += kLanes) {
        const Region tile{region.row, region.rows, region.col + at, least(kLanes, region.cols - at)};
        dot_tile<Math>(chunk, strip, tile, scratch.block, sums);
        results.finish(tile, sums);
      }
    } while (!chunk.is_last);
  }
}

}  // namespace lorapass::LORAPASS_PATH
