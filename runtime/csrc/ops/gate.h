// `activation(gate) * up`. Each activation is x * sigmoid(z), for an odd polynomial z of x.
#pragma once

#include "ops/elements.h"

namespace lorapass::LORAPASS_PATH {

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

template <class Function, bool kIsBackward>
void gate_rows(const GateCall call, int64_t first, int64_t end) {
  for (int64_t row = first; row < end; ++row) {
    const Row gate = row_of(call.gate, row), up = row_of(call.up, row), grad = row_of(call.grad, row);
    const Row result = row_of(call.result, row), grad_up = row_of(call.grad_up, row);
    for_each_vector(call.gate.cols, [&](int64_t col, int64_t count) LORAPASS_INLINE_LAMBDA {
      const Floats x = gate.read(col, count), z = Function::z(x);
      // The exponential of -|z| cannot overflow.
      const Floats small = two_to_the(Floats(Words(z) | 0x80000000) * kLog2E);
      const Floats upper = 1 / (1 + small), lower = small * upper;
      const Floats sigmoid = z < 0 ? lower : upper;
      if (kIsBackward) {
        const Floats g = grad.read(col, count);
        const Floats slope = multiply_add(lower * upper * x, Function::slope(x), sigmoid);
        result.write(col, count, g * up.read(col, count) * slope);
        grad_up.write(col, count, g * (x * sigmoid));
      } else {
        result.write(col, count, x * sigmoid * up.read(col, count));
      }
    });
  }
}

template <class Function>
void gate_with(const GateCall& call, int64_t first, int64_t end) {
  (call.grad.data ? gate_rows<Function, true> : gate_rows<Function, false>)(call, first, end);
}

inline void gate(const GateCall& call, int64_t first, int64_t end) {
  (call.activation == Activation::kSilu ? gate_with<Silu> : gate_with<TanhGelu>)(call, first, end);
}

}  // namespace lorapass::LORAPASS_PATH
