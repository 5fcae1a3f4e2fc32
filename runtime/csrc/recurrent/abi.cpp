// The exported functions of `recurrent/abi.h`. No exception passes them.
#include "recurrent/abi.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <vector>

#include "launch.h"
#include "paths.h"
#include "recurrent/table.h"
#include "scratch.h"

namespace lorapass {

LORAPASS_DEFINE_FINDER(find_recurrent_table, RecurrentTable, recurrent_table)

namespace {

// Threads take the tasks one by one, those of the longest sequence first.
template <class Call>
void run_tasks(const RecurrentKernel<Call>& kernel, const Call& call, int64_t blocks,
               int64_t elements_per_token) {
  const Sequences& sequences = call.sequences;
  if (!sequences.count || !blocks) return;
  const auto length = [&](int64_t at) {
    return sequences.ranges[at].end - sequences.ranges[at].first;
  };
  std::vector<int64_t> order(sequences.count);
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return length(a) > length(b); });
  const int64_t tasks = sequences.count * blocks, longest = length(order[0]);
  const int64_t elements = sequences.count * longest * elements_per_token;
  const int64_t threads =
      least(least(sequences.launch.threads, tasks), 1 + elements / kElementsPerThread);
  const int64_t bytes = kernel.scratch_bytes(call, longest);
  char* const scratch = reserve_scratch(threads * bytes);
  std::atomic<int64_t> next{0};
  run_team(threads, [&](Worker worker) {
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
      kernel.run(call, {order[task / blocks], task % blocks}, scratch + worker.index * bytes);
    }
  });
}

template <class Call>
Status run_recurrent(RecurrentKernel<Call> RecurrentTable::*kernel, const Call& call,
                     int64_t heads_or_channels, int64_t elements_per_token) {
  const auto all_tasks = [&](const RecurrentTable& table) {
    run_tasks(table.*kernel, call, ceil_div(heads_or_channels, call.block), elements_per_token);
  };
  return run(all_tasks, find_recurrent_table(call.sequences.launch.path));
}

}  // namespace
}  // namespace lorapass

using namespace lorapass;

Status lorapass_causal_conv(const ConvCall* call) {
  return run_recurrent(&RecurrentTable::conv, *call, call->x.cols, call->x.cols * call->taps);
}

Status lorapass_matrix_scan(const MatrixScanCall* call) {
  return run_recurrent(&RecurrentTable::matrix_scan, *call, call->heads,
                       call->value.cols * call->key_width);
}

Status lorapass_selective_scan(const SelectiveScanCall* call) {
  return run_recurrent(&RecurrentTable::selective_scan, *call, call->x.cols,
                       call->x.cols * call->key.cols);
}
