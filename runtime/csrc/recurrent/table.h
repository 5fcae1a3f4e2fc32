// The recurrent ops, compiled for one instruction set.
#pragma once

#include "recurrent/abi.h"

namespace lorapass {

// One sequence, and one block of its heads or channels.
struct RecurrentTask {
  int64_t sequence;
  int64_t block;
};

template <class Call>
struct RecurrentKernel {
  // What a task needs for a sequence of so many tokens: a multiple of a cache line.
  int64_t (*scratch_bytes)(const Call& call, int64_t tokens);
  void (*run)(const Call& call, const RecurrentTask& task, char* scratch);
};

struct RecurrentTable {
  RecurrentKernel<ConvCall> conv;
  RecurrentKernel<MatrixScanCall> matrix_scan;
  RecurrentKernel<SelectiveScanCall> selective_scan;
};

}  // namespace lorapass
