// AVX2 with FMA and F16C: eight lanes, sixteen registers.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#define LORAPASS_HAS_INT16
#define LORAPASS_HAS_INT8
#define LORAPASS_HAS_TILE_LOOPS
#define LORAPASS_HAS_STRASSEN

namespace lorapass::LORAPASS_PATH {

constexpr int kLanes = 8;
constexpr int kTileRows = 6;
constexpr int kTileVectors = 2;

using Floats = float __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));

inline Floats splat(float value) { return _mm256_set1_ps(value); }
inline Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

// Each int32 of `sum` gains two products of int16.
inline Floats add_pair_products(Floats a, Floats b, Floats sum) {
  return Floats(_mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(__m256i(a), __m256i(b))));
}

using Shorts = int16_t __attribute__((vector_size(32)));

inline Shorts add_saturated(Shorts a, Shorts b) {
  return Shorts(_mm256_adds_epi16(__m256i(a), __m256i(b)));
}

inline Shorts subtract_saturated(Shorts a, Shorts b) {
  return Shorts(_mm256_subs_epi16(__m256i(a), __m256i(b)));
}

inline Floats from_int32(Floats sum) { return _mm256_cvtepi32_ps(__m256i(sum)); }

constexpr bool kHalfSums = true;

// Each int16 of `sum` gains two products of an unsigned byte of `a` and a signed one of `b`.
inline Floats add_byte_products(Floats a, Floats b, Floats sum) {
  return Floats(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(a), __m256i(b))));
}

inline Floats weigh_byte_sums(Floats sum, Floats weights) {
  return from_int32(add_pair_products(sum, weights, Floats{}));
}

// Pair products over a whole tile, for an even number of words above 0. The loop needs all sixteen
// registers, and compilers spill in it. With `kIsFar` the panel comes from beyond L2, and the
// `next` strip is fetched on the way.
template <int kStrideBytes, bool kIsFar = false>
inline void sum_pair_tile(const void* left, const float* panel, int64_t words,
                          Floats (&sums)[kTileRows][kTileVectors], const void* next = nullptr) {
#define LORAPASS_ROW(row, first, second)                               \
  "vpbroadcastd 4*\\word+" #row "*%c[stride](%[left]), %%ymm14\n"      \
  "vpmaddwd %%ymm12, %%ymm14, %%ymm15\n"                               \
  "vpmaddwd %%ymm13, %%ymm14, %%ymm14\n"                               \
  "vpaddd %%ymm14, %" #second ", %" #second "\n"                       \
  "vpaddd %%ymm15, %" #first ", %" #first "\n"
  __asm__(".irp sum, %0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11\n"
          "vpxor \\sum, \\sum, \\sum\n"
          ".endr\n"
          ".p2align 5\n"
          "1:\n"
          ".irp word, 0, 1\n"
          "vmovups 64*\\word(%[panel]), %%ymm12\n"
          "vmovups 64*\\word+32(%[panel]), %%ymm13\n"
          "prefetcht0 64*\\word+%c[ahead](%[panel])\n"
          LORAPASS_ROW(0, 0, 1) LORAPASS_ROW(1, 2, 3) LORAPASS_ROW(2, 4, 5)
          LORAPASS_ROW(3, 6, 7) LORAPASS_ROW(4, 8, 9) LORAPASS_ROW(5, 10, 11)
          ".endr\n"
          ".if %c[is_far]\n"
          "prefetcht0 (%[next])\n"
          "add $64, %[next]\n"
          ".endif\n"
          "add $8, %[left]\n"
          "add $128, %[panel]\n"
          "sub $2, %[words]\n"
          "jg 1b"
          : "=x"(sums[0][0]), "=x"(sums[0][1]), "=x"(sums[1][0]), "=x"(sums[1][1]),
            "=x"(sums[2][0]), "=x"(sums[2][1]), "=x"(sums[3][0]), "=x"(sums[3][1]),
            "=x"(sums[4][0]), "=x"(sums[4][1]), "=x"(sums[5][0]), "=x"(sums[5][1]),
            [left] "+r"(left), [panel] "+r"(panel), [words] "+r"(words), [next] "+r"(next)
          : [stride] "i"(kStrideBytes), [is_far] "i"(+kIsFar), [ahead] "i"(kIsFar ? 2048 : 512)
          : "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
#undef LORAPASS_ROW
}

// Byte products over a whole tile, for one group or more: see `tiles/integer/int8.h`.
template <int kStrideBytes>
inline void sum_byte_tile(const void* left, const float* steps, const float* panel, int64_t groups,
                          Floats (&totals)[kTileRows][kTileVectors],
                          Floats (&sums)[kTileRows][kTileVectors]) {
#define LORAPASS_ROW(row, first, second)                          \
  "vpbroadcastd 4*\\word+" #row "*%c[stride](%[left]), %%ymm14\n" \
  "vpmaddubsw %%ymm12, %%ymm14, %%ymm15\n"                        \
  "vpmaddubsw %%ymm13, %%ymm14, %%ymm14\n"                        \
  "vpaddw %%ymm14, %" #second ", %" #second "\n"                  \
  "vpaddw %%ymm15, %" #first ", %" #first "\n"
#define LORAPASS_WEIGH(sum, weights)                              \
  "vpmaddwd %%ymm" #weights ", %" #sum ", %" #sum "\n"            \
  "vcvtdq2ps %" #sum ", %" #sum "\n"                              \
  "vfmadd213ps 32*" #sum "(%[totals]), %%ymm14, %" #sum "\n"      \
  "vmovaps %" #sum ", 32*" #sum "(%[totals])\n"
#define LORAPASS_END(row, first, second)                          \
  "vbroadcastss 4*" #row "(%[steps]), %%ymm14\n"                  \
  LORAPASS_WEIGH(first, 12) LORAPASS_WEIGH(second, 13)
  __asm__(".p2align 5\n"
          "1:\n"
          "vmovups (%[panel]), %0\n"
          "vmovups 32(%[panel]), %1\n"
          ".irp sum, %2, %4, %6, %8, %10\n"
          "vmovaps %0, \\sum\n"
          ".endr\n"
          ".irp sum, %3, %5, %7, %9, %11\n"
          "vmovaps %1, \\sum\n"
          ".endr\n"
          ".irp word, 0, 1, 2, 3, 4, 5, 6, 7\n"
          "vmovups 64*\\word+64(%[panel]), %%ymm12\n"
          "vmovups 64*\\word+96(%[panel]), %%ymm13\n"
          "prefetcht0 64*\\word+576(%[panel])\n"
          LORAPASS_ROW(0, 0, 1) LORAPASS_ROW(1, 2, 3) LORAPASS_ROW(2, 4, 5)
          LORAPASS_ROW(3, 6, 7) LORAPASS_ROW(4, 8, 9) LORAPASS_ROW(5, 10, 11)
          ".endr\n"
          "prefetcht0 1088(%[panel])\n"
          "prefetcht0 1152(%[panel])\n"
          "vmovups 576(%[panel]), %%ymm12\n"
          "vmovups 608(%[panel]), %%ymm13\n"
          LORAPASS_END(0, 0, 1) LORAPASS_END(1, 2, 3) LORAPASS_END(2, 4, 5)
          LORAPASS_END(3, 6, 7) LORAPASS_END(4, 8, 9) LORAPASS_END(5, 10, 11)
          "add $32, %[left]\n"
          "add $24, %[steps]\n"
          "add $640, %[panel]\n"
          "dec %[groups]\n"
          "jg 1b"
          : "=x"(sums[0][0]), "=x"(sums[0][1]), "=x"(sums[1][0]), "=x"(sums[1][1]),
            "=x"(sums[2][0]), "=x"(sums[2][1]), "=x"(sums[3][0]), "=x"(sums[3][1]),
            "=x"(sums[4][0]), "=x"(sums[4][1]), "=x"(sums[5][0]), "=x"(sums[5][1]),
            [left] "+&r"(left), [steps] "+&r"(steps), [panel] "+&r"(panel), [groups] "+&r"(groups)
          : [totals] "r"(totals), [stride] "i"(kStrideBytes)
          : "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
#undef LORAPASS_END
#undef LORAPASS_WEIGH
#undef LORAPASS_ROW
}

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
