// The C interface of the ops that work row by row, which `kernels/cpu/operations.py` and
// `kernels/cpu/formulas.py` mirror.
#pragma once

#include "../abi.h"

namespace lorapass {

// With a `grad`, `result` is the gradient of `x`.
struct NormCall {
  Launch launch;
  double epsilon;
  const float* weight;  // may be null
  Matrix x, grad, result;
};

enum class Activation : int64_t { kSilu, kTanhGelu };

// With a `grad`, `result` is the gradient of `gate`.
struct GateCall {
  Launch launch;
  Activation activation;
  Matrix gate, up, grad, result, grad_up;
};

struct RotaryCall {
  Launch launch;
  int64_t batch, heads, tokens, width;
  int64_t start, pairs;  // of the features that turn. The others are copied.
  int64_t reads_interleaved, writes_interleaved;
  int64_t table_width;  // `pairs`, or twice that and in the result's order
  int64_t is_backward;
  Heads x, cos, sin, result;
};

// A tensor of a formula's shape. With `Encoding::kInt8` it is boolean.
struct FormulaTensor {
  void* data;
  int64_t strides[4];
  Encoding encoding;
};

enum class Operation : int64_t {
  kLoad,
  kStore,
  kConstant,
  kAffine,
  kAdd,
  kSubtract,
  kMultiply,
  kMinimum,
  kLess,
  kSelect,
  kNorm,
  kNormGradient,
  kClamp,
  kLeakyRelu,
  kSigmoid,
  kTanh,
  kExpm1,
  kSilu,
  kGelu,
  kTanhGelu,
  kSoftplus
};

// `result`, `slope` and `inputs` are registers. Those that it writes are not among its inputs.
struct FormulaStep {
  Operation operation;
  int64_t result;
  int64_t slope;  // for a function's derivative, or negative
  int64_t inputs[3];
  int64_t integer;  // the tensor of a load or a store, or the size of a norm's groups
  double constants[2];
};

struct FormulaCall {
  Launch launch;
  int64_t shape[4];
  int64_t group_size;  // it divides that of each norm, and is 0 if there is none
  int64_t registers;
  int64_t instruction_count;
  const FormulaStep* instructions;
  const FormulaTensor* tensors;
};

struct ScanCall {
  Launch launch;
  Matrix logits;
  const int64_t* labels;
  int64_t first_class;
  float *peaks, *others, *label_logits, *decays;
};

struct QuantizeCall {
  Launch launch;
  const void* values;
  Encoding encoding;
  int64_t count;
  int64_t block_size;
  const float* bounds;   // the 15 midpoints between the sorted values of the codes
  const int64_t* order;  // the codes, by value
  uint8_t* codes;
  float* scales;
};

}  // namespace lorapass

LORAPASS_EXPORT lorapass::Status lorapass_rms_norm(const lorapass::NormCall* call);
LORAPASS_EXPORT lorapass::Status lorapass_gate(const lorapass::GateCall* call);
LORAPASS_EXPORT lorapass::Status lorapass_rotary(const lorapass::RotaryCall* call);
LORAPASS_EXPORT lorapass::Status lorapass_formula(const lorapass::FormulaCall* call);
LORAPASS_EXPORT lorapass::Status lorapass_scan_logits(const lorapass::ScanCall* call);
LORAPASS_EXPORT lorapass::Status lorapass_quantize(const lorapass::QuantizeCall* call);
