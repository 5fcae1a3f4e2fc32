// The exported function of `decoding/abi.h`, and the loop in which a team replays instructions.
#include "decoding/abi.h"

#include "decoding/table.h"
#include "launch.h"
#include "paths.h"
#include "scratch.h"

namespace lorapass {

LORAPASS_DEFINE_FINDER(find_decoding_table, DecodingTable, decoding_table)

namespace {

void replay(const DecodingTable& table, Frame frame) {
  const StepCall& call = frame.call;
  bool was_row_by_row = true;
  for (int64_t i = 0; i < call.stretch_count; ++i) {
    const Stretch& stretch = call.stretches[i];
    frame.slots = call.slots + stretch.first_slot;
    for (int64_t at = 0; at < stretch.bytes;) {
      const auto& instruction = *reinterpret_cast<const Instruction*>(stretch.instructions + at);
      const bool row_by_row = is_row_by_row(instruction, call.rows, frame.worker.count);
      if (!(row_by_row && was_row_by_row)) wait_for_team();
      table.run(instruction, frame);
      was_row_by_row = row_by_row;
      at += instruction.bytes;
    }
  }
}

void run_step(const DecodingTable& table, const StepCall& call) {
  const int64_t widest = round_up(call.widest, kCacheWidthUnit);
  // Inputs; or queries, results and scores.
  const int64_t for_linears = kInputsAtOnce * round_up(widest, kInputUnit);
  const int64_t for_attention = kHeadsAtOnce * (2 * widest + call.capacity + kLineFloats);
  const int64_t own = round_up(most(for_linears, for_attention), kLineFloats);
  const int64_t shared = round_up(kInputsAtOnce * call.projections, kLineFloats);
  auto* scratch =
      reinterpret_cast<float*>(reserve_scratch(4 * (shared + call.launch.threads * own)));
  run_team(call.launch.threads, [&](Worker worker) {
    replay(table, {call, nullptr, worker, scratch + shared + worker.index * own, scratch});
  });
}

}  // namespace
}  // namespace lorapass

using namespace lorapass;

Status lorapass_run_step(const StepCall* call) {
  return run(run_step, find_decoding_table(call->launch.path), *call);
}
