// Attention's code, compiled for one instruction set.
#pragma once

#include "attention/abi.h"
#include "integers.h"

namespace lorapass {

// Consecutive queries of one row, which share their keys with no other query.
struct Sequence {
  int64_t row;
  int64_t first_query, queries;
  int64_t first_key, keys;  // from the first that a query sees to the last
  KeyRange owned;           // those, and the unseen keys whose gradients it sets to zero
};

// One key head of one sequence, and every `slices`-th block of its queries from block `slice` on.
struct AttentionTask : Sequence {
  int64_t key_head;
  int64_t slice;
  int64_t slices;
};

// In floats.
struct AttentionSizes {
  int64_t scratch;    // for each thread
  int64_t key_grads;  // one task's share of the gradients of keys and values
};

struct AttentionTable {
  AttentionSizes (*attention_sizes)(const AttentionCall&, int64_t keys);
  void (*attention_forward)(const AttentionCall&, const AttentionTask&, float* scratch);
  void (*attention_backward)(const AttentionCall&, const AttentionTask&, float* scratch,
                             float* key_grads);
  // Sums the shares of all slices, which lie one after another, and writes this slice of the keys.
  void (*write_key_grads)(const AttentionCall&, const AttentionTask&, float* key_grads);
};

// The keys that a query sees, within those that exist. It is static for the reason in `integers.h`.
static inline KeyRange range_of(const AttentionCall& call, int64_t row, int64_t query) {
  KeyRange range{0, call.is_causal ? query + 1 : call.keys};
  if (call.ranges) range = call.ranges[row * call.ranges_stride + query];
  return {least(most(range.first, 0), call.keys), most(least(range.end, call.keys), 0)};
}

}  // namespace lorapass
