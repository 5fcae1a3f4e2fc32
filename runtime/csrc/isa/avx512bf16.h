// AVX-512 with bfloat16 dot products.
#pragma once

#include "isa/avx512vnni.h"

#define LORAPASS_HAS_BFLOAT16
// It would never be chosen here, and takes time to compile.
#undef LORAPASS_HAS_INT16

namespace lorapass::LORAPASS_PATH {

inline void store_bfloat16(uint16_t* at, Floats values) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(at), __m256i(_mm512_cvtneps_pbh(values)));
}

// An arithmetic, like `Float32` in `tiles/vectors.h`. Each lane holds two steps of the sum.
struct Bfloat16 {
  using Element = uint16_t;
  static constexpr Encoding kEncoding = Encoding::kBfloat16;
  static constexpr int kPerWord = 2;

  static Floats round(const Floats* values) {
    return Floats(_mm512_cvtne2ps_pbh(values[1], values[0]));
  }

  static Floats dot(Floats a, Floats b, Floats sum) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }

  static void interleave(Floats* rows) {
    constexpr Words lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Words low = lanes | (lanes + 32) << 16, high = low + 0x00100010;
    const __m512i even = __m512i(rows[0]), odd = __m512i(rows[1]);
    rows[0] = Floats(_mm512_permutex2var_epi16(even, __m512i(low), odd));
    rows[1] = Floats(_mm512_permutex2var_epi16(even, __m512i(high), odd));
  }

  // The table holds its values twice, because the permutation reads five bits of each index.
  static CodeTable code_table(const float* values, float scale) {
    const Floats scaled = scale_codes(values, scale);
    return Floats(_mm512_cvtne2ps_pbh(scaled, scaled));
  }

  static Floats decode(CodeTable table, const uint8_t* codes) {
    const Words bytes =
        Words(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(codes))));
    return Floats(_mm512_permutexvar_epi16(__m512i(bytes >> 4 | bytes << 16), __m512i(table)));
  }
};

}  // namespace lorapass::LORAPASS_PATH
