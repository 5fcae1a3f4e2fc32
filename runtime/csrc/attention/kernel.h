// Attention with a running softmax, which never holds more than one block of scores. With `c` the
// scale that puts exponentials in base 2:
//
//     S = c K Q^T      P = 2^(S - log_sum)      O^T = V^T P
//     dS = P * (V dO^T - sum(O * dO))      dV = P dO      dK = scale dS Q      dQ^T = scale K^T dS
//
// Only the factors of these products are rounded to the call's arithmetic. `terms.h` has what may
// come between them.
#pragma once

#include "attention/blocks.h"
#include "attention/terms.h"

namespace lorapass::LORAPASS_PATH {

constexpr Normalizer kNoWeights{0, kInfinity};

// Where the 16-bit factors go. An fp32 matrix is its own factor.
struct Rooms {
  Rooms(Arena& arena, const AttentionCall& call, int64_t keys)
      : key_rows(arena.take_by_rows(keys, call.key_width)),
        value_rows(arena.take_by_rows(keys, call.value_width)),
        tokens(arena.take_by_columns(round_up(keys, kBlockKeys),
                                     most(call.key_width, call.value_width))),
        query_lanes(arena.take_by_columns(call.key_width, kBlockQueries)),
        query_tokens(arena.take_by_columns(kBlockQueries, call.key_width)),
        grad_lanes(arena.take_by_columns(call.value_width, kBlockQueries)),
        grad_tokens(arena.take_by_columns(kBlockQueries, call.value_width)),
        score_rows(arena.take_by_rows(kBlockKeys, kBlockQueries)),
        score_lanes(arena.take_by_columns(kBlockKeys, kBlockQueries)) {}

  Factor key_rows, value_rows;
  Factor tokens;  // the values in forward, the keys in backward
  Factor query_lanes, query_tokens, grad_lanes, grad_tokens, score_rows, score_lanes;
};

struct AttentionScratch {
  AttentionScratch(Arena& arena, const AttentionCall& call, int64_t keys)
      : query(arena, call.key_width),
        grad_query(arena, call.key_width),
        output(arena, call.value_width),
        scores(arena.take(kBlockKeys, kBlockQueries)),
        grad_scores(arena.take(kBlockKeys, kBlockQueries)),
        inputs(arena, call, keys),
        rooms(arena, call, keys),
        for_terms(arena, call.terms),
        factor(product_factor(call)) {}

  template <class Math>
  void score(const QueryBlock& block, const BlockTerms& terms, const Factor& queries,
             const Factor& all_keys, int64_t key, int64_t keys) const {
    Math::multiply(keys, block.lanes,
                   {scores, straight(all_keys.from(key)), queries, query.width, false, factor});
    terms.adjust(scores, key, keys);
    block.hide(scores, key, keys);
  }

  // Adds to each lane of `sums` the rows of `tokens` from `key` on, weighed by that lane.
  template <class Math>
  void add_tokens(const BothWays& sums, const Factor& tokens, int64_t key, Source weights) const {
    weights.weights = tokens.from(key).steps;
    Math::multiply(sums.width, weights.cols,
                   {sums.lanes, Math::features_from(tokens, sums.width, key),
                    Math::by_columns(weights, rooms.score_lanes), weights.rows, true});
  }

  // Adds to each row of `sums` the block's `tokens`, weighed by that row.
  template <class Math>
  void add_queries(const Dense& sums, int64_t width, const Factor& tokens, Source weights) const {
    weights.weights = tokens.steps;
    Math::multiply(weights.rows, width,
                   {sums, straight(Math::by_rows(weights, rooms.score_rows)),
                    tokens.without_steps(), weights.cols, true});
  }

  BothWays query, grad_query;
  BothWays output;  // in backward, its gradient
  Dense scores, grad_scores;
  KeysAndValues inputs;
  Rooms rooms;
  TermsScratch for_terms;
  float factor;
};

inline AttentionSizes attention_sizes(const AttentionCall& call, int64_t keys) {
  Arena scratch(nullptr), key_grads(nullptr);
  AttentionScratch{scratch, call, keys};
  KeysAndValues{key_grads, call, keys};
  return {scratch.used, key_grads.used};
}

// `two_to_the` for weights. Those that are rounded to 16 bits need only be within 3e-6.
template <class Math>
LORAPASS_INLINE Floats weights_of(Floats power) {
  if constexpr (!Math::kIsRounded) return two_to_the(power);
  constexpr float kRounder = 0x1.8p23f + 127;
  // The polynomial with the least relative error for fractions up to one half.
  constexpr float kTerms[] = {1, 0.693124193f, 0.240240986f, 0.0559064276f, 0.00958285345f};
  const Floats shifted = power + kRounder, fraction = power - (shifted - kRounder);
  Floats series = splat(kTerms[4]);
  LORAPASS_UNROLL
  for (int i = 3; i >= 0; --i) series = multiply_add(series, fraction, splat(kTerms[i]));
  return power < -100 ? Floats{} : series * Floats(Words(shifted) << 23);
}

// Turns one vector of queries' scores into weights under the new peak. Returns how much the
// earlier weights shrink.
template <class Math>
LORAPASS_INLINE Floats advance_softmax(float* scores, int64_t keys, Floats& peak, Floats& sum) {
  float* const end = scores + keys * kBlockQueries;
  Floats tops[4] = {peak, peak, peak, peak}, added{};
  for (int64_t j = 0; j < keys; j += 4) {
    LORAPASS_UNROLL
    for (int i = 0; i < 4; ++i) {
      tops[i] = larger(load(scores + least(j + i, keys - 1) * kBlockQueries), tops[i]);
    }
  }
  const Floats top = larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]));
  for (float* at = scores; at < end; at += kBlockQueries) {
    const Floats weights = weights_of<Math>(load(at) - top);
    store(at, weights);
    added += weights;
  }
  const Floats decay = two_to_the(peak - top);
  peak = top;
  sum = multiply_add(sum, decay, added);
  return decay;
}

template <class Math>
void attention_forward(const AttentionCall& call, const AttentionTask& task,
                       const AttentionScratch& scratch) {
  const BothWays& output = scratch.output;
  const KeysAndValues& inputs = scratch.inputs;
  const Rooms& rooms = scratch.rooms;
  const Factor all_keys = Math::by_rows({inputs.keys, task.keys, call.key_width}, rooms.key_rows);
  const Factor values =
      Math::by_features({inputs.values, task.keys, call.value_width}, rooms.tokens);
  for_each_query_block(call, task, [&](const QueryBlock& block, const QueryBlock& next) {
    Normalizer* const normalizers = call.normalizers + block.place;
    if (!block.sees_keys()) {
      for (int64_t i = 0; i < block.count; ++i) normalizers[i] = kNoWeights;
      return block.write_zeros(call.output, output.width);
    }
    Floats peaks[kBlockQueries / kLanes], sums[kBlockQueries / kLanes] = {};
    for (Floats& peak : peaks) peak = splat(kLowest);
    const BlockTerms terms(call, task, block, scratch.for_terms);
    terms.start_at_sinks(peaks, sums);
    const Factor queries = block.read<Math>(call.query, scratch.query, rooms.query_lanes);
    clear(output.lanes, output.rows.stride);
    block.for_each_key_block<Math>([&](int64_t key, int64_t keys) {
      const KeyRange share = block.share_of(key, keys);
      next.prefetch(call.query, call.key_width, share);
      scratch.score<Math>(block, terms, queries, all_keys, key, keys);
      block.prefetch(call.output, output.width, share);
      for (int64_t at = 0; at < block.lanes; at += kLanes) {
        const Floats decay = advance_softmax<Math>(scratch.scores.at(0, at), keys,
                                                   peaks[at / kLanes], sums[at / kLanes]);
        float* sum = output.lanes.at(0, at);
        for (int64_t d = output.width; d; --d, sum += kBlockQueries) store(sum, load(sum) * decay);
      }
      terms.drop(scratch.scores, key, keys);
      scratch.add_tokens<Math>(output, values, key, {scratch.scores, keys, block.lanes});
    });
    float factors[kBlockQueries];
    const float kept_factor = call.terms.kept_factor;
    for (int64_t i = 0; i < block.count; ++i) {
      // A query with no keys gives zeros, and gets no gradient.
      const float sum = sums[i / kLanes][i % kLanes], peak = peaks[i / kLanes][i % kLanes];
      factors[i] = sum == 0 ? 0 : kept_factor / sum;
      normalizers[i] = sum == 0 ? kNoWeights : Normalizer{peak, __builtin_log2f(sum)};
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
template <class Math>
LORAPASS_INLINE void differentiate_softmax(float* scores, float* grads, int64_t keys,
                                           Floats log_sum, Floats mean_grad) {
  for (; keys; --keys, scores += kBlockQueries, grads += kBlockQueries) {
    const Floats weights = weights_of<Math>(load(scores) - log_sum);
    store(scores, weights);
    store(grads, weights * (load(grads) - mean_grad));
  }
}

template <class Math>
void attention_backward(const AttentionCall& call, const AttentionTask& task,
                        const AttentionScratch& scratch, float* key_grads) {
  Arena arena(key_grads);
  const KeysAndValues grads(arena, call, task.keys), &inputs = scratch.inputs;
  const BothWays &query = scratch.query, &grad_query = scratch.grad_query, &grad = scratch.output;
  const Dense &weights = scratch.scores, &grad_scores = scratch.grad_scores;
  const Rooms& rooms = scratch.rooms;
  const Source plain_keys{inputs.keys, task.keys, call.key_width};
  const Factor all_keys = Math::by_rows(plain_keys, rooms.key_rows);
  const Factor key_tokens = Math::by_features(plain_keys, rooms.tokens);
  const Factor values = Math::by_rows({inputs.values, task.keys, grad.width}, rooms.value_rows);
  clear(grads.keys, task.keys);
  clear(grads.values, task.keys);
  float scales[kBlockQueries];
  for (float& scale : scales) scale = call.scale;
  for_each_query_block(call, task, [&](const QueryBlock& block, const QueryBlock& next) {
    if (!block.sees_keys()) return block.write_zeros(call.grad_query, query.width);
    const int64_t lanes = block.lanes;
    const Factor queries = block.read<Math>(call.query, query, rooms.query_lanes);
    const Factor grad_lanes = block.read<Math>(call.grad_output, grad, rooms.grad_lanes);
    const Factor query_tokens = Math::by_tokens({query.rows, lanes, query.width}, rooms.query_tokens);
    const Factor grad_tokens = Math::by_tokens({grad.rows, lanes, grad.width}, rooms.grad_tokens);
    clear(grad_query.lanes, grad_query.rows.stride);
    const BlockTerms terms(call, task, block, scratch.for_terms);
    const Normalizer* const normalizers = call.normalizers + block.place;
    // A bias can be so large that the sum of both parts of a normalizer would lose the second.
    const bool takes_peaks_first = call.terms.bias.data;
    float peaks[kBlockQueries] = {}, log_sums[kBlockQueries], mean_grads[kBlockQueries] = {};
    for (float& log_sum : log_sums) log_sum = kInfinity;
    for (int64_t i = 0; i < block.count; ++i) {
      peaks[i] = normalizers[i].peak;
      log_sums[i] = normalizers[i].log_sum + (takes_peaks_first ? 0 : peaks[i]);
      mean_grads[i] = dot_row(block.row(call.output, i), grad.width, grad.rows.at(i));
    }
    terms.write_grad_sinks(normalizers, mean_grads);
    block.for_each_key_block<Math>([&](int64_t key, int64_t keys) {
      const KeyRange share = block.share_of(key, keys);
      next.prefetch(call.query, query.width, share);
      scratch.score<Math>(block, terms, queries, all_keys, key, keys);
      next.prefetch(call.grad_output, grad.width, share);
      if (takes_peaks_first) {
        update_scores(weights, keys, lanes, [&](Floats scores, int64_t, int64_t at) {
          return scores - load(peaks + at);
        });
      }
      Math::multiply(keys, lanes, {grad_scores, straight(values.from(key)), grad_lanes, grad.width,
                                   false, static_cast<float>(call.terms.kept_factor)});
      next.prefetch(call.output, grad.width, share);
      terms.drop(grad_scores, key, keys);
      for (int64_t at = 0; at < block.lanes; at += kLanes) {
        differentiate_softmax<Math>(weights.at(0, at), grad_scores.at(0, at), keys,
                                    load(log_sums + at), load(mean_grads + at));
      }
      terms.drop(weights, key, keys);
      terms.differentiate(grad_scores, key, keys);
      const Source changes{grad_scores, keys, lanes};
      scratch.add_queries<Math>(grads.values.from(key), grad.width, grad_tokens,
                                {weights, keys, lanes});
      scratch.add_queries<Math>(grads.keys.from(key), query.width, query_tokens, changes);
      block.prefetch(call.grad_query, query.width, share);
      scratch.add_tokens<Math>(grad_query, key_tokens, key, changes);
    });
    block.write(grad_query, scales, call.grad_query);
  });
}

inline void write_key_grads(const AttentionCall& call, const AttentionTask& task,
                            float* key_grads) {
  Arena arena(key_grads);
  const KeysAndValues grads(arena, call, task.keys);
  const auto write = [&](const Dense& shares, int64_t width, float factor, const Heads& heads) {
    const int64_t end = task.keys * (task.slice + 1) / task.slices;
    for (int64_t key = task.keys * task.slice / task.slices; key < end; ++key) {
      const int64_t token = task.first_key + key;
      if (key + kKeysAhead < end) prefetch_key(heads, task, token + kKeysAhead, width);
      const Row target = row_of(heads, task.row, task.key_head, token);
      for_each_vector(width, [&](int64_t col, int64_t count) LORAPASS_INLINE_LAMBDA {
        Floats sum{};
        for (int64_t i = 0; i < task.slices; ++i) sum += load(shares.at(key, col) + i * arena.used);
        target.write(col, count, sum * factor);
      });
    }
    if (task.slice) return;
    const KeyRange unseen[] = {{task.owned.first, task.first_key},
                               {task.first_key + task.keys, task.owned.end}};
    for (const KeyRange& range : unseen) {
      for (int64_t key = range.first; key < range.end; ++key) {
        std::memset(row_of(heads, task.row, task.key_head, key).data, 0,
                    width * element_bytes(heads.encoding));
      }
    }
  };
  write(grads.keys, call.key_width, call.scale, call.grad_key);
  write(grads.values, call.value_width, call.terms.kept_factor, call.grad_value);
}

}  // namespace lorapass::LORAPASS_PATH
