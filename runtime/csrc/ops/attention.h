// Attention with a running softmax, which never holds more than one block of scores. With queries
// scaled so that exponentials are in base 2:
//
//     S = K Q^T      P = 2^(S - log_sum)      O^T = V^T P
//     dS = P * (V dO^T - sum(O * dO))      dV = P dO      dK = dS Q      dQ^T = K^T dS
#pragma once

#include "ops/attention_blocks.h"

namespace lorapass::LORAPASS_PATH {

struct AttentionScratch {
  AttentionScratch(Arena& arena, const AttentionCall& call)
      : query(arena, call.key_width),
        grad_query(arena, call.key_width),
        output(arena, call.value_width),
        scores(arena.take(kBlockKeys, kBlockQueries)),
        grad_scores(arena.take(kBlockKeys, kBlockQueries)),
        inputs(arena, call) {}

  void score(const QueryBlock& block, int64_t key, int64_t keys) const {
    multiply_small(keys, block.lanes,
                   {scores, straight(inputs.keys.from(key)), query.lanes, query.width, false});
    block.hide(scores, key, keys);
  }

  BothWays query, grad_query;
  BothWays output;  // in backward, its gradient
  Dense scores, grad_scores;
  KeysAndValues inputs;
};

inline AttentionSizes attention_sizes(const AttentionCall& call) {
  Arena scratch(nullptr), key_grads(nullptr);
  AttentionScratch{scratch, call};
  KeysAndValues{key_grads, call};
  return {scratch.used, key_grads.used};
}

// Turns one vector of queries' scores into weights under the new peak. Returns how much the
// earlier weights shrink.
LORAPASS_INLINE Floats advance_softmax(float* scores, int64_t keys, Floats& peak, Floats& sum) {
  float* const end = scores + keys * kBlockQueries;
  Floats top = peak, added{};
  for (float* at = scores; at < end; at += kBlockQueries) top = larger(load(at), top);
  for (float* at = scores; at < end; at += kBlockQueries) {
    const Floats weights = two_to_the(load(at) - top);
    store(at, weights);
    added += weights;
  }
  const Floats decay = two_to_the(peak - top);
  peak = top;
  sum = multiply_add(sum, decay, added);
  return decay;
}

inline void attention_forward(const AttentionCall& call, const AttentionTask& task, float* memory) {
  Arena arena(memory);
  const AttentionScratch scratch(arena, call);
  const BothWays& output = scratch.output;
  scratch.inputs.read(call, task);
  for_each_query_block(call, task, [&](const QueryBlock& block) {
    Floats peaks[kBlockQueries / kLanes], sums[kBlockQueries / kLanes] = {};
    for (Floats& peak : peaks) peak = splat(-__FLT_MAX__);
    block.read(call.query, call.scale * kLog2E, scratch.query);
    clear(output.lanes, output.rows.stride);
    block.for_each_key_block([&](int64_t key, int64_t keys) {
      scratch.score(block, key, keys);
      for (int64_t at = 0; at < block.lanes; at += kLanes) {
        const Floats decay =
            advance_softmax(scratch.scores.at(0, at), keys, peaks[at / kLanes], sums[at / kLanes]);
        float* sum = output.lanes.at(0, at);
        for (int64_t d = output.width; d; --d, sum += kBlockQueries) store(sum, load(sum) * decay);
      }
      multiply_small(
          output.width, block.lanes,
          {output.lanes, transposed(scratch.inputs.values.from(key)), scratch.scores, keys, true});
    });
    float factors[kBlockQueries];
    for (int64_t i = 0; i < block.count; ++i) {
      // A query with no keys gives zeros, and gets no gradient.
      const float sum = sums[i / kLanes][i % kLanes], peak = peaks[i / kLanes][i % kLanes];
      factors[i] = sum == 0 ? 0 : 1 / sum;
      block.log_sums[i] = sum == 0 ? kInfinity : peak + __builtin_log2f(sum);
    }
    block.write(output, factors, call.output);
  });
}

inline float dot_row(const Row row, int64_t width, const float* other) {
  Floats sum{};
  for_each_vector(width, [&](int64_t col, int64_t count) LORAPASS_INLINE_LAMBDA {
    sum = multiply_add(row.read(col, count), load(other + col), sum);
  });
  return sum_of_lanes(sum);
}

// For one vector of queries: S becomes P, and `V dO^T` becomes dS.
LORAPASS_INLINE void differentiate_softmax(float* scores, float* grads, int64_t keys,
                                           Floats log_sum, Floats mean_grad) {
  for (; keys; --keys, scores += kBlockQueries, grads += kBlockQueries) {
    const Floats weights = two_to_the(load(scores) - log_sum);
    store(scores, weights);
    store(grads, weights * (load(grads) - mean_grad));
  }
}

inline void attention_backward(const AttentionCall& call, const AttentionTask& task, float* memory,
                               float* key_grads) {
  Arena arena(memory), grads_arena(key_grads);
  const AttentionScratch scratch(arena, call);
  const KeysAndValues grads(grads_arena, call), &inputs = scratch.inputs;
  const BothWays &query = scratch.query, &grad_query = scratch.grad_query, &grad = scratch.output;
  const Dense &weights = scratch.scores, &grad_scores = scratch.grad_scores;
  inputs.read(call, task);
  clear(grads.keys, call.keys);
  clear(grads.values, call.keys);
  float scales[kBlockQueries];
  for (float& scale : scales) scale = call.scale;
  for_each_query_block(call, task, [&](const QueryBlock& block) {
    block.read(call.query, call.scale * kLog2E, query);
    block.read(call.grad_output, 1, grad);
    clear(grad_query.lanes, grad_query.rows.stride);
    float log_sums[kBlockQueries] = {}, mean_grads[kBlockQueries] = {};
    for (int64_t i = 0; i < block.count; ++i) {
      log_sums[i] = block.log_sums[i];
      mean_grads[i] = dot_row(block.row(call.output, i), grad.width, grad.rows.at(i));
    }
    block.for_each_key_block([&](int64_t key, int64_t keys) {
      scratch.score(block, key, keys);
      multiply_small(
          keys, block.lanes,
          {grad_scores, straight(inputs.values.from(key)), grad.lanes, grad.width, false});
      for (int64_t at = 0; at < block.lanes; at += kLanes) {
        differentiate_softmax(weights.at(0, at), grad_scores.at(0, at), keys, load(log_sums + at),
                              load(mean_grads + at));
      }
      multiply_small(keys, grad.width,
                     {grads.values.from(key), straight(weights), grad.rows, block.count, true});
      multiply_small(keys, query.width,
                     {grads.keys.from(key), straight(grad_scores), query.rows, block.count, true});
      multiply_small(
          query.width, block.lanes,
          {grad_query.lanes, transposed(inputs.keys.from(key)), grad_scores, keys, true});
    });
    block.write(grad_query, scales, call.grad_query);
  });
}

inline void write_key_grads(const AttentionCall& call, const AttentionTask& task,
                            const float* key_grads) {
  Arena arena(const_cast<float*>(key_grads));
  const KeysAndValues grads(arena, call);
  const auto write = [&](const Dense& shares, int64_t width, float factor, const Heads& heads) {
    const int64_t end = call.keys * (task.slice + 1) / task.slices;
    for (int64_t key = call.keys * task.slice / task.slices; key < end; ++key) {
      const Row target = row_of(heads, task.sequence, task.key_head, key);
      for_each_vector(width, [&](int64_t col, int64_t count) LORAPASS_INLINE_LAMBDA {
        Floats sum{};
        for (int64_t i = 0; i < task.slices; ++i) sum += load(shares.at(key, col) + i * arena.used);
        target.write(col, count, sum * factor);
      });
    }
  };
  // The queries held the change of base besides the scale.
  write(grads.keys, call.key_width, 1 / kLog2E, call.grad_key);
  write(grads.values, call.value_width, 1, call.grad_value);
}

}  // namespace lorapass::LORAPASS_PATH
