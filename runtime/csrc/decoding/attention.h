// `Append` and `Attend`: a token's keys and values enter the cache, and its queries attend to that.
#pragma once

#include "decoding/frame.h"

namespace lorapass::LORAPASS_PATH::decoding {

// The rows of one sequence's head in a cache.
inline Matrix cached_head(const Frame& frame, const Place& cache, int64_t sequence, int64_t heads,
                          int64_t head, int64_t features) {
  const StepCall& call = frame.call;
  const int64_t width = round_up(features, kCacheWidthUnit);
  const int64_t at = (sequence * heads + head) * call.capacity * width;
  char* data = locate<char>(frame, cache) + at * element_bytes(call.cache_encoding);
  return {data, call.capacity, width, width, call.cache_encoding, nullptr};
}

inline void run_append(const Append& append, const Frame& frame) {
  const StepCall& call = frame.call;
  const TokenHeads& heads = append.heads;
  for (int64_t row = frame.worker.index; row < call.rows; row += frame.worker.count) {
    const Token token = call.tokens[row];
    for (int64_t i = token.first; i < token.first + token.count; ++i) {
      const int64_t sequence = call.order[i];
      for (int64_t head = 0; head < heads.heads; ++head) {
        const float* source = locate(frame, heads.place, row) + head * heads.head_stride;
        const Matrix cached =
            cached_head(frame, append.cache, sequence, heads.heads, head, heads.width);
        const Row target = row_of(cached, call.starts[sequence] + token.index);
        for (int64_t col = 0; col < cached.cols; col += kLanes) {
          target.write(col, kLanes, load_some(source + col, Encoding::kFloat32, heads.width - col));
        }
      }
    }
  }
}

// `kHeads` queries of one token that share their keys. The matrices begin at the first key seen.
template <Encoding kEncoding, int kHeads>
class HeadGroup {
 public:
  HeadGroup(const Matrix& keys, const Matrix& values, float* scratch)
      : keys_(keys),
        values_(values),
        stride_(round_up(keys.rows, kLanes)),
        queries_(scratch),
        results_(queries_ + kHeads * keys.cols),
        scores_(results_ + kHeads * values.cols) {}

  void run(const Attend& attend, const float* query, const uint8_t* mask, const float* sinks,
           float* result) const {
    for (int h = 0; h < kHeads; ++h) {
      const float* features = query + h * attend.query.head_stride;
      for (int64_t col = 0; col < keys_.cols; col += kLanes) {
        const Floats values =
            load_some(features + col, Encoding::kFloat32, attend.query.width - col);
        store(queries_ + h * keys_.cols + col, values * static_cast<float>(attend.scale));
      }
    }
    find_scores();
    float totals[kHeads];
    for (int h = 0; h < kHeads; ++h) {
      const float sink = sinks ? sinks[h] : -kInfinity;
      totals[h] =
          exponentiate(scores_ + h * stride_, static_cast<float>(attend.soft_cap), mask, sink);
    }
    weigh_values();
    for (int h = 0; h < kHeads; ++h) {
      const Row target{reinterpret_cast<char*>(result + h * attend.result.head_stride),
                       Encoding::kFloat32};
      for (int64_t col = 0; col < attend.result.width; col += kLanes) {
        target.write(col, attend.result.width - col,
                     load(results_ + h * values_.cols + col) / totals[h]);
      }
    }
  }

 private:
  static constexpr int kBytes = kEncoding == Encoding::kFloat32 ? 4 : 2;
  static constexpr int kVectors = 2, kKeysAtOnce = 32, kAhead = 2048;
  static_assert(kCacheWidthUnit % (kVectors * kLanes) == 0);

  LORAPASS_INLINE static const char* at(const Matrix& matrix, int64_t key, int64_t col) {
    return static_cast<const char*>(matrix.data) + (key * matrix.cols + col) * kBytes;
  }

  void find_scores() const {
    const int64_t count = keys_.rows, width = keys_.cols;
    for (int64_t first = 0; first < count; first += kLanes) {
      Floats lanes[kHeads][kLanes];
      for (int k = 0; k < kLanes; k += 2) {
        const int64_t pair[2] = {least(first + k, count - 1), least(first + k + 1, count - 1)};
        Floats sums[kHeads][2] = {};
        for (int64_t col = 0; col < width; col += kLanes) {
          __builtin_prefetch(at(keys_, pair[0], 2 * col) + kAhead);
          LORAPASS_UNROLL
          for (int p = 0; p < 2; ++p) {
            const Floats key = load_as_floats(at(keys_, pair[p], col), kEncoding);
            LORAPASS_UNROLL
            for (int h = 0; h < kHeads; ++h) {
              sums[h][p] = multiply_add(key, load(queries_ + h * width + col), sums[h][p]);
            }
          }
        }
        LORAPASS_UNROLL
        for (int h = 0; h < kHeads; ++h) lanes[h][k] = sums[h][0], lanes[h][k + 1] = sums[h][1];
      }
      for (int h = 0; h < kHeads; ++h) {
        store(scores_ + h * stride_ + first, sums_of_lanes(lanes[h]));
      }
    }
  }

  // Turns scores into weights, and returns their sum with the sink's.
  float exponentiate(float* scores, float soft_cap, const uint8_t* mask, float sink) const {
    for (int64_t key = 0; soft_cap && key < stride_; key += kLanes) {
      store(scores + key, soft_cap * hyperbolic_tangent(load(scores + key) / soft_cap));
    }
    for (int64_t key = mask ? 0 : keys_.rows; key < stride_; ++key) {
      if (key >= keys_.rows || !mask[key]) scores[key] = -kInfinity;
    }
    Floats peaks = splat(sink), sums{};
    for (int64_t key = 0; key < stride_; key += kLanes) peaks = larger(load(scores + key), peaks);
    float peak = sink;
    for (int lane = 0; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
    for (int64_t key = 0; key < stride_; key += kLanes) {
      const Floats weights = e_to_the(load(scores + key) - peak);
      store(scores + key, weights);
      sums += weights;
    }
    return total_of(sums) + e_to_the(splat(sink - peak))[0];
  }

  void weigh_values() const {
    const int64_t count = values_.rows, width = values_.cols;
    std::memset(results_, 0, kHeads * width * sizeof(float));
    for (int64_t first = 0; first < count; first += kKeysAtOnce) {
      const int64_t end = least(count, first + kKeysAtOnce);
      for (int64_t col = 0; col < width; col += kVectors * kLanes) {
        Floats sums[kHeads][kVectors] = {};
        for (int64_t key = first; key < end; ++key) {
          __builtin_prefetch(at(values_, key + kKeysAtOnce, col));
          LORAPASS_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const Floats value = load_as_floats(at(values_, key, col + v * kLanes), kEncoding);
            LORAPASS_UNROLL
            for (int h = 0; h < kHeads; ++h) {
              sums[h][v] = multiply_add(value, splat(scores_[h * stride_ + key]), sums[h][v]);
            }
          }
        }
        LORAPASS_UNROLL
        for (int h = 0; h < kHeads; ++h) {
          LORAPASS_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            float* target = results_ + h * width + col + v * kLanes;
            store(target, load(target) + sums[h][v]);
          }
        }
      }
    }
  }

  const Matrix keys_, values_;
  const int64_t stride_;
  float *const queries_, *const results_, *const scores_;
};

// Does `count` heads of a row, from `head` on, which share their keys.
template <Encoding kEncoding, int kHeads = kHeadsAtOnce>
void attend_heads(const Attend& attend, const Frame& frame, int64_t row, int64_t head,
                  int64_t count) {
  if constexpr (kHeads > 1) {
    if (count < kHeads) return attend_heads<kEncoding, kHeads - 1>(attend, frame, row, head, count);
  }
  const StepCall& call = frame.call;
  const Token token = call.tokens[row];
  const int64_t sequence = call.order[token.first];
  const int64_t* firsts = locate<int64_t>(frame, attend.firsts);
  const int64_t hidden = firsts ? firsts[token.index] : 0, first = call.starts[sequence] + hidden;
  const auto seen = [&](const Place& cache, int64_t width) {
    const int64_t key_head = head / (attend.query.heads / attend.key_heads);
    Matrix matrix = cached_head(frame, cache, sequence, attend.key_heads, key_head, width);
    matrix.data = address_of(matrix, first, 0);
    matrix.rows = token.index + 1 - hidden;
    return matrix;
  };
  const float* sinks = locate(frame, attend.sinks);
  HeadGroup<kEncoding, kHeads>(seen(attend.keys, attend.query.width),
                               seen(attend.values, attend.result.width), frame.own)
      .run(attend, locate(frame, attend.query.place, row) + head * attend.query.head_stride,
           call.key_mask ? call.key_mask + sequence * call.capacity + first : nullptr,
           sinks ? sinks + head : nullptr,
           locate(frame, attend.result.place, row) + head * attend.result.head_stride);
}

inline void run_attend(const Attend& attend, const Frame& frame) {
  const int64_t heads = attend.query.heads, group = heads / attend.key_heads,
                rows = frame.call.rows;
  const auto do_heads = frame.call.cache_encoding == Encoding::kFloat32
                            ? attend_heads<Encoding::kFloat32>
                            : attend_heads<Encoding::kBfloat16>;
  // Rows differ in length, so threads take them in turn. The last few are divided by heads.
  const Worker worker = frame.worker;
  const int64_t whole_rows = rows / worker.count * worker.count;
  const auto do_share = [&](int64_t first_row, Share share) {
    for (int64_t at = share.first, count; at < share.end; at += count) {
      count = least(least(share.end - at, kHeadsAtOnce), group - at % group);
      do_heads(attend, frame, first_row + at / heads, at % heads, count);
    }
  };
  for (int64_t row = worker.index; row < whole_rows; row += worker.count) do_share(row, {0, heads});
  do_share(whole_rows, share_of(worker, (rows - whole_rows) * heads));
}

}  // namespace lorapass::LORAPASS_PATH::decoding
