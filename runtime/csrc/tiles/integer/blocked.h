// The cache-blocked product in integers. No two terms share a step, so a small adapter is never
// rounded against its weight. Shallow terms, which adapters mostly are, stay in fp32.
//
// A `Format` takes pieces of at most `kDepth` steps, cut at multiples of `kUnit`. Its `Strip` rounds
// rows, `round_columns` writes `words_of(count)` words of a panel, and `multiply` gives their
// product in fp32. It calls `before(first, count)` for the stretches of `kStretch` steps ahead.
#pragma once

#include "tiles/blocked.h"
#include "tiles/integer/balance.h"
#include "tiles/integer/tile.h"

namespace lorapass::LORAPASS_PATH::integer {

// With fewer rows or less depth, rounding costs more than it saves.
constexpr int64_t kMinRows = 33;
constexpr int64_t kMinDepth = 48;
constexpr int64_t kStagedCols = 64;
constexpr int64_t kShallowStride = kMinDepth + 2 * kLanes;
static_assert(kStagedCols % kTileCols == 0 && sizeof(Energies) <= sizeof(Scratch));

template <class Format>
struct Scratch {
  LORAPASS_PATH::Scratch floats;  // first, because fp32 products use the same memory
  float staged[Format::kDepth * kStagedCols];
  float column_steps[kMaxBlockCols];
  float shallow[kTileRows * kShallowStride];
  typename Format::Strip strip;
};

inline bool is_deep(const Term& term) { return term.left.matrix.cols >= kMinDepth; }

inline bool suits(const Product& product) {
  return product.rows >= kMinRows && is_deep(product.terms[0]);
}

template <class Format>
int64_t piece_steps(const Term& term) {
  static_assert(Format::kDepth <= kMaxBalancedSteps);
  return even_piece(term.left.matrix.cols, Format::kDepth, Format::kUnit);
}

template <class Format>
int64_t rounded_steps(const Product& product, const Term& term) {
  return suits(product) && is_deep(term) ? piece_steps<Format>(term) : 0;
}

// A term's `strips` lie by piece, then by rows.
template <class Format>
typename Format::Strip* strips_of(const Term& term, int64_t first) {
  const int64_t per_piece = ceil_div(term.left.matrix.rows, kTileRows);
  return reinterpret_cast<typename Format::Strip*>(term.strips) +
         first / piece_steps<Format>(term) * per_piece;
}

template <class Format>
int64_t rounded_bytes(const Term& term) {
  const Matrix& left = term.left.matrix;
  return ceil_div(left.cols, piece_steps<Format>(term)) * ceil_div(left.rows, kTileRows) *
         sizeof(typename Format::Strip);
}

template <class Format>
void round_rows(const Term& term, int64_t row, int64_t rows) {
  const int64_t depth = term.left.matrix.cols, steps = piece_steps<Format>(term);
  for (const int64_t end = row + rows; row < end; row += kTileRows) {
    for (int64_t first = 0; first < depth; first += steps) {
      const Region region{row, least(kTileRows, end - row), first, least(steps, depth - first)};
      strips_of<Format>(term, first)[row / kTileRows].read(term.left, region);
    }
  }
}

// The strips of a piece's left operand. They were rounded ahead, or are when they are asked for.
template <class Format>
class Strips {
 public:
  using Strip = typename Format::Strip;

  explicit Strips(const Piece& piece)
      : piece_(piece),
        rounded_(piece.term->strips && !is_balanced(piece)
                     ? strips_of<Format>(*piece.term, piece.first)
                     : nullptr) {}

  // `row` is a multiple of `kTileRows`.
  const Strip& at(int64_t row, int64_t rows, Strip& buffer) const {
    if (rounded_) return rounded_[row / kTileRows];
    buffer.read(balanced_left(piece_), {row, rows, piece_.first, piece_.count});
    return buffer;
  }

  // What `at` will read for so many rows of one strip.
  Ahead ahead(int64_t row, int64_t count) const {
    const Matrix& left = piece_.term->left.matrix;
    count = least(count, left.rows - row);
    if (!rounded_) {
      const int64_t bytes = element_bytes(left.encoding);
      return {{address_of(left, row, piece_.first), left.stride * bytes}, count, bytes};
    }
    const auto* values = rounded_[row / kTileRows].values + row % kTileRows * Strip::kStride;
    return {{reinterpret_cast<const char*>(values), Strip::kStride * sizeof *values},
            count,
            sizeof *values};
  }

 private:
  const Piece piece_;
  const Strip* const rounded_;
};

// A piece of a deep term, a whole shallow term, or both.
struct MixedChunk {
  Piece deep;
  Chunk shallow;  // also tells the whole chunk's place and mask
};

template <class Format>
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
      const int64_t count = least(piece_steps<Format>(*term_), depth - done_);
      chunk.deep = {term_, done_, count, Format::words_of(count)};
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

template <class Format>
int64_t block_cols(const Product& product) {
  int64_t words = 1;
  MixedChunks<Format> chunks(product);
  MixedChunk chunk;
  do {
    chunk = chunks.next();
    words = most(words, chunk.deep.words + chunk.shallow.words);
  } while (!chunk.shallow.is_last);
  return cols_in_cache(words);
}

// Fills a block with a piece of a right operand, a few panels at a time.
template <class Format>
void pack_rounded(const Piece& piece, const Block& block, float* staged, float* column_steps) {
  const int64_t group = piece.term->right_is_transposed ? kTileCols : kStagedCols;
  for (int64_t col = 0; col < block.cols; col += group) {
    const Block floats{staged, round_up(piece.count, Format::kUnit), block.col + col,
                       least(group, block.cols - col)};
    stage_right(piece, floats);
    if (is_balanced(piece)) balance_right(piece, floats);
    for (int64_t at = 0; at < floats.cols; at += kLanes) {
      store(column_steps + col + at,
            Format::round_columns(floats.address(0, at), piece.count, floats.width_at(at),
                                  block.address(0, col + at)));
    }
  }
}

inline Span shallow_span(const float* rows, int64_t words) {
  return {{reinterpret_cast<const char*>(rows), 4 * kShallowStride}, words};
}

// `multiply(sink)` gives a whole tile's rows, of which those in `place` go to the results.
template <class Multiply>
LORAPASS_INLINE void finish_tile(const Region& place, const Results& results, Multiply multiply) {
  if (place.rows == kTileRows && results.is_direct(place)) {
    return multiply(results.direct_sink(place));
  }
  alignas(kLineBytes) float sums[kTileRows * kTileCols];
  multiply(sink_into(sums));
  results.finish(place, sums);
}

template <class Format>
void multiply_block(const MixedChunk& chunk, const Block& deep, const float* column_steps,
                    const Block& shallow, const Region& region, const Results& results,
                    Scratch<Format>& scratch) {
  const Span span = shallow_span(scratch.shallow, shallow.words);
  const Strips<Format> strips(chunk.deep);
  const int64_t prefetched = ceil_div(kTileRows, ceil_div(deep.cols, kTileCols));
  for (int64_t row = region.row, end = row + region.rows; row < end; row += kTileRows) {
    const int64_t rows = least(kTileRows, end - row);
    const typename Format::Strip& strip = strips.at(row, rows, scratch.strip);
    if (span.words) {
      read_rows<Float32>(chunk.shallow.pieces->term->left, {row, rows, 0, span.words},
                         scratch.shallow, kShallowStride);
    }
    // The next strip arrives a little with each tile.
    const Ahead next = strips.ahead(row + kTileRows, kTileRows);
    Tile<Format> tile{&strip, deep.words, {}, {}, span, {}, next};
    int64_t unfetched = next.count;
    for (int64_t at = 0; at < deep.cols; at += kTileCols, unfetched -= prefetched) {
      const Region place{row, rows, deep.col + at, least(kTileCols, deep.cols - at)};
      tile.panel = deep.address(0, at);
      tile.column_steps = column_steps + at;
      tile.shallow_panel = shallow.address(0, at);
      tile.ahead.count = least(prefetched, unfetched);
      finish_tile(place, results, [&](const Sink& sink) LORAPASS_INLINE_LAMBDA {
        multiply_vectors(ceil_div(place.cols, kLanes), tile, sink);
      });
      tile.ahead.rows.data = tile.ahead.rows.at(prefetched, 0);
    }
  }
}

template <class Format>
void compute(const Product& product, const Region& whole, WorkQueue& queue) {
  auto& scratch = *reinterpret_cast<Scratch<Format>*>(queue.scratch);
  const bool is_one_chunk = MixedChunks<Format>(product).next().shallow.is_last;
  const Partials partials = is_one_chunk ? kNoPartials : kPartials;
  for_each_region(whole, block_cols<Format>(product), partials, [&](const Region& region) {
    MixedChunks<Format> chunks(product);
    MixedChunk chunk;
    do {
      chunk = chunks.next();
      const Block deep{scratch.floats.block, chunk.deep.words, region.col, region.cols};
      const Block shallow{deep.data + deep.words * round_up(region.cols, kLanes),
                          chunk.shallow.words, region.col, region.cols};
      const Results results(product, chunk.shallow, region, scratch.floats.partials);
      pack_block<Float32>(chunk.shallow, shallow);
      if (deep.words) pack_rounded<Format>(chunk.deep, deep, scratch.staged, scratch.column_steps);
      share_rows<Scratch<Format>>(queue, region, [&](const Region& rows, auto& own) {
        if (deep.words) {
          multiply_block(chunk, deep, scratch.column_steps, shallow, rows, results, own);
        } else {
          LORAPASS_PATH::multiply_block<Float32>(chunk.shallow, shallow, rows, results, own.floats);
        }
      });
    } while (!chunk.shallow.is_last);
  });
}

// The microkernel itself, on a tile that stays in L1.
template <class Format>
int64_t spin(int64_t operations) {
  constexpr int64_t kDepth = 8192 / kTileCols, kWords = Format::words_of(kDepth);
  constexpr int64_t kPerTile = 2 * kDepth * kTileRows * kTileCols;
  const typename Format::Strip strip{};
  alignas(kLineBytes) float panel[kWords * kTileCols] = {};
  const Tile<Format> tile{&strip, kWords, panel, panel, {}, panel, {}};
  const Sink sink{reinterpret_cast<char*>(panel), 0, Encoding::kFloat32, 1, nullptr, 0};
  for (int64_t i = 0; i < operations / kPerTile; ++i) multiply_tile<kTileVectors>(tile, sink);
  return operations / kPerTile * kPerTile;
}

}  // namespace lorapass::LORAPASS_PATH::integer
