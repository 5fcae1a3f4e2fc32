// AVX-512 F, BW, DQ and VL. Integers take one instruction to multiply and one to add, as in AVX2.
// Each pair is one statement: compilers would start many products early, and spill them.
#pragma once

#include "isa/avx512_common.h"

// int16 only matches fp32 here. That pays where it halves the traffic, which attention has little of.
#define LORAPASS_ATTENDS_WITHOUT_INT16

namespace lorapass::LORAPASS_PATH {

inline Floats add_pair_products(Floats a, Floats b, Floats sum) {
  Floats products;
  __asm__("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
  return sum;
}

constexpr bool kHalfSums = true;

inline Floats add_byte_products(Floats a, Floats b, Floats sum) {
  Floats products;
  __asm__("vpmaddubsw %3, %2, %1\n vpaddw %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
  return sum;
}

inline Floats weigh_byte_sums(Floats sum, Floats weights) {
  return from_int32(Floats(_mm512_madd_epi16(__m512i(sum), __m512i(weights))));
}

}  // namespace lorapass::LORAPASS_PATH
