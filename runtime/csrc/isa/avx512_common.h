// What the AVX-512 paths share: sixteen lanes, thirty-two registers.
#pragma once

// GCC 12 warns about its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>

#define LORAPASS_HAS_INT16
#define LORAPASS_HAS_INT8

namespace lorapass::LORAPASS_PATH {

constexpr int kLanes = 16;
constexpr int kTileRows = 6;
constexpr int kTileVectors = 4;

using Floats = float __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));

inline Floats splat(float value) { return _mm512_set1_ps(value); }
inline Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }

// With the intrinsic, GCC keeps a second copy of each sum through the loop before it, and spills.
inline Floats from_int32(Floats sum) {
  __asm__("vcvtdq2ps %0, %0" : "+v"(sum));
  return sum;
}

constexpr Words kZipOrder = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};

inline Floats zip_low(Floats a, Floats b) {
  return _mm512_permutex2var_ps(a, __m512i(kZipOrder), b);
}

inline Floats zip_high(Floats a, Floats b) {
  return _mm512_permutex2var_ps(a, __m512i(kZipOrder + 8), b);
}

inline Words load_halves(const uint16_t* at) {
  return Words(_mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(at))));
}

inline void store_halves(uint16_t* at, Words words) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(at), _mm512_cvtepi32_epi16(__m512i(words)));
}

inline Floats load_int8(const int8_t* at) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(at));
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes));
}

inline Floats load_float16(const uint16_t* at) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(at)));
}

// The 16 values that the 4-bit codes of one block stand for.
using CodeTable = Floats;

inline CodeTable scale_codes(const float* values, float scale) {
  return _mm512_loadu_ps(values) * scale;
}

inline Floats look_up(CodeTable table, const uint8_t* codes) {
  const __m512i bytes =
      _mm512_cvtepu8_epi64(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(codes)));
  // The permutation reads only the low four bits of each lane.
  const __m512i index = _mm512_srli_epi64(bytes, 4) | _mm512_slli_epi64(bytes, 32);
  return _mm512_permutexvar_ps(index, table);
}

}  // namespace lorapass::LORAPASS_PATH
