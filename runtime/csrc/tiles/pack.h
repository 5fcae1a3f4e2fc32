// Decodes a chunk of the right operands into a block: panels of `kTileCols` columns, each a
// contiguous `[words, columns]` matrix. The last panel is only as many vectors wide as it needs.
#pragma once

#include "tiles/chunks.h"
#include "tiles/rows.h"

namespace lorapass::LORAPASS_PATH {

constexpr int64_t kMaxBlockCols = 1024;
// Rows of this many words are decoded before they are transposed: few enough to stay in L1.
constexpr int64_t kStagedWords = 192;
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

// For an operand stored as `[depth, cols]`.
template <class Math>
void pack_straight(const Piece& piece, const Block block, int64_t first_word) {
  constexpr int kPerWord = Math::kPerWord;
  alignas(kLineBytes) static constexpr float zeros[kMaxBlockCols] = {};
  alignas(kLineBytes) float buffers[kPerWord][kMaxBlockCols + 2 * kLanes];
  const Operand right = piece.term->right;
  for (int64_t word = 0; word < piece.words; ++word) {
    const float* rows[kPerWord];
    LORAPASS_UNROLL
    for (int i = 0; i < kPerWord; ++i) {
      const int64_t step = word * kPerWord + i, row = piece.first + step;
      prefetch_row(right.matrix, row + kPrefetchRows, block.col, block.cols);
      rows[i] = step < piece.count ? view_row<Math>(right, row, block.col, block.cols, buffers[i])
                                   : zeros;
    }
    for (int64_t panel = 0; panel < block.cols; panel += kTileCols) {
      const int64_t width = block.width_at(panel);
      float* target = block.address(first_word + word, panel);
      LORAPASS_UNROLL
      for (int at = 0; at < kTileCols; at += kPerVector<Math>) {
        if (at >= width) break;
        Floats vectors[kPerWord];
        LORAPASS_UNROLL
        for (int i = 0; i < kPerWord; ++i) vectors[i] = load(rows[i] + (panel + at) / kPerWord);
        Math::interleave(vectors);
        LORAPASS_UNROLL
        for (int i = 0; i < kPerWord; ++i) {
          if (at + i * kLanes < width) store(target + at + i * kLanes, vectors[i]);
        }
      }
    }
  }
}

// For an operand stored as `[cols, depth]`.
template <class Math>
void pack_transposed(const Piece& piece, const Block block, int64_t first_word) {
  constexpr int kPerWord = Math::kPerWord;
  alignas(kLineBytes) static constexpr float zeros[kStagedWords] = {};
  alignas(kLineBytes) float buffers[kLanes][kStagedWords + kLanes];
  const Operand right = piece.term->right;
  for (int64_t at = 0; at < block.cols; at += kLanes) {
    const int64_t width = block.width_at(at);
    for (int64_t staged = 0; staged < piece.words; staged += kStagedWords) {
      const int64_t words = least(kStagedWords, piece.words - staged);
      const int64_t first = piece.first + staged * kPerWord;
      const int64_t count = least(words * kPerWord, piece.count - staged * kPerWord);
      const float* rows[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        const int64_t row = block.col + at + i;
        prefetch_row(right.matrix, row + kLanes, first, count);
        rows[i] = at + i < block.cols ? view_row<Math>(right, row, first, count, buffers[i]) : zeros;
      }
      float* target = block.address(first_word + staged, at);
      for (int64_t word = 0; word < words; word += kLanes) {
        Floats square[kLanes];
        LORAPASS_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = load(rows[i] + word);
        transpose_square(square);
        LORAPASS_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (word + i < words) store(target + (word + i) * width, square[i]);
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
