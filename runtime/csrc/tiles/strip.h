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
  const char* data;
  int64_t stride_bytes;
  int64_t words;
};

struct Strip {
  Span spans[kMaxPieces];
  int span_count;
};

// Rows stay in place if they need no conversion and are whole multiples of `unit` elements.
// Otherwise they go to `buffer`, with zeros up to a whole vector.
template <class Math>
LORAPASS_INLINE void read_strip(const Chunk& chunk, int64_t row, int64_t rows, int64_t unit,
                                float* buffer, Strip& strip) {
  strip.span_count = chunk.piece_count;
  for (int i = 0; i < chunk.piece_count; ++i) {
    const Piece& piece = chunk.pieces[i];
    const Operand& left = piece.term->left;
    if (needs_no_conversion<Math>(left) && piece.count % unit == 0) {
      strip.spans[i] = {address_of(left.matrix, row, piece.first),
                        left.matrix.stride * element_bytes(Math::kEncoding), piece.words};
      continue;
    }
    for (int64_t r = 0; r < rows; ++r) {
      auto* target = reinterpret_cast<typename Math::Element*>(buffer + r * kStripStride);
      read_row<Math>(left, row + r, piece.first, piece.count, target);
    }
    strip.spans[i] = {reinterpret_cast<char*>(buffer), kStripStride * 4, piece.words};
    buffer += round_up(piece.words, kLanes);
  }
}

}  // namespace lorapass::LORAPASS_PATH
