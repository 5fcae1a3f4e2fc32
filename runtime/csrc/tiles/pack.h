// Decodes a chunk of the right operands into a block: panels of `kTileCols` columns, each a
// contiguous `[words, columns]` matrix. The last panel is only as many vectors wide as it needs.
#pragma once

#include "tiles/chunks.h"
#include "tiles/rows.h"

namespace lorapass::LORAPASS_PATH {

constexpr int64_t kMaxBlockCols = 1024;
// Operands pass through buffers that are small enough to stay in L1.
constexpr int64_t kStagedRows = 4;    // of a whole block's width
constexpr int64_t kStagedWords = 320;  // of each row that is to be transposed
constexpr int64_t kPrefetchRows = 16;

struct Block {
  float* data;
  int64_t words;
  int64_t col;
  int64_t cols;

  // The arguments count columns from the block's first.
  int64_t width_at(int64_t at) const {
    return least(kTileCols, round_up(cols, kLanes) - at / kTileCols * kTileCols);
  }
  float* address(int64_t word, int64_t at) const {
    return data + at / kTileCols * kTileCols * words + word * width_at(at) + at % kTileCols;
  }
};

// Writes one word of every panel, from the first `count` of the `kPerWord` rows that it holds.
template <class Math>
LORAPASS_INLINE void pack_word(const Rows& rows, int64_t count, const Block& block, int64_t word) {
  constexpr int kPerWord = Math::kPerWord;
  const auto pack_panel = [&](int64_t col, int64_t width) LORAPASS_INLINE_LAMBDA {
    float* target = block.data + col * block.words + word * width;
    LORAPASS_UNROLL
    for (int at = 0; at < kTileCols; at += kPerVector<Math>) {
      if (at >= width) break;
      Floats vectors[kPerWord];
      LORAPASS_UNROLL
      for (int i = 0; i < kPerWord; ++i) {
        vectors[i] = i < count ? load(rows.at(i, 0) + (col + at) * (4 / kPerWord)) : Floats{};
      }
      Math::interleave(vectors);
      LORAPASS_UNROLL
      for (int i = 0; i < kPerWord; ++i) {
        if (at + i * kLanes < width) store(target + at + i * kLanes, vectors[i]);
      }
    }
  };
  int64_t col = 0;
  for (; col + kTileCols <= block.cols; col += kTileCols) pack_panel(col, kTileCols);
  if (col < block.cols) pack_panel(col, block.width_at(col));
}

// For an operand stored as `[depth, cols]`.
template <class Math>
void pack_straight(const Piece& piece, const Block block, int64_t word) {
  constexpr int64_t kStride = kMaxBlockCols / Math::kPerWord + kLanes;
  alignas(kLineBytes) float buffer[kStagedRows * kStride];
  const Operand& right = piece.term->right;
  for (int64_t done = 0; done < piece.count; done += kStagedRows) {
    const int64_t row = piece.first + done, count = least(kStagedRows, piece.count - done);
    prefetch_rows(right.matrix, {row + kPrefetchRows, count, block.col, block.cols});
    const Rows rows = view_rows<Math>(right, {row, count, block.col, block.cols}, buffer, kStride);
    for (int64_t i = 0; i < count; i += Math::kPerWord) {
      pack_word<Math>({rows.at(i, 0), rows.stride_bytes}, count - i, block, word++);
    }
  }
}

// Transposes at most one square of words. Rows that are missing become columns of zeros.
LORAPASS_INLINE void pack_square(const Rows& rows, int64_t count, int64_t words, float* target,
                                 int64_t width) {
  Floats square[kLanes];
  LORAPASS_UNROLL
  for (int i = 0; i < kLanes; ++i) square[i] = i < count ? load(rows.at(i, 0)) : Floats{};
  transpose_square(square);
  LORAPASS_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i < words) store(target + i * width, square[i]);
  }
}

// For an operand stored as `[cols, depth]`.
template <class Math>
void pack_transposed(const Piece& piece, const Block block, int64_t first_word) {
  constexpr int64_t kPerWord = Math::kPerWord, kStride = kStagedWords + kLanes;
  alignas(kLineBytes) float buffer[kLanes * kStride];
  const Operand& right = piece.term->right;
  for (int64_t at = 0; at < block.cols; at += kLanes) {
    const int64_t width = block.width_at(at), count = least(kLanes, block.cols - at);
    for (int64_t done = 0; done < piece.words; done += kStagedWords) {
      const int64_t words = least(kStagedWords, piece.words - done);
      const Region region{block.col + at, count, piece.first + done * kPerWord,
                          least(words * kPerWord, piece.count - done * kPerWord)};
      prefetch_rows(right.matrix, {region.row + kPrefetchRows, count, region.col, region.cols});
      const Rows rows = view_rows<Math>(right, region, buffer, kStride);
      float* target = block.address(first_word + done, at);
      for (int64_t word = 0; word < words; word += kLanes, target += kLanes * width) {
        const Rows corner{rows.at(0, word), rows.stride_bytes};
        if (count == kLanes && word + kLanes <= words) {
          pack_square(corner, kLanes, kLanes, target, width);
        } else {
          pack_square(corner, count, words - word, target, width);
        }
      }
    }
  }
}

template <class Math>
void pack_block(const Chunk& chunk, const Block& block) {
  int64_t word = 0;
  for (int i = 0; i < chunk.piece_count; ++i) {
    const Piece& piece = chunk.pieces[i];
    if (piece.term->right_is_transposed) {
      pack_transposed<Math>(piece, block, word);
    } else {
      pack_straight<Math>(piece, block, word);
    }
    word += piece.words;
  }
}

}  // namespace lorapass::LORAPASS_PATH
