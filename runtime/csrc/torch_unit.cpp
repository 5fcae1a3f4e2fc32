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
struct Sample {
  static constexpr int kRows = 32, kCols = 48, kWords = 32, kStride = 64;

  static float left_at(int row, int step) { return (5 * row + 3 * step) % 17 - 8; }
  static float right_at(int step, int col) { return (7 * step + 2 * col) % 13 - 6; }

  static float word_of(float even, float odd) {
    uint32_t low, high;
    std::memcpy(&low, &even, 4);
    std::memcpy(&high, &odd, 4);
    const uint32_t bits = low >> 16 | high;
    float word;
    std::memcpy(&word, &bits, 4);
    return word;
  }

  Sample() {
    for (int word = 0; word < kWords; ++word) {
      for (int row = 0; row < kRows; ++row) {
        left[row][word] = word_of(left_at(row, 2 * word), left_at(row, 2 * word + 1));
      }
      for (int col = 0; col < kCols; ++col) {
        right[word][col] = word_of(right_at(2 * word, col), right_at(2 * word + 1, col));
      }
    }
  }

  bool has_product(int times) const {
    for (int row = 0; row < kRows; ++row) {
      for (int col = 0; col < kCols; ++col) {
        float sum = 0;
        for (int step = 0; step < 2 * kWords; ++step) sum += left_at(row, step) * right_at(step, col);
        if (sums[row][col] != times * sum) return false;
      }
    }
    return true;
  }

  alignas(64) float left[kRows][kStride] = {}, right[kWords][kStride] = {}, sums[kRows][kStride] = {};
};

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
  Sample sample;
  TorchUnit::acquire();
  for (const bool accumulate : {false, false, true}) {
    TorchUnit::multiply({Sample::kRows, Sample::kCols, Sample::kWords, sample.left[0],
                         Sample::kStride, sample.right[0], Sample::kStride, sample.sums[0],
                         Sample::kStride, accumulate});
  }
  TorchUnit::release();
  if (has_torch_failed() || !sample.has_product(2)) return TorchVerdict::kWrong;
  return uses_tiles ? TorchVerdict::kOnTiles : TorchVerdict::kWithoutTiles;
}

bool has_torch_failed() { return has_failed && has_failed.exchange(false); }

}  // namespace lorapass
