// `activation(gate) * up`. Each activation is x * sigmoid(z), for a polynomial z of the sign of x.
#pragma once

#include "ops/functions.h"
#include "pointwise/abi.h"

namespace lorapass::LORAPASS_PATH {

// A row goes in stretches, each through two short loops. One long chain would fill the scheduler.
constexpr int64_t kGateStretch = 256;

template <class Function, bool kIsBackward>
void gate_rows(const GateCall call, int64_t first, int64_t end) {
  Floats inputs[kGateStretch / kLanes], exponentials[kGateStretch / kLanes];
  for (int64_t row = first; row < end; ++row) {
    for (int64_t start = 0; start < call.gate.cols; start += kGateStretch) {
      const auto in = [&](const Matrix& matrix) { return row_of(matrix, row, start); };
      const Row gate = in(call.gate), up = in(call.up), result = in(call.result);
      const Row grad = kIsBackward ? in(call.grad) : Row{};
      const Row grad_up = kIsBackward ? in(call.grad_up) : Row{};
      const int64_t cols = least(kGateStretch, call.gate.cols - start);
      for_each_vector(cols, [&](int64_t col, int64_t count) LORAPASS_INLINE_LAMBDA {
        const Floats x = inputs[col / kLanes] = gate.read(col, count);
        exponentials[col / kLanes] = two_to_the(minus_magnitude(Function::z(x)) * kLog2E);
      });
      for_each_vector(cols, [&](int64_t col, int64_t count) LORAPASS_INLINE_LAMBDA {
        const Sloped swish = swish_from<Function>(inputs[col / kLanes], exponentials[col / kLanes]);
        if (kIsBackward) {
          const Floats g = grad.read(col, count);
          result.write(col, count, g * up.read(col, count) * swish.slope);
          grad_up.write(col, count, g * swish.value);
        } else {
          result.write(col, count, swish.value * up.read(col, count));
        }
      });
    }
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
