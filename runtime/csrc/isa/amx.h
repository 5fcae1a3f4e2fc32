// AVX-512 with bfloat16, and the AMX instructions. `isa/amx_emulated.h` says what each does.
//
// They are written out because GCC's intrinsics do not tell it which memory they touch.
#pragma once

#include "isa/avx512bf16.h"
#include "tile_product.h"

#define LORAPASS_HAS_MATRIX_UNIT

namespace lorapass::LORAPASS_PATH {

inline void configure_tiles(const TileConfig& config) {
  __asm__ volatile("ldtilecfg %0" : : "m"(config) : "memory");
}

inline void release_tiles() { __asm__ volatile("tilerelease" : : : "memory"); }

template <int kTile>
inline void zero_tile() {
  __asm__ volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
inline void load_tile(const void* at, int64_t stride_bytes) {
  __asm__ volatile("tileloadd (%0,%1,1), %%tmm%c2"
                   :
                   : "r"(at), "r"(stride_bytes), "i"(kTile)
                   : "memory");
}

// For data that should not push the other factor out of L1.
template <int kTile>
inline void stream_tile(const void* at, int64_t stride_bytes) {
  __asm__ volatile("tileloaddt1 (%0,%1,1), %%tmm%c2"
                   :
                   : "r"(at), "r"(stride_bytes), "i"(kTile)
                   : "memory");
}

template <int kTile>
inline void store_tile(void* at, int64_t stride_bytes) {
  __asm__ volatile("tilestored %%tmm%c2, (%0,%1,1)"
                   :
                   : "r"(at), "r"(stride_bytes), "i"(kTile)
                   : "memory");
}

template <int kSums, int kLeft, int kRight>
inline void add_bfloat16_tiles() {
  __asm__ volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

template <int kSums, int kLeft, int kRight>
inline void add_int8_tiles() {
  __asm__ volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

}  // namespace lorapass::LORAPASS_PATH
