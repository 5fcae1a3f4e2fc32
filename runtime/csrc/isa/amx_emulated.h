// The primitives of `isa/amx.h` in plain C++, so that any CPU can test the code that uses them.
// Where the real instructions would fault, these end the process.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "isa/emulated_lanes.h"
#include "tile_product.h"

#define LORAPASS_HAS_MATRIX_UNIT

namespace lorapass::LORAPASS_PATH {

constexpr int kTileRegisters = 8;

// A thread's registers. Palette 0 means that they are not configured.
struct TileState {
  TileConfig config;
  Words tiles[kTileRegisters][kTileSide];
};
inline thread_local TileState tile_state;

inline void fault_unless(bool is_allowed, const char* fault) {
  if (is_allowed) return;
  std::fprintf(stderr, "lorapass: AMX would fault: %s\n", fault);
  std::abort();
}

struct TileRegister {
  explicit TileRegister(int number) {
    TileState& state = tile_state;
    fault_unless(state.config.palette == 1, "this thread has loaded no tile configuration");
    fault_unless(number < kTileRegisters && state.config.rows[number], "a tile is not configured");
    data = state.tiles[number];
    rows = state.config.rows[number];
    row_bytes = state.config.row_bytes[number];
    fault_unless(row_bytes % 4 == 0, "a tile's rows are not whole words");
  }

  Words* data;
  int rows, row_bytes;
};

EMULATED void configure_tiles(const TileConfig& config) {
  fault_unless(config.palette == 1 && config.start_row == 0, "an unknown palette or first row");
  for (const uint8_t byte : config.reserved) fault_unless(byte == 0, "a reserved byte is set");
  for (int tile = 0; tile < 16; ++tile) {
    const int rows = config.rows[tile], bytes = config.row_bytes[tile];
    const int most_rows = tile < kTileRegisters ? kTileSide : 0;
    fault_unless(rows <= most_rows && bytes <= 4 * most_rows, "a tile is too large");
    fault_unless(!rows == !bytes, "a tile has rows or columns, but not both");
  }
  tile_state = {config, {}};
}

EMULATED void release_tiles() { tile_state.config = {}; }

template <int kTile>
EMULATED void zero_tile() {
  std::memset(TileRegister(kTile).data, 0, kTileSide * sizeof(Words));
}

template <int kTile>
EMULATED void load_tile(const void* at, int64_t stride_bytes) {
  const TileRegister tile(kTile);
  zero_tile<kTile>();
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(tile.data + row, static_cast<const char*>(at) + row * stride_bytes, tile.row_bytes);
  }
}

template <int kTile>
inline void stream_tile(const void* at, int64_t stride_bytes) {
  load_tile<kTile>(at, stride_bytes);
}

template <int kTile>
EMULATED void store_tile(void* at, int64_t stride_bytes) {
  const TileRegister tile(kTile);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(static_cast<char*>(at) + row * stride_bytes, tile.data + row, tile.row_bytes);
  }
}

// Word `w` of a row of `left` meets row `w` of `right`.
struct TileOperands {
  TileOperands(int sums_tile, int left_tile, int right_tile)
      : sums(sums_tile), left(left_tile), right(right_tile) {
    fault_unless(sums_tile != left_tile && sums_tile != right_tile && left_tile != right_tile,
                 "a product names one tile twice");
    fault_unless(sums.rows == left.rows && sums.row_bytes == right.row_bytes &&
                     left.row_bytes == 4 * right.rows,
                 "the shapes of a product's tiles do not fit");
  }

  TileRegister sums, left, right;
};

// Subnormals count as zero, in factors and in sums.
inline Floats flushed(Words bits) { return Floats(bits & -(((bits & 0x7F800000) + 0x7F800000) >> 31)); }

EMULATED void add_bfloat16_products(const TileOperands& tiles) {
  Floats evens[kTileSide], odds[kTileSide];
  for (int word = 0; word < tiles.right.rows; ++word) {
    evens[word] = flushed(tiles.right.data[word] << 16);
    odds[word] = flushed(tiles.right.data[word] & 0xFFFF0000);
  }
  for (int row = 0; row < tiles.sums.rows; ++row) {
    const Words left = tiles.left.data[row];
    const Floats even = flushed(left << 16), odd = flushed(left & 0xFFFF0000);
    Floats sum{};
    for (int word = 0; word < tiles.right.rows; ++word) {
      sum += even[word] * evens[word] + odd[word] * odds[word];
    }
    tiles.sums.data[row] = Words(flushed(Words(Floats(tiles.sums.data[row]) + sum)));
  }
}

// All bytes are signed. fp32 holds a sum of 16 products exactly.
EMULATED void add_int8_products(const TileOperands& tiles) {
  const auto bytes_of = [](Words words, int byte) {
    return __builtin_convertvector(Signed(words << (24 - 8 * byte)) >> 24, Floats);
  };
  for (int byte = 0; byte < 4; ++byte) {
    Floats right[kTileSide];
    for (int word = 0; word < tiles.right.rows; ++word) {
      right[word] = bytes_of(tiles.right.data[word], byte);
    }
    for (int row = 0; row < tiles.sums.rows; ++row) {
      const Floats left = bytes_of(tiles.left.data[row], byte);
      Floats sum{};
      for (int word = 0; word < tiles.right.rows; ++word) sum += left[word] * right[word];
      tiles.sums.data[row] += Words(__builtin_convertvector(sum, Signed));
    }
  }
}

template <int kSums, int kLeft, int kRight>
inline void add_bfloat16_tiles() {
  add_bfloat16_products({kSums, kLeft, kRight});
}

template <int kSums, int kLeft, int kRight>
inline void add_int8_tiles() {
  add_int8_products({kSums, kLeft, kRight});
}

}  // namespace lorapass::LORAPASS_PATH
