// The cache-blocked product in int16. No two terms share a step, so a small adapter is never
// rounded against its weight. Shallow terms, which adapters mostly are, stay in fp32.
#pragma once

#include "tiles/blocked.h"
#include "tiles/int16/microkernel.h"

namespace lorapass::LORAPASS_PATH::int16 {

// With fewer rows or less depth, rounding costs more than it saves.
constexpr int64_t kMinRows = 33;
constexpr int64_t kMinDepth = 48;

struct Scratch {
  LORAPASS_PATH::Scratch floats;  // first, because fp32 products use the same memory
  float staged[kMaxDepth * kStagedCols];
  float column_steps[kMaxBlockCols];
  float shallow[kTileRows * (kMinDepth + 2 * kLanes)];
  RoundedStrip strip;
};

inline bool is_deep(const Term& term) { return term.left.matrix.cols >= kMinDepth; }

inline bool suits(const Product& product) {
  return product.rows >= kMinRows && is_deep(product.terms[0]);
}

// A piece of a deep term, a whole shallow term, or both.
struct MixedChunk {
  Piece deep;
  Chunk shallow;  // also tells the whole chunk's place and mask
};

class MixedChunks {
 public:
  explicit MixedChunks(const Product& product)
      : term_(product.terms), end_(product.terms + product.term_count) {}

  MixedChunk next() {
    MixedChunk chunk{};
    Chunk& shallow = chunk.shallow;
    shallow.is_first = is_first_;
    shallow.result_mask = term_->result_mask;
    is_first_ = false;
    bool takes_shallow = true;
    if (is_deep(*term_)) {
      const int64_t depth = term_->left.matrix.cols;
      const int64_t count = least(even_piece(depth, kMaxDepth, kCutUnit), depth - done_);
      chunk.deep = {term_, done_, count, ceil_div(count, 2)};
      done_ += count;
      if (done_ < depth) return chunk;
      done_ = 0;
      ++term_;
      takes_shallow =
          term_ != end_ && !is_deep(*term_) && !term_->result_mask && !shallow.result_mask;
    }
    if (takes_shallow) {
      shallow.words = term_->left.matrix.cols;
      if (shallow.words)
        shallow.pieces[shallow.piece_count++] = {term_, 0, shallow.words, shallow.words};
      ++term_;
    }
    shallow.is_last = term_ == end_;
    return chunk;
  }

 private:
  const Term *term_, *end_;
  int64_t done_ = 0;
  bool is_first_ = true;
};

inline int64_t block_cols(const Product& product) {
  int64_t words = 1;
  MixedChunks chunks(product);
  MixedChunk chunk;
  do {
    chunk = chunks.next();
    words = most(words, chunk.deep.words + chunk.shallow.words);
  } while (!chunk.shallow.is_last);
  return cols_in_cache(words);
}

inline void multiply_block(const MixedChunk& chunk, const Block& deep, const Block& shallow,
                           const Region& region, const Results& results, Scratch& scratch) {
  constexpr int64_t kShallowStride = sizeof scratch.shallow / 4 / kTileRows;
  alignas(kLineBytes) float sums[kTileRows * kTileCols];
  const Sink to_sums{
      reinterpret_cast<char*>(sums), 4 * kTileCols, Encoding::kFloat32, 1, nullptr, 0};
  const Span span{{reinterpret_cast<char*>(scratch.shallow), 4 * kShallowStride}, shallow.words};
  const Piece& piece = chunk.deep;
  const int64_t prefetched = ceil_div(kTileRows, ceil_div(deep.cols, kTileCols));
  for (int64_t row = region.row, end = row + region.rows; row < end; row += kTileRows) {
    const int64_t rows = least(kTileRows, end - row);
    scratch.strip.read(piece.term->left, {row, rows, piece.first, piece.count});
    if (span.words) {
      read_rows<Float32>(chunk.shallow.pieces->term->left, {row, rows, 0, span.words},
                         scratch.shallow, kShallowStride);
    }
    // The next strip arrives a little with each tile.
    Region ahead{row + kTileRows, prefetched, piece.first, piece.count};
    for (int64_t at = 0; at < deep.cols; at += kTileCols, ahead.row += prefetched) {
      if (ahead.row < row + 2 * kTileRows) prefetch_rows(piece.term->left.matrix, ahead);
      const Region place{row, rows, deep.col + at, least(kTileCols, deep.cols - at)};
      const Tile tile{&scratch.strip, deep.words, deep.address(0, at), scratch.column_steps + at,
                      span,           shallow.address(0, at)};
      const int64_t vectors = ceil_div(place.cols, kLanes);
      if (rows == kTileRows && results.is_direct(place)) {
        multiply_vectors(vectors, tile, results.direct_sink(place));
      } else {
        multiply_vectors(vectors, tile, to_sums);
        results.finish(place, sums);
      }
    }
  }
}

inline void compute(const Product& product, const Region& whole, Scratch& scratch) {
  const bool needs_partials = !MixedChunks(product).next().shallow.is_last;
  for_each_region(whole, block_cols(product), needs_partials, [&](const Region& region) {
    MixedChunks chunks(product);
    MixedChunk chunk;
    do {
      chunk = chunks.next();
      const Block deep{scratch.floats.block, chunk.deep.words, region.col, region.cols};
      const Block shallow{deep.data + deep.words * round_up(region.cols, kLanes),
                          chunk.shallow.words, region.col, region.cols};
      const Results results(product, chunk.shallow, region, scratch.floats.partials);
      pack_block<Float32>(chunk.shallow, shallow);
      if (deep.words) pack_rounded(chunk.deep, deep, scratch.column_steps, scratch.staged);
      for_each_live(product, region, [&](const Region& live) {
        if (deep.words) return multiply_block(chunk, deep, shallow, live, results, scratch);
        LORAPASS_PATH::multiply_block<Float32>(chunk.shallow, shallow, live, results,
                                               scratch.floats);
      });
    } while (!chunk.shallow.is_last);
  });
}

}  // namespace lorapass::LORAPASS_PATH::int16
