// AVX2 with FMA and F16C: eight lanes, sixteen registers.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace lorapass::LORAPASS_PATH {

constexpr int kLanes = 8;
constexpr int kTileRows = 6;
constexpr int kTileVectors = 2;

using Floats = float __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));

inline Floats splat(float value) { return _mm256_set1_ps(value); }
inline Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

inline Floats zip_low(Floats a, Floats b) {
  return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x20);
}

inline Floats zip_high(Floats a, Floats b) {
  return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x31);
}

inline Words load_halves(const uint16_t* at) {
  return Words(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at))));
}

inline void store_halves(uint16_t* at, Words words) {
  const __m128i low = _mm256_castsi256_si128(__m256i(words));
  const __m128i high = _mm256_extracti128_si256(__m256i(words), 1);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(at), _mm_packus_epi32(low, high));
}

inline Floats load_int8(const int8_t* at) {
  const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(at));
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
}

inline Floats load_float16(const uint16_t* at) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at)));
}

// The 16 values that the 4-bit codes of one block stand for.
struct CodeTable {
  Floats low, high;
};

inline CodeTable scale_codes(const float* values, float scale) {
  return {_mm256_loadu_ps(values) * scale, _mm256_loadu_ps(values + kLanes) * scale};
}

inline Floats look_up(const CodeTable& table, const uint8_t* codes) {
  uint32_t packed;
  std::memcpy(&packed, codes, sizeof packed);
  const Words index = (Words{} + packed) >> Words{4, 0, 12, 8, 20, 16, 28, 24};
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table.low, __m256i(index)),
                          _mm256_permutevar8x32_ps(table.high, __m256i(index)),
                          __m256(index << 28));
}

}  // namespace lorapass::LORAPASS_PATH
