// NEON with int8 dot products: four lanes, thirty-two registers.
#pragma once

#include <arm_neon.h>

#include <cstdint>
#include <cstring>

#define LORAPASS_HAS_INT8
#define LORAPASS_HAS_SIGNED_BYTES
#define LORAPASS_HAS_WORD_FACTORS

namespace lorapass::LORAPASS_PATH {

constexpr int kLanes = 4;
constexpr int kTileRows = 6;
constexpr int kTileVectors = 4;

using Floats = float __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));

inline Floats splat(float value) { return vdupq_n_f32(value); }
inline Floats multiply_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }

// Products can take one lane for a whole factor. Given intrinsics, compilers first copy it to the
// other lanes, on the units that multiply.
struct WordFactor {
  float word;
};

inline WordFactor word_factor(float word) { return {word}; }

inline Floats multiply_add(WordFactor a, Floats b, Floats sum) {
  __asm__("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum) : "w"(b), "w"(a.word));
  return sum;
}

inline Floats from_int32(Floats sum) { return vcvtq_f32_s32(int32x4_t(sum)); }

constexpr bool kHalfSums = false;

// Each int32 of `sum` gains four products of signed bytes.
inline Floats add_byte_products(Floats a, Floats b, Floats sum) {
  return Floats(vdotq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(b)));
}

inline Floats add_byte_products(WordFactor a, Floats b, Floats sum) {
  __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(b), "w"(a.word));
  return sum;
}

inline Floats weigh_byte_sums(Floats sum, Floats weights) { return from_int32(sum) * weights; }

inline Floats zip_low(Floats a, Floats b) { return vzip1q_f32(a, b); }
inline Floats zip_high(Floats a, Floats b) { return vzip2q_f32(a, b); }

inline Words load_halves(const uint16_t* at) { return vmovl_u16(vld1_u16(at)); }
inline void store_halves(uint16_t* at, Words words) { vst1_u16(at, vmovn_u32(words)); }

// Reads one `Packed`. Each byte of `order` names the byte that goes there, or is 0xFF for a zero.
template <class Packed>
inline Words spread_bytes(const void* at, Words order) {
  typedef Packed Copies __attribute__((vector_size(16)));
  Packed packed;
  std::memcpy(&packed, at, sizeof packed);
  return Words(vqtbl1q_u8(uint8x16_t(Copies{} + packed), uint8x16_t(order)));
}

// Each byte goes to the top of its lane, and the conversion scales it back.
inline Floats load_int8(const int8_t* at) {
  const Words order = {0x00FFFFFF, 0x01FFFFFF, 0x02FFFFFF, 0x03FFFFFF};
  return vcvtq_n_f32_s32(int32x4_t(spread_bytes<uint32_t>(at, order)), 24);
}

inline Floats load_float16(const uint16_t* at) { return vcvt_f32_f16(float16x4_t(vld1_u16(at))); }

// The 16 values that the 4-bit codes of one block stand for.
using CodeTable = uint8x16x4_t;

inline CodeTable scale_codes(const float* values, float scale) {
  const auto scaled = [&](int v) { return uint8x16_t(vld1q_f32(values + v * kLanes) * scale); };
  return {{scaled(0), scaled(1), scaled(2), scaled(3)}};
}

// A table is indexed by bytes: the one at `4 code + b` is byte `b` of a value.
inline Floats look_up(const CodeTable& table, const uint8_t* codes) {
  const Words bytes = spread_bytes<uint16_t>(codes, Words{0, 0, 0x01010101, 0x01010101});
  const Words starts = vshlq_u32(bytes, int32x4_t{-2, 2, -2, 2});
  return Floats(vqtbl4q_u8(table, uint8x16_t((starts & 0x3C3C3C3C) | 0x03020100)));
}

}  // namespace lorapass::LORAPASS_PATH
