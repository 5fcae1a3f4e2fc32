// The C interface of the library. `kernels/abi.py` mirrors it: change both, and the version.
// Every field is 8 bytes wide, so that no struct has padding. Strides count elements.
#pragma once

#include <cstdint>

#define LORAPASS_EXPORT extern "C" __attribute__((visibility("default")))

namespace lorapass {

constexpr int64_t kAbiVersion = 2;

enum class Status : int64_t { kOk, kOutOfMemory, kUnsupportedPath };
enum class Path : int64_t { kAvx512Bf16, kAvx512, kAvx2, kPortable };
enum class Encoding : int64_t { kFloat32, kBfloat16, kFloat16, kNibbles, kInt8 };
enum class Arithmetic : int64_t { kFloat32, kBfloat16, kInt16 };

// The layout of a quantized weight: see `formats.py`.
struct Quantization {
  int64_t block_shift;  // log2 of the block size
  int64_t scales_offset;
  int64_t nested_offset;
  int64_t nested_count;
  int64_t scales_per_row;     // shards only
  const int64_t* row_starts;  // shards only
  const float* code_table;    // 4-bit only
  const float* scale_table;   // double quantization only
};

// Rows are contiguous. A matrix that is left out is all zeros.
struct Matrix {
  void* data;
  int64_t rows;
  int64_t cols;
  int64_t stride;
  Encoding encoding;
  const Quantization* quantization;
};

// See `masks.py`. A threshold of 0 keeps everything.
struct Mask {
  uint64_t threshold;
  uint64_t key;
  int64_t first_token;
  int64_t first_feature;
  double kept_factor;
};

// One linear, in the terms of `kernels/interface.py`.
struct Part {
  Matrix weight;
  int64_t weight_is_transposed;  // stored as [in, out]
  Matrix output;                 // y in forward, g in backward
  const float* bias;
  int64_t rank;  // 0 without an adapter
  float* a;
  float* b;
  float* projection;
  float* grad_a;
  float* grad_b;
  double scale;
  Mask mask;
};

struct LinearCall {
  Path path;
  Arithmetic arithmetic;
  int64_t threads;
  int64_t accumulate;
  int64_t part_count;
  Matrix x;
  Matrix grad_x;
};

}  // namespace lorapass

LORAPASS_EXPORT int64_t lorapass_abi_version();
LORAPASS_EXPORT int64_t lorapass_is_threaded();
LORAPASS_EXPORT int64_t lorapass_can_run(lorapass::Path path, lorapass::Arithmetic arithmetic);
LORAPASS_EXPORT lorapass::Status lorapass_linear_forward(const lorapass::LinearCall* call,
                                                         const lorapass::Part* parts);
LORAPASS_EXPORT lorapass::Status lorapass_linear_backward(const lorapass::LinearCall* call,
                                                          const lorapass::Part* parts);
// Does about `operations` of arithmetic in registers, to measure the peak. Returns the exact count.
LORAPASS_EXPORT int64_t lorapass_spin(lorapass::Path path, lorapass::Arithmetic arithmetic,
                                      int64_t threads, int64_t operations);
