// The cache-blocked product. A block of the right operands is decoded into L2, and every strip of
// the left operands passes over it.
#pragma once

#include "processor.h"
#include "tiles/pack.h"
#include "tiles/results.h"
#include "work_stealing.h"

namespace lorapass::LORAPASS_PATH {

constexpr int64_t kBlockFloats = 160 << 10;
constexpr int64_t kPartialFloats = 320 << 10;

struct Scratch {
  float block[kBlockFloats];
  float strip[kTallRows * kStripStride];
  float partials[kPartialFloats];
};

// With few rows, reading the right operand is most of the work. Shallow, wide blocks read it in
// order.
inline int64_t chunk_limit(const Product& product) {
  return product.rows <= kFewRows && !product.terms->right_is_transposed ? 64 : kMaxChunkWords;
}

// The width of a block of that depth. The rest of the cache is for the rows that stream through.
inline int64_t cols_in_cache(int64_t words) {
  const int64_t floats = least(kBlockFloats, cache_bytes() / 4 * 5 / 8);
  return most(least(floats / words, kMaxBlockCols) / kTileCols, 1) * kTileCols;
}

template <class Math>
int64_t block_cols(const Product& product) {
  return cols_in_cache(Chunks<Math>(product, chunk_limit(product)).max_words());
}

// The room for the sums that wait between chunks, and the rows that are best kept together.
struct Partials {
  int64_t floats;
  int64_t rows;
};
constexpr Partials kNoPartials = {}, kPartials = {kPartialFloats, kTileRows};

// Cuts `whole` into regions one block wide, whose partial sums fit in scratch.
template <int64_t kColUnit = kTileCols, class Visit>
void for_each_region(const Region& whole, int64_t max_cols, Partials partials, Visit visit) {
  const int64_t width = even_piece(whole.cols, max_cols, kColUnit);
  const int64_t height =
      partials.floats ? even_piece(whole.rows, partials.floats / width, partials.rows) : whole.rows;
  for (int64_t col = 0; col < whole.cols; col += width) {
    for (int64_t row = 0; row < whole.rows; row += height) {
      visit(Region{whole.row + row, least(height, whole.rows - row), whole.col + col,
                   least(width, whole.cols - col)});
    }
  }
}

// Calls `visit(rows, scratch)` for the rows of `region`, at most `kRows` at a time, on this thread
// or on a helper.
template <class Scratch, int64_t kRows = 4 * kTileRows, class Visit>
void share_rows(WorkQueue& queue, const Region& region, const Visit visit) {
  const WorkQueue::Work work = [](const void* context, const Region& rows, char* memory) {
    (*static_cast<const Visit*>(context))(rows, *reinterpret_cast<Scratch*>(memory));
  };
  queue.share(region, kRows, work, &visit);
}

template <class Math>
void multiply_block(const Chunk& chunk, const Block& block, const Region& region,
                    const Results& results, Scratch& scratch) {
  alignas(kLineBytes) float sums[kTallRows * kTileCols];
  const Sink to_sums = sink_into(sums);
  const int64_t end = region.row + region.rows;
  const bool is_narrow = block.cols <= kTallVectors * kLanes;
  for (int64_t row = region.row, rows; row < end; row += rows) {
    rows = is_narrow && end - row >= kTallRows ? kTallRows : least(kTileRows, end - row);
    Strip strip;
    read_strip<Math>(chunk, row, rows, Math::kPerWord, scratch.strip, strip);
    for (int64_t at = 0; at < block.cols; at += kTileCols) {
      const Region tile{row, rows, block.col + at, least(kTileCols, block.cols - at)};
      const TileFunction multiply = tile_function<Math>(rows, ceil_div(tile.cols, kLanes));
      if (results.is_direct(tile)) {
        multiply(strip, block.address(0, at), results.direct_sink(tile));
      } else {
        multiply(strip, block.address(0, at), to_sums);
        results.finish(tile, sums);
      }
    }
  }
}

template <class Math>
void compute_blocked(const Product& product, const Region& whole, WorkQueue& queue) {
  Scratch& scratch = *reinterpret_cast<Scratch*>(queue.scratch);
  const bool is_one_chunk = Chunks<Math>(product, chunk_limit(product)).next().is_last;
  const Partials partials = is_one_chunk ? kNoPartials : kPartials;
  for_each_region(whole, block_cols<Math>(product), partials, [&](const Region& region) {
    Chunks<Math> chunks(product, chunk_limit(product));
    Chunk chunk;
    do {
      chunk = chunks.next();
      const Block block{scratch.block, chunk.words, region.col, region.cols};
      pack_block<Math>(chunk, block);
      const Results results(product, chunk, region, scratch.partials);
      share_rows<Scratch>(queue, region, [&](const Region& rows, Scratch& own) {
        multiply_block<Math>(chunk, block, rows, results, own);
      });
    } while (!chunk.is_last);
  });
}

}  // namespace lorapass::LORAPASS_PATH
