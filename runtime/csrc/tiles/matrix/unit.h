// A matrix unit computes `TileProduct`s. This one does so on the tile registers; `TorchUnit` is the
// other. A thread may `multiply` between `acquire` and `release`.
#pragma once

#include "tile_product.h"
#include "tiles/vectors.h"

namespace lorapass::LORAPASS_PATH::matrix {

static_assert(kLanes == kTileSide);

// torch loads configurations of its own on the same threads, so none outlives a piece of work.
template <class Unit>
struct Acquired {
  Acquired() { Unit::acquire(); }
  Acquired(const Acquired&) = delete;
  ~Acquired() { Unit::release(); }
};

class TileUnit {
 public:
  static void acquire() {
    static constexpr TileConfig kWholeTiles = {
        1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    configure_tiles(kWholeTiles);
  }

  static void release() { release_tiles(); }
  static void multiply(const TileProduct& product) { multiply_all<false>(product); }
  // Of signed bytes.
  static void multiply_int8(const TileProduct& product) { multiply_all<true>(product); }

 private:
  // Registers 0 to 3 hold a square of sums, by rows.
  static constexpr int kUpper = 4, kLower = 5, kFirst = 6, kSecond = 7;

  template <bool kIsInt8>
  static void multiply_all(const TileProduct& product) {
    for (int64_t row = 0; row < product.rows; row += 2 * kTileSide) {
      for (int64_t col = 0; col < product.cols; col += 2 * kTileSide) {
        const bool is_tall = row + kTileSide < product.rows;
        if (col + kTileSide < product.cols) {
          is_tall ? multiply_square<kIsInt8, true, true>(product, row, col)
                  : multiply_square<kIsInt8, false, true>(product, row, col);
        } else {
          is_tall ? multiply_square<kIsInt8, true, false>(product, row, col)
                  : multiply_square<kIsInt8, false, false>(product, row, col);
        }
      }
    }
  }

  template <bool kIsInt8, int kSums, int kLeft, int kRight>
  LORAPASS_INLINE static void add() {
    kIsInt8 ? add_int8_tiles<kSums, kLeft, kRight>() : add_bfloat16_tiles<kSums, kLeft, kRight>();
  }

  template <int kTile>
  LORAPASS_INLINE static float* sums_of(const TileProduct& product, int64_t row, int64_t col) {
    return product.sums + (row + kTile / 2 * kTileSide) * product.sums_stride + col +
           kTile % 2 * kTileSide;
  }

  template <int kTile>
  LORAPASS_INLINE static void begin(const TileProduct& product, int64_t row, int64_t col) {
    if (!product.accumulate) return zero_tile<kTile>();
    load_tile<kTile>(sums_of<kTile>(product, row, col), 4 * product.sums_stride);
  }

  template <int kTile>
  LORAPASS_INLINE static void end(const TileProduct& product, int64_t row, int64_t col) {
    store_tile<kTile>(sums_of<kTile>(product, row, col), 4 * product.sums_stride);
  }

  // Two tiles by two, or fewer at the edges.
  template <bool kIsInt8, bool kIsTall, bool kIsWide>
  static void multiply_square(const TileProduct& product, int64_t row, int64_t col) {
    const int64_t left_stride = product.left_stride, right_stride = product.right_stride;
    const float *left = product.left + row * left_stride, *right = product.right + col;
    begin<0>(product, row, col);
    if (kIsWide) begin<1>(product, row, col);
    if (kIsTall) begin<2>(product, row, col);
    if (kIsTall && kIsWide) begin<3>(product, row, col);
    for (int64_t words = product.words; words > 0; words -= kTileSide) {
      load_tile<kUpper>(left, 4 * left_stride);
      stream_tile<kFirst>(right, 4 * right_stride);
      add<kIsInt8, 0, kUpper, kFirst>();
      if (kIsWide) {
        stream_tile<kSecond>(right + kTileSide, 4 * right_stride);
        add<kIsInt8, 1, kUpper, kSecond>();
      }
      if (kIsTall) {
        load_tile<kLower>(left + kTileSide * left_stride, 4 * left_stride);
        add<kIsInt8, 2, kLower, kFirst>();
      }
      if (kIsTall && kIsWide) add<kIsInt8, 3, kLower, kSecond>();
      left += kTileSide, right += kTileSide * right_stride;
    }
    end<0>(product, row, col);
    if (kIsWide) end<1>(product, row, col);
    if (kIsTall) end<2>(product, row, col);
    if (kIsTall && kIsWide) end<3>(product, row, col);
  }
};

}  // namespace lorapass::LORAPASS_PATH::matrix
