// The exported functions. No exception passes them.
#include "abi.h"

#include <atomic>
#include <new>

#include "engine.h"
#include "linear.h"
#include "team.h"

using namespace lorapass;

namespace {

template <class Operation>
Status run(Operation operation, const LinearCall& call, const Part* parts) {
  const Engine* engine = find_engine(call.path, call.arithmetic);
  if (!engine) return Status::kUnsupportedPath;
  try {
    operation(*engine, call, parts);
  } catch (const std::bad_alloc&) {
    return Status::kOutOfMemory;
  }
  return Status::kOk;
}

}  // namespace

int64_t lorapass_abi_version() { return kAbiVersion; }

int64_t lorapass_is_threaded() { return kIsThreaded; }

int64_t lorapass_can_run(Path path, Arithmetic arithmetic) {
  return find_engine(path, arithmetic) != nullptr;
}

Status lorapass_linear_forward(const LinearCall* call, const Part* parts) {
  return run(linear_forward, *call, parts);
}

Status lorapass_linear_backward(const LinearCall* call, const Part* parts) {
  return run(linear_backward, *call, parts);
}

int64_t lorapass_spin(Path path, Arithmetic arithmetic, int64_t threads, int64_t operations) {
  const Engine* engine = find_engine(path, arithmetic);
  if (!engine) return 0;
  std::atomic<int64_t> done{0};
  run_team(threads, [&](Worker worker) { done += engine->spin(operations / worker.count); });
  return done;
}
