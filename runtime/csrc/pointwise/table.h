// The ops that work row by row, compiled for one instruction set.
#pragma once

#include "launch.h"
#include "pointwise/abi.h"

namespace lorapass {

struct PointwiseTable {
  RowFunction<NormCall> rms_norm;
  RowFunction<GateCall> gate;
  RowFunction<RotaryCall> rotary;  // a row is one token
  RowFunction<ScanCall> scan_logits;
  RowFunction<QuantizeCall> quantize;  // a row is one block
  int64_t (*formula_scratch)(const FormulaCall&);  // in floats, for each thread
  void (*formula)(const FormulaCall&, int64_t first_row, int64_t end, float* scratch);
};

}  // namespace lorapass
