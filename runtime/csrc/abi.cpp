// The exported functions. No exception passes them.
#include "abi.h"

#include <atomic>
#include <new>

#include "attention.h"
#include "engine.h"
#include "integers.h"
#include "linear.h"
#include "operations.h"
#include "processor.h"
#include "team.h"
#include "torch_unit.h"

using namespace lorapass;

namespace {

// Waking a thread for fewer elements costs more than it saves.
constexpr int64_t kElementsPerThread = 16 << 10;

template <class Function, class Table, class... Arguments>
Status run(Function function, const Table* table, const Arguments&... arguments) {
  if (!table) return Status::kUnsupportedPath;
  try {
    function(*table, arguments...);
  } catch (const std::bad_alloc&) {
    return Status::kOutOfMemory;
  }
  return has_torch_failed() ? Status::kTorchFailed : Status::kOk;
}

template <class Call>
Status run_rows(RowFunction<Call> Operations::*function, const Call& call, int64_t rows,
                int64_t cols) {
  const Operations* operations = find_operations(call.launch.path);
  if (!operations) return Status::kUnsupportedPath;
  const int64_t threads = least(call.launch.threads, 1 + rows * cols / kElementsPerThread);
  run_team(threads, [&](Worker worker) {
    (operations->*function)(call, rows * worker.index / worker.count,
                            rows * (worker.index + 1) / worker.count);
  });
  return Status::kOk;
}

}  // namespace

int64_t lorapass_abi_version() { return kAbiVersion; }

int64_t lorapass_is_threaded() { return kIsThreaded; }

Feature lorapass_processor(char* vendor) {
  write_vendor(vendor);
  return best_feature();
}

int64_t lorapass_request_tiles() { return request_tiles(); }

void lorapass_connect_torch(const TorchFunctions* functions) { connect_torch(*functions); }

TorchVerdict lorapass_try_torch() { return try_torch(); }

int64_t lorapass_can_run(Path path, Arithmetic arithmetic) {
  return find_engine(path, arithmetic) != nullptr;
}

Status lorapass_linear_forward(const LinearCall* call, const Part* parts) {
  return run(linear_forward, find_engine(call->path, call->arithmetic), *call, parts);
}

Status lorapass_linear_backward(const LinearCall* call, const Part* parts) {
  const Engine* for_grad_x = find_engine(call->path, call->grad_x_arithmetic);
  if (!for_grad_x) return Status::kUnsupportedPath;
  return run(linear_backward, find_engine(call->path, call->arithmetic), *for_grad_x, *call, parts);
}

int64_t lorapass_spin(Path path, Arithmetic arithmetic, int64_t threads, int64_t operations) {
  const Engine* engine = find_engine(path, arithmetic);
  if (!engine) return 0;
  std::atomic<int64_t> done{0};
  run_team(threads, [&](Worker worker) { done += engine->spin(operations / worker.count); });
  return done;
}

Status lorapass_attention_forward(const AttentionCall* call) {
  return run(attention_forward, find_operations(call->launch.path), *call);
}

Status lorapass_attention_backward(const AttentionCall* call) {
  return run(attention_backward, find_operations(call->launch.path), *call);
}

int64_t lorapass_find_ranges(const uint8_t* mask, int64_t rows, int64_t keys, KeyRange* ranges) {
  return find_ranges(mask, rows, keys, ranges);
}

Status lorapass_rms_norm(const NormCall* call) {
  return run_rows(&Operations::rms_norm, *call, call->x.rows, call->x.cols);
}

Status lorapass_gate(const GateCall* call) {
  return run_rows(&Operations::gate, *call, call->gate.rows, call->gate.cols);
}

Status lorapass_rotary(const RotaryCall* call) {
  return run_rows(&Operations::rotary, *call, call->batch * call->tokens,
                  call->heads * call->width);
}

Status lorapass_scan_logits(const ScanCall* call) {
  return run_rows(&Operations::scan_logits, *call, call->logits.rows, call->logits.cols);
}

Status lorapass_quantize(const QuantizeCall* call) {
  const int64_t blocks = ceil_div(call->count, call->block_size);
  return run_rows(&Operations::quantize, *call, blocks, call->block_size);
}
