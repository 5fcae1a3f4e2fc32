// `Linears`: for a few inputs, y = W x + B h + bias with h = s A x. Each weight is read once, in
// the order in which it is stored, and threads divide the rows of every matrix.
#pragma once

#include "decoding/codecs.h"
#include "decoding/indexed_dots.h"
#include "decoding/record_dots.h"
#include "decoding/record_dots_int16.h"
#include "decoding/task.h"
#include "tiles/decode.h"

#ifdef LORAPASS_DECODES_WITH_NEON
#include "decoding/neon_codecs.h"
#endif

namespace lorapass::LORAPASS_PATH::decoding {

// The scales of one row's groups, as `Scales` finds them. Each comes as a vector, from loads alone
// but for one multiply-add, so that it fits between the instructions that decode the group.
class RowScales {
 public:
  RowScales() = default;

  LORAPASS_INLINE RowScales(const Matrix& weight, const Quantization& layout, int64_t row) {
    const auto* data = static_cast<const uint8_t*>(weight.data);
    start_ = layout.row_starts ? layout.row_starts[row] : row * weight.cols;
    shift_ = layout.block_shift;
    table_ = layout.scale_table;
    const int64_t bias = layout.row_starts ? row * layout.scales_per_row - (start_ >> shift_) : 0;
    scales_ = data + layout.scales_offset + bias * (table_ ? 1 : 4);
    nested_ = data + layout.nested_offset;
    offset_ = table_ ? splat(load<float>(nested_ + 4 * layout.nested_count)) : Floats{};
  }

  LORAPASS_INLINE Floats of_group(int64_t group) const {
    const int64_t block = (start_ + group * kGroupSize) >> shift_;
    if (!table_) return splat(load<float>(scales_ + 4 * block));
    const Floats nested = splat(load<float>(nested_ + 4 * (block >> kNestedShift)));
    return multiply_add(splat(table_[scales_[block]]), nested, offset_);
  }

 private:
  int64_t start_, shift_;
  const float* table_;
  const uint8_t *scales_, *nested_;
  Floats offset_;
};

template <class Codec>
class Multiplier {
 public:
  Multiplier(const Task& task, float* scratch)
      : task_(task),
        codec_(task.weight),
        groups_(task.weight.cols / kGroupSize),
        row_bytes_(task.weight.stride * Codec::kBytes / kGroupSize),
        inputs_(reinterpret_cast<char*>(scratch)) {
    for (int64_t i = 0; i < task.count; ++i) {
      for (int64_t g = 0; g < groups_; ++g) {
        char* input = inputs_ + (g * task.count + i) * Codec::kInputBytes;
        Codec::prepare(task.x[i] + g * kGroupSize, input);
      }
    }
  }

  void run(Share share) const {
    for (int64_t first = share.first; first < share.end; first += kRowsAtOnce) {
      const Share rows{first, least(share.end, first + kRowsAtOnce)};
      for (int64_t done = 0; done < task_.count;) {
        const int64_t left = task_.count - done;
        done += left >= 8   ? multiply<8>(rows, done)
                : left >= 4 ? multiply<4>(rows, done)
                : left >= 2 ? multiply<2>(rows, done)
                            : multiply<1>(rows, done);
      }
    }
  }

 private:
  // Does `kInputs` inputs from `first_input` on, and returns that count.
  template <int kInputs>
  __attribute__((noinline)) int64_t multiply(Share rows, int64_t first_input) const {
    // With 32 registers, two rows of a weight share each load of several inputs.
    constexpr int kOutputs = kLanes == 16 && kInputs > 2 ? 2 : 1;
    const Codec codec = codec_;
    const Matrix weight = task_.weight;
    const Quantization layout = Codec::kHasScales ? *weight.quantization : Quantization{};
    const int64_t groups = groups_, row_bytes = row_bytes_;
    const int64_t ahead = kOutputs == 1 ? kBytesAhead : round_up(kBytesAhead, kOutputs * row_bytes);
    const int64_t inputs_stride = task_.count * Codec::kInputBytes;
    for (int64_t first = rows.first; first < rows.end; first += kOutputs) {
      int64_t outputs[kOutputs];  // An odd last row is done twice.
      RowScales row_scales[kOutputs];
      Floats sums[kOutputs][kInputs];
      LORAPASS_UNROLL
      for (int o = 0; o < kOutputs; ++o) {
        outputs[o] = least(first + o, rows.end - 1);
        if constexpr (Codec::kHasScales) row_scales[o] = RowScales(weight, layout, outputs[o]);
        start_with_adapter(task_, outputs[o], first_input, sums[o]);
      }
      const char* inputs = inputs_ + first_input * Codec::kInputBytes;
      for (int64_t g = 0; g < groups; ++g, inputs += inputs_stride) {
        const uint8_t* at[kOutputs];
        LORAPASS_UNROLL
        for (int o = 0; o < kOutputs; ++o) {
          const auto* row = static_cast<const uint8_t*>(weight.data) + outputs[o] * row_bytes;
          at[o] = row + g * Codec::kBytes;
          LORAPASS_UNROLL
          for (int line = 0; line < Codec::kBytes; line += kLineBytes) {
            __builtin_prefetch(at[o] + ahead + line);
          }
        }
        if constexpr (!Codec::kHasScales && kOutputs * kInputs >= 8) {
          add_vector_by_vector(at, inputs, sums);
          continue;
        }
        typename Codec::Group decoded[kOutputs];
        Floats scales[kOutputs] = {};
        LORAPASS_UNROLL
        for (int o = 0; o < kOutputs; ++o) {
          decoded[o] = codec.decode(at[o]);
          if constexpr (Codec::kHasScales) scales[o] = row_scales[o].of_group(g);
        }
        LORAPASS_UNROLL
        for (int i = 0; i < kInputs; ++i) {
          const char* input = inputs + i * Codec::kInputBytes;
          LORAPASS_UNROLL
          for (int o = 0; o < kOutputs; ++o) {
            sums[o][i] = Codec::add_dot(decoded[o], input, scales[o], sums[o][i]);
          }
        }
      }
      LORAPASS_UNROLL
      for (int o = 0; o < kOutputs; ++o) {
        const float bias = task_.bias ? task_.bias[outputs[o]] : 0;
        LORAPASS_UNROLL
        for (int i = 0; i < kInputs; ++i) {
          task_.results[first_input + i][outputs[o]] = total_of(sums[o][i]) * task_.factor + bias;
        }
      }
    }
    return kInputs;
  }

  // So many sums hide the latency of their additions, and leave no registers for a whole group.
  template <int kOutputs, int kInputs>
  LORAPASS_INLINE static void add_vector_by_vector(const uint8_t* const* at, const char* inputs,
                                                   Floats (&sums)[kOutputs][kInputs]) {
    LORAPASS_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) {
      Floats weights[kOutputs];
      LORAPASS_UNROLL
      for (int o = 0; o < kOutputs; ++o) weights[o] = Codec::vector_at(at[o], v);
      LORAPASS_UNROLL
      for (int i = 0; i < kInputs; ++i) {
        const Floats x = load(inputs + i * Codec::kInputBytes + v * sizeof(Floats));
        LORAPASS_UNROLL
        for (int o = 0; o < kOutputs; ++o) sums[o][i] = multiply_add(weights[o], x, sums[o][i]);
      }
    }
  }

  const Task& task_;
  const Codec codec_;
  const int64_t groups_, row_bytes_;
  char* const inputs_;  // group by group, and input by input within each
};

template <class Codec>
void multiply_with(const Task& task, Share share, float* scratch) {
  Multiplier<Codec>(task, scratch).run(share);
}

inline void multiply_records(const Task& task, bool is_exact, Share share, float* scratch) {
  const Records& layout = task.weight.quantization->records;
  const bool is_indexed = layout.scheme == Scheme::kIndexedGroups4;
#ifdef LORAPASS_DECODES_WITH_AVX2
  if (!is_exact && !is_indexed) return int16_records::multiply(task, share, scratch);
#endif
  Task adapter_and_bias = task;
  adapter_and_bias.weight.cols = 0;
  multiply_with<PlainFloats<Encoding::kFloat32>>(adapter_and_bias, share, scratch);
  if (!is_exact && is_indexed && layout.indexed_blocks <= IndexedRows::kMostBlocks) {
    return add_indexed_dots(task, share);
  }
  add_record_dots(task.weight, share, task.x, task.results, task.count);
}

inline void multiply(const Task& task, Arithmetic arithmetic, Share share, float* scratch) {
  if (share.first >= share.end) return;
  switch (task.weight.encoding) {
    case Encoding::kFloat32:
      return multiply_with<PlainFloats<Encoding::kFloat32>>(task, share, scratch);
    case Encoding::kBfloat16:
      return multiply_with<PlainFloats<Encoding::kBfloat16>>(task, share, scratch);
    case Encoding::kFloat16:
      return multiply_with<PlainFloats<Encoding::kFloat16>>(task, share, scratch);
    case Encoding::kInt8:
      return multiply_with<Bytes>(task, share, scratch);
    case Encoding::kNibbles:
#if defined(LORAPASS_DECODES_WITH_AVX2) || defined(LORAPASS_DECODES_WITH_NEON)
      if (arithmetic != Arithmetic::kFloat32)
        return multiply_with<NibblesAsInt16>(task, share, scratch);
#endif
      return multiply_with<NibblesAsFloats>(task, share, scratch);
    case Encoding::kRecords:
      return multiply_records(task, arithmetic == Arithmetic::kFloat32, share, scratch);
  }
}

// Inputs that meet the same weights. Each has a number: row by row, and within its row.
struct Batch {
  int64_t expert = 0, count = 0;
  int64_t numbers[kInputsAtOnce];
};

// `[rows, cols]` of an adapter, for one expert.
inline Matrix factor_at(const Frame& frame, const StepLinear& linear, const Place& place,
                        int64_t expert, int64_t rows, int64_t cols) {
  const Encoding encoding = linear.adapter_encoding;
  char* data = locate<char>(frame, place) + expert * rows * cols * element_bytes(encoding);
  return {data, rows, cols, cols, encoding, nullptr};
}

inline void run_batch(const Linears& call, const Frame& frame, const Batch& batch) {
  const auto* linears = reinterpret_cast<const StepLinear*>(&call + 1);
  const auto vector_of = [&](const Place& place, int64_t i, int64_t width) {
    const int64_t number = batch.numbers[i];
    return locate(frame, place, number / call.inputs) + number % call.inputs * width;
  };
  const int64_t cols = linears[0].weight.cols;
  const float* x[kInputsAtOnce];
  for (int64_t i = 0; i < batch.count; ++i) x[i] = vector_of(call.x, i, cols);
  int64_t ranks = 0, width = 0;  // Each h is followed by zeros, up to the width of its B.
  for (int64_t l = 0; l < call.count; ++l) {
    ranks += linears[l].rank;
    width += round_up(linears[l].rank, kRankUnit);
  }

  const Share own = share_of(frame.worker, ranks);
  for (int64_t l = 0, first = 0, col = 0; l < call.count; ++l) {
    const StepLinear& linear = linears[l];
    if (!linear.rank) continue;
    const int64_t padded = round_up(linear.rank, kRankUnit);
    const Matrix a = factor_at(frame, linear, linear.a, batch.expert, linear.rank, cols);
    Task task{a, batch.count, x, {}, static_cast<float>(linear.scale), nullptr, {}, nullptr, 0};
    for (int64_t i = 0; i < batch.count; ++i) {
      float* h = task.results[i] = frame.shared + i * width + col;
      for (int64_t at = linear.rank; at < padded && !frame.worker.index; ++at) h[at] = 0;
    }
    const Share share{most(0, own.first - first), least(linear.rank, own.end - first)};
    multiply(task, call.arithmetic, share, frame.own);
    first += linear.rank;
    col += padded;
  }
  if (ranks) wait_for_team();

  int64_t outputs = 0;
  for (int64_t l = 0; l < call.count; ++l) outputs += linears[l].weight.rows;
  const Share own_outputs = share_of(frame.worker, outputs, kLineFloats);
  for (int64_t l = 0, first = 0, col = 0; l < call.count; ++l) {
    const StepLinear& linear = linears[l];
    const int64_t rows = linear.weight.rows, padded = round_up(linear.rank, kRankUnit);
    Task task{linear.weight,      batch.count, x, {}, 1, locate(frame, linear.bias), {},
              frame.shared + col, width};
    task.weight.data = locate<char>(frame, linear.stored) + batch.expert * linear.expert_bytes;
    if (linear.rank) task.b = factor_at(frame, linear, linear.b, batch.expert, rows, padded);
    for (int64_t i = 0; i < batch.count; ++i) task.results[i] = vector_of(linear.result, i, rows);
    const Share share{most(0, own_outputs.first - first), least(rows, own_outputs.end - first)};
    multiply(task, call.arithmetic, share, frame.own);
    first += rows;
    col += padded;
  }
}

// Every thread forms the same batches: one expert after another, in ascending order.
inline void run_linears(const Linears& call, const Frame& frame) {
  constexpr int64_t kNone = INT64_MAX;
  const int64_t count = frame.call.rows * call.inputs;
  bool has_run = false;
  Batch batch;
  const auto flush = [&] {
    if (!batch.count) return;
    if (has_run) wait_for_team();  // The last batch's projections may still be read.
    run_batch(call, frame, batch);
    has_run = true;
    batch.count = 0;
  };
  while (batch.expert != kNone) {
    int64_t next = kNone;
    for (int64_t number = 0; number < count; ++number) {
      const int64_t* picks = locate<int64_t>(frame, call.picks, number / call.inputs);
      const int64_t expert = picks ? picks[number % call.inputs] : 0;
      if (expert > batch.expert && expert < call.experts) next = least(next, expert);
      if (expert != batch.expert) continue;
      batch.numbers[batch.count++] = number;
      if (batch.count == kInputsAtOnce) flush();
    }
    flush();
    batch.expert = next;
  }
}

}  // namespace lorapass::LORAPASS_PATH::decoding
