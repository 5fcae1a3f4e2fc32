#include "torch_unit.h"

#include <atomic>
#include <cstring>
#include <vector>

namespace lorapass {
namespace {

constexpr int8_t kTorchBfloat16 = 15;

TorchFunctions torch{};
std::atomic<bool> has_failed{false};
// torch takes a right factor as words only where it multiplies on tiles.
thread_local bool uses_tiles = false;

// The right factor as a plain `[2 words, cols]` matrix.
const uint16_t* unpaired(const TileProduct& product) {
  thread_local std::vector<uint16_t> plain;
  plain.resize(2 * product.words * product.cols);
  for (int64_t step = 0; step < 2 * product.words; ++step) {
    const auto* pairs =
        reinterpret_cast<const uint16_t*>(product.right + step / 2 * product.right_stride);
    uint16_t* row = plain.data() + step * product.cols;
    for (int64_t col = 0; col < product.cols; ++col) row[col] = pairs[2 * col + step % 2];
  }
  return plain.data();
}

// Small integers, whose products and sums are exact.
int left_at(int64_t row, int64_t step) { return (5 * row + 3 * step) % 17 - 8; }
int right_at(int64_t step, int64_t col) { return (7 * step + 2 * col) % 13 - 6; }

float word_of(float even, float odd) {
  uint32_t low, high;
  std::memcpy(&low, &even, 4);
  std::memcpy(&high, &odd, 4);
  const uint32_t bits = low >> 16 | high;
  float word;
  std::memcpy(&word, &bits, 4);
  return word;
}

// Writes a product over old values, then adds it to itself. No matrix is contiguous.
bool multiplies_right(int64_t rows, int64_t cols, int64_t words) {
  const int64_t left_stride = words + kTileSide, stride = cols + kTileSide;
  std::vector<float> left(rows * left_stride), right(words * stride), sums(rows * stride, 1);
  for (int64_t word = 0; word < words; ++word) {
    for (int64_t row = 0; row < rows; ++row) {
      left[row * left_stride + word] = word_of(left_at(row, 2 * word), left_at(row, 2 * word + 1));
    }
    for (int64_t col = 0; col < cols; ++col) {
      right[word * stride + col] = word_of(right_at(2 * word, col), right_at(2 * word + 1, col));
    }
  }
  TorchUnit::acquire();
  for (const bool accumulate : {false, true}) {
    TorchUnit::multiply({rows, cols, words, left.data(), left_stride, right.data(), stride,
                         sums.data(), stride, accumulate});
  }
  TorchUnit::release();
  if (has_torch_failed()) return false;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) {
      int sum = 0;
      for (int64_t step = 0; step < 2 * words; ++step) sum += left_at(row, step) * right_at(step, col);
      if (sums[row * stride + col] != 2 * sum) return false;
    }
  }
  return true;
}

}  // namespace

// torch remembers which tile configuration it loaded last. A release makes it load one again.
void TorchUnit::acquire() {
  uses_tiles = torch.could_pack(kTorchBfloat16);
  release();
}

void TorchUnit::release() {
  if (uses_tiles) torch.brgemm_release(true);
}

void TorchUnit::multiply(const TileProduct& product) {
  try {
    const void* right = uses_tiles ? static_cast<const void*>(product.right) : unpaired(product);
    torch.brgemm(product.rows, product.cols, 2 * product.words, 2 * product.left_stride,
                 uses_tiles ? product.right_stride : product.cols, product.sums_stride,
                 product.accumulate, product.left, right, product.sums, uses_tiles);
  } catch (...) {  // Nothing may be thrown out of a team.
    has_failed = true;
  }
}

void connect_torch(const TorchFunctions& functions) { torch = functions; }

bool is_torch_connected() { return torch.brgemm != nullptr; }

TorchVerdict try_torch() {
  // The smallest block, one at a ragged edge, one of a linear and one of attention.
  const bool is_right = multiplies_right(16, 16, 16) && multiplies_right(32, 48, 48) &&
                        multiplies_right(32, 64, 304) && multiplies_right(96, 64, 32);
  if (!is_right) return TorchVerdict::kWrong;
  return uses_tiles ? TorchVerdict::kOnTiles : TorchVerdict::kWithoutTiles;
}

bool has_torch_failed() { return has_failed && has_failed.exchange(false); }

}  // namespace lorapass
