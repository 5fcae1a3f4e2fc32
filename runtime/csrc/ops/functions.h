// Functions of one element, each with its derivative.
#pragma once

#include "ops/elements.h"

namespace lorapass::LORAPASS_PATH {

struct Sloped {
  Floats value, slope;
};

LORAPASS_INLINE Floats minus_magnitude(Floats x) { return Floats(Words(x) | 0x80000000); }

// The coefficients start with that of the highest power.
template <int kCount>
LORAPASS_INLINE Floats polynomial(Floats x, const float (&coefficients)[kCount]) {
  Floats sum = splat(coefficients[0]);
  LORAPASS_UNROLL
  for (int i = 1; i < kCount; ++i) sum = multiply_add(sum, x, splat(coefficients[i]));
  return sum;
}

// The polynomials z of the activations x * sigmoid(z).
struct Silu {
  static Floats z(Floats x) { return x; }
  static Floats slope(Floats) { return splat(1); }
};

struct TanhGelu {
  static constexpr float kLinear = 1.5957691216057308f;  // 2 sqrt(2 / pi)
  static constexpr float kCubic = 0.044715f * kLinear;

  static Floats z(Floats x) { return x * multiply_add(x * x, splat(kCubic), splat(kLinear)); }
  static Floats slope(Floats x) { return multiply_add(x * x, splat(3 * kCubic), splat(kLinear)); }
};

// The sigmoid of a z that has the sign of `x`, from exp(-|z|), which cannot overflow.
LORAPASS_INLINE Sloped sigmoid_from(Floats x, Floats small) {
  const Floats upper = 1 / (1 + small), lower = small * upper;
  return {x < 0 ? lower : upper, lower * upper};
}

// max(x, 0) + log(1 + exp(-|x|)), with the logarithm as the series of 2 atanh(z).
LORAPASS_INLINE Sloped softplus_from(Floats x, Floats small) {
  constexpr float kSeries[] = {2.f / 13, 2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2};
  const Floats z = small / (2 + small);
  const Floats value = multiply_add(z, polynomial(z * z, kSeries), larger(x, Floats{}));
  return {value, sigmoid_from(x, small).value};
}

template <class Polynomial>
LORAPASS_INLINE Sloped swish_from(Floats x, Floats small) {
  const Sloped sigmoid = sigmoid_from(x, small);
  return {x * sigmoid.value, multiply_add(sigmoid.slope * x, Polynomial::slope(x), sigmoid.value)};
}

// x times the normal distribution's share below x, from exp(-x^2 / 2). The share beyond |x| is that
// times a function of t, to which the coefficients were fitted within 2e-7 of its value.
LORAPASS_INLINE Sloped gelu_from(Floats x, Floats bell) {
  constexpr float kTail[] = {0.0374221653f, -0.164470717f, 0.218872085f, -0.0652240515f,
                             0.134691864f,  0.0980423167f, 0.12105719f,  0.119609199f};
  constexpr float kDensity = 0.3989422804014327f;  // 1 / sqrt(2 pi)
  const Floats t = 1 / multiply_add(magnitude(x), splat(0.3f), splat(1));
  const Floats beyond = polynomial(t, kTail) * (t * bell), below = x < 0 ? beyond : 1 - beyond;
  return {x * below, multiply_add(x * kDensity, bell, below)};
}

// exp(x) - 1, by its series where the difference would cancel. `two_to_the` gives `bounded`.
LORAPASS_INLINE Sloped expm1_from(Floats x, Floats bounded) {
  const Floats exponential = x > 88 ? splat(kInfinity) : bounded;
  constexpr float kSeries[] = {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1};
  return {magnitude(x) < 0.4f ? x * polynomial(x, kSeries) : exponential - 1, exponential};
}

// From exp(-2 |x|).
LORAPASS_INLINE Sloped tanh_from(Floats x, Floats small) {
  const Floats inverse = 1 / (1 + small);
  const Floats size = magnitude(expm1_from(2 * minus_magnitude(x), small).value) * inverse;
  return {Floats(Words(size) | (Words(x) & 0x80000000)), 4 * small * inverse * inverse};
}

}  // namespace lorapass::LORAPASS_PATH
