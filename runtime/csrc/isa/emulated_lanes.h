// The primitives of the AVX-512 paths in plain C++: sixteen lanes, and tiles of four vectors.
#pragma once

#include <cstdint>
#include <cstring>

#define LORAPASS_HAS_BFLOAT16

namespace lorapass::LORAPASS_PATH {

constexpr int kLanes = 16;
constexpr int kTileRows = 6;
constexpr int kTileVectors = 4;

using Floats = float __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));
using Signed = int32_t __attribute__((vector_size(64)));

// Calls keep the build short.
#define EMULATED inline __attribute__((noinline))

template <class Vector, class Function>
Vector by_lane(Function function) {
  Vector result;
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = function(lane);
  return result;
}

EMULATED Floats splat(float value) {
  return by_lane<Floats>([&](int) { return value; });
}

EMULATED Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }

EMULATED Floats add_pair_products(Floats a, Floats b, Floats sum) {
  const auto low = [](Floats words) { return Words(Signed(Words(words) << 16) >> 16); };
  const auto high = [](Floats words) { return Words(Signed(words) >> 16); };
  return Floats(Words(sum) + low(a) * low(b) + high(a) * high(b));
}

EMULATED Floats from_int32(Floats sum) { return __builtin_convertvector(Signed(sum), Floats); }

constexpr bool kHalfSums = false;

EMULATED Floats add_byte_products(Floats a, Floats b, Floats sum) {
  Words total = Words(sum);
  for (int shift = 0; shift < 32; shift += 8) {
    total += (Words(a) >> shift & 255) * Words(Signed(Words(b) << (24 - shift)) >> 24);
  }
  return Floats(total);
}

EMULATED Floats weigh_byte_sums(Floats sum, Floats weights) { return from_int32(sum) * weights; }

EMULATED Floats zip_low(Floats a, Floats b) {
  return by_lane<Floats>([&](int lane) { return (lane % 2 ? b : a)[lane / 2]; });
}

EMULATED Floats zip_high(Floats a, Floats b) {
  return by_lane<Floats>([&](int lane) { return (lane % 2 ? b : a)[(kLanes + lane) / 2]; });
}

EMULATED Words load_halves(const uint16_t* at) {
  return by_lane<Words>([&](int lane) { return at[lane]; });
}

EMULATED void store_halves(uint16_t* at, Words words) {
  for (int lane = 0; lane < kLanes; ++lane) at[lane] = static_cast<uint16_t>(words[lane]);
}

EMULATED Floats load_int8(const int8_t* at) {
  return by_lane<Floats>([&](int lane) { return at[lane]; });
}

EMULATED Floats load_float16(const uint16_t* at) {
  return by_lane<Floats>([&](int lane) {
    const int exponent = at[lane] >> 10 & 31, fraction = at[lane] & 1023;
    const float special = fraction ? __builtin_nanf("") : __builtin_inff();
    const float finite = exponent ? (1024 + fraction) * float(1 << (exponent - 1)) : fraction;
    const float size = exponent == 31 ? special : finite * 0x1p-24f;
    return at[lane] >> 15 ? -size : size;
  });
}

using CodeTable = Floats;

EMULATED CodeTable scale_codes(const float* values, float scale) {
  return by_lane<Floats>([&](int lane) { return values[lane] * scale; });
}

EMULATED Floats look_up(CodeTable table, const uint8_t* codes) {
  return by_lane<Floats>(
      [&](int lane) { return table[codes[lane / 2] >> (lane % 2 ? 0 : 4) & 15]; });
}

EMULATED void store_bfloat16(uint16_t* at, Floats values) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const uint32_t bits = Words(values)[lane];
    at[lane] = values[lane] != values[lane] ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
}

struct Bfloat16 {
  using Element = uint16_t;
  static constexpr Encoding kEncoding = Encoding::kBfloat16;
  static constexpr int kPerWord = 2;

  EMULATED static Floats round(const Floats* values) {
    Floats words;
    store_bfloat16(reinterpret_cast<uint16_t*>(&words), values[0]);
    store_bfloat16(reinterpret_cast<uint16_t*>(&words) + kLanes, values[1]);
    return words;
  }

  EMULATED static Floats dot(Floats a, Floats b, Floats sum) {
    return sum + Floats(Words(a) & 0xFFFF0000) * Floats(Words(b) & 0xFFFF0000) +
           Floats(Words(a) << 16) * Floats(Words(b) << 16);
  }

  EMULATED static void interleave(Floats* rows) {
    const auto* halves = reinterpret_cast<const uint16_t*>(rows);
    const Words low = load_halves(halves) | load_halves(halves + 2 * kLanes) << 16;
    const Words high = load_halves(halves + kLanes) | load_halves(halves + 3 * kLanes) << 16;
    rows[0] = Floats(low);
    rows[1] = Floats(high);
  }

  static CodeTable code_table(const float* values, float scale) {
    return scale_codes(values, scale);
  }

  EMULATED static Floats decode(CodeTable table, const uint8_t* codes) {
    const Floats values[] = {look_up(table, codes), look_up(table, codes + kLanes / 2)};
    return round(values);
  }
};

}  // namespace lorapass::LORAPASS_PATH
