// AVX-512 with integer dot products.
#pragma once

#include "isa/avx512_common.h"

namespace lorapass::LORAPASS_PATH {

// Each int32 of `sum` gains two products of int16.
inline Floats add_pair_products(Floats a, Floats b, Floats sum) {
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

constexpr bool kHalfSums = false;

// Each int32 of `sum` gains four products of an unsigned byte of `a` and a signed one of `b`.
inline Floats add_byte_products(Floats a, Floats b, Floats sum) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

inline Floats weigh_byte_sums(Floats sum, Floats weights) { return from_int32(sum) * weights; }

}  // namespace lorapass::LORAPASS_PATH
