// A strip is one tile's rows of the left operands, over one chunk.
#pragma once

#include "tiles/chunks.h"
#include "tiles/rows.h"

namespace lorapass::LORAPASS_PATH {

// Room for every piece to end in a vector of padding. An odd number of cache lines, so that the
// rows fall into different sets.
constexpr int64_t kStripStride = ((kMaxChunkWords / 16 + kMaxPieces + 2) | 1) * 16;

// One piece's `[rows, words]` matrix.
struct Span {
  Rows rows;
  int64_t words;
};

struct Strip {
  Span spans[kMaxPieces];
  int span_count;
};

// See `view_rows` for `unit`.
template <class Math>
LORAPASS_INLINE void read_strip(const Chunk& chunk, int64_t row, int64_t rows, int64_t unit,
                                float* buffer, Strip& strip) {
  strip.span_count = chunk.piece_count;
  for (int i = 0; i < chunk.piece_count; ++i) {
    const Piece& piece = chunk.pieces[i];
    const Region region{row, rows, piece.first, piece.count};
    strip.spans[i].rows = view_rows<Math>(piece.term->left, region, buffer, kStripStride, unit);
    strip.spans[i].words = piece.words;
    buffer += round_up(piece.words, kLanes);
  }
}

}  // namespace lorapass::LORAPASS_PATH
