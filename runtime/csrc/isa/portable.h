// Four lanes in the compiler's own vectors, which become NEON, SSE2 or scalar code.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace lorapass::LORAPASS_PATH {

constexpr int kLanes = 4;
constexpr int kTileRows = 6;
#ifdef __aarch64__
constexpr int kTileVectors = 4;
#else
constexpr int kTileVectors = 2;
#endif

using Floats = float __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));

inline Floats splat(float value) { return Floats{value, value, value, value}; }

inline Floats multiply_add(Floats a, Floats b, Floats sum) {
#ifdef __aarch64__
  return vfmaq_f32(sum, a, b);
#else
  return a * b + sum;
#endif
}

inline Floats zip_low(Floats a, Floats b) { return Floats{a[0], b[0], a[1], b[1]}; }
inline Floats zip_high(Floats a, Floats b) { return Floats{a[2], b[2], a[3], b[3]}; }

inline Words load_halves(const uint16_t* at) { return Words{at[0], at[1], at[2], at[3]}; }

inline void store_halves(uint16_t* at, Words words) {
  for (int lane = 0; lane < kLanes; ++lane) at[lane] = static_cast<uint16_t>(words[lane]);
}

inline Floats load_int8(const int8_t* at) {
  return Floats{float(at[0]), float(at[1]), float(at[2]), float(at[3])};
}

inline Floats load_float16(const uint16_t* at) {
  const Words half = load_halves(at), magnitude = half & 0x7FFF;
  // Subnormals go through integers, so that a flush-to-zero mode cannot erase them.
  const Words subnormal = Words(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Words is_subnormal = Words(magnitude < 0x0400), is_special = Words(magnitude >= 0x7C00);
  const Words normal = ((magnitude << 13) + ((127 - 15) << 23)) | (is_special & 0x7F800000);
  return Floats((subnormal & is_subnormal) | (normal & ~is_subnormal) | (half & 0x8000) << 16);
}

// The 16 values that the 4-bit codes of one block stand for.
struct CodeTable {
  const float* values;
  float scale;
};

inline CodeTable scale_codes(const float* values, float scale) { return {values, scale}; }

inline Floats look_up(const CodeTable& table, const uint8_t* codes) {
  const float* values = table.values;
  const int first = codes[0], second = codes[1];
  return Floats{values[first >> 4], values[first & 15], values[second >> 4], values[second & 15]} *
         table.scale;
}

}  // namespace lorapass::LORAPASS_PATH
