// Cuts a product's inner dimension, which runs through all its terms, into chunks that fit in cache.
#pragma once

#include "product.h"
#include "tiles/vectors.h"

namespace lorapass::LORAPASS_PATH {

constexpr int64_t kMaxChunkWords = 800;
constexpr int kMaxPieces = 8;
// Terms are cut at multiples of this, which keeps vectors within blocks of scales.
constexpr int64_t kCutUnit = 32;

// A range of one term's inner dimension.
struct Piece {
  const Term* term;
  int64_t first;
  int64_t count;
  int64_t words;
};

struct Chunk {
  Piece pieces[kMaxPieces];
  int piece_count;
  int64_t words;
  const Mask* result_mask;  // a term with such a mask shares no chunk
  bool is_first;
  bool is_last;
};

template <class Math>
class Chunks {
 public:
  Chunks(const Product& product, int64_t max_words)
      : term_(product.terms), end_(product.terms + product.term_count) {
    int64_t depth = 0;
    for (const Term* term = term_; term != end_; ++term) {
      if (!term->result_mask) depth += round_up(term->left.matrix.cols, Math::kPerWord);
    }
    const int64_t limit = max_words * Math::kPerWord;
    size_ = depth ? even_piece(depth, limit, kCutUnit) : limit;
  }

  int64_t max_words() const { return size_ / Math::kPerWord; }

  // A product of no depth still has one chunk, so that its output is written.
  Chunk next() {
    Chunk chunk{};
    chunk.is_first = is_first_;
    is_first_ = false;
    while (term_ != end_ && chunk.piece_count < kMaxPieces) {
      if (chunk.piece_count && (chunk.result_mask || term_->result_mask)) break;
      const int64_t left = term_->left.matrix.cols - done_;
      const int64_t room = size_ - chunk.words * Math::kPerWord;
      const int64_t count = left <= room ? left : room / kCutUnit * kCutUnit;
      if (count) {
        const int64_t words = ceil_div(count, Math::kPerWord);
        chunk.pieces[chunk.piece_count++] = {term_, done_, count, words};
        chunk.words += words;
        chunk.result_mask = term_->result_mask;
      }
      done_ += count;
      if (count < left) break;
      ++term_;
      done_ = 0;
    }
    chunk.is_last = term_ == end_;
    return chunk;
  }

 private:
  const Term *term_, *end_;
  int64_t size_, done_ = 0;
  bool is_first_ = true;
};

}  // namespace lorapass::LORAPASS_PATH
