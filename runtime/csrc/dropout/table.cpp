// Draws dropout's bits with MT19937, a block of words at a time, in loops that compilers vectorize,
// and applies them. The build compiles this file once for each path.
#include "dropout/table.h"

#include <cstring>

#include "integers.h"
#include "ops/elements.h"

namespace lorapass::LORAPASS_PATH {

namespace {

constexpr int64_t kMiddleWord = 397;
constexpr int64_t kBlockDraws = kTwisterWords / 2;
constexpr uint32_t kHighBits = (1u << 21) - 1;  // what a draw takes of its first word
static_assert(kBlockDraws % 8 == 0);

// Writes the next block behind the one at `words`.
void twist(uint32_t* words) {
  for (int64_t i = 0; i < kTwisterWords; ++i) {
    const uint32_t joined = (words[i] & 0x80000000) | (words[i + 1] & 0x7FFFFFFF);
    words[i + kTwisterWords] = words[i + kMiddleWord] ^ joined >> 1 ^ (-(joined & 1) & 0x9908B0DF);
  }
}

inline uint32_t tempered(uint32_t word) {
  word ^= word >> 11;
  word ^= word << 7 & 0x9D2C5680;
  word ^= word << 15 & 0xEFC60000;
  return word ^ word >> 18;
}

// Whether each of a block's draws is below the threshold. Their first words nearly always decide.
void compare(const uint32_t* words, uint64_t threshold, uint8_t* __restrict__ is_kept) {
  const auto high = static_cast<int32_t>(threshold >> 32);
  uint32_t has_tie = 0;
  for (int64_t i = 0; i < kBlockDraws; ++i) {
    const auto draw = static_cast<int32_t>(tempered(words[2 * i]) & kHighBits);
    is_kept[i] = draw < high;
    has_tie |= draw == high;
  }
  for (int64_t i = 0; has_tie && i < kBlockDraws; ++i) {
    const uint64_t first = tempered(words[2 * i]) & kHighBits;
    is_kept[i] = (first << 32 | tempered(words[2 * i + 1])) < threshold;
  }
}

void draw_bits(TwisterState& state, uint64_t threshold, int64_t count, uint8_t* bits) {
  uint32_t words[2 * kTwisterWords];
  for (int64_t i = 0; i < kTwisterWords; ++i) words[i] = static_cast<uint32_t>(state.words[i]);
  for (int64_t draws; count; count -= draws) {
    draws = least(count, kBlockDraws);
    twist(words);
    uint8_t is_kept[kBlockDraws];
    compare(words + state.used, threshold, is_kept);
    for (int64_t i = 0; i < draws; i += 8) {
      uint64_t eight;
      std::memcpy(&eight, is_kept + i, sizeof eight);
      *bits++ = static_cast<uint8_t>(eight * 0x0102040810204080 >> 56);
    }
    if ((state.used += 2 * draws) <= kTwisterWords) continue;
    state.used -= kTwisterWords;
    std::memcpy(words, words + kTwisterWords, sizeof words / 2);
  }
  for (int64_t i = 0; i < kTwisterWords; ++i) state.words[i] = words[i];
}

// Moves each row's bits to words of its own, from the last, so that none is overwritten unread.
void spread_rows(uint32_t* words, int64_t rows, int64_t cols) {
  const int64_t row_words = ceil_div(cols, 32);
  for (int64_t row = rows; row--;) {
    for (int64_t word = row_words; word--;) {
      const int64_t first = row * cols + 32 * word, count = least(32, cols - 32 * word);
      const uint64_t pair = words[first / 32] | uint64_t{words[(first + count - 1) / 32]} << 32;
      words[row * row_words + word] = pair >> first % 32 & ((uint64_t{1} << count) - 1);
    }
  }
}

void draw_kept(const DrawCall& call) {
  auto* bits = reinterpret_cast<uint8_t*>(call.kept);
  draw_bits(*call.state, call.threshold, call.rows * call.cols, bits);
  if (call.cols % 32) spread_rows(call.kept, call.rows, call.cols);
}

void drop(const DropCall& call, int64_t first, int64_t end) {
  Words each_bit;
  for (int lane = 0; lane < kLanes; ++lane) each_bit[lane] = 1u << lane;
  const Floats factor = splat(call.factor);
  for (int64_t row = first; row < end; ++row) {
    const uint32_t* const words = call.kept + row * ceil_div(call.x.cols, 32);
    const Row x = row_of(call.x, row), result = row_of(call.result, row);
    for_each_vector(call.x.cols, [&](int64_t col, int64_t count) LORAPASS_INLINE_LAMBDA {
      const Words is_kept = Words((each_bit & words[col >> 5] >> (col & 31)) != 0);
      result.write(col, count, x.read(col, count) * Floats(Words(factor) & is_kept));
    });
  }
}

}  // namespace

extern const DropoutTable dropout_table = {draw_kept, drop};

}  // namespace lorapass::LORAPASS_PATH
