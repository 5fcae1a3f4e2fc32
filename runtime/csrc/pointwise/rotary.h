// Rotary embedding. Each pair (a, b) of features becomes (a cos - b sin, b cos + a sin), and
// backward is the transposed map. The members of a pair are neighbours, or half of the span apart.
#pragma once

#include "ops/elements.h"
#include "pointwise/abi.h"

namespace lorapass::LORAPASS_PATH {

struct Pairs {
  Floats first, second;
};

// The features of one head that turn.
struct Turning {
  Row row;
  int64_t start;
  int64_t gap;  // between the members of a pair, unless they are interleaved
  bool is_interleaved;

  LORAPASS_INLINE Pairs read(int64_t pair, int64_t count) const {
    if (!is_interleaved) return {row.read(start + pair, count), row.read(start + gap + pair, count)};
    const int64_t col = start + 2 * pair;
    Pairs pairs{row.read(col, 2 * count), Floats{}};
    if (2 * count > kLanes) pairs.second = row.read(col + kLanes, 2 * count - kLanes);
    // A zip rotates the bits of an element's index by one, so this many undo one.
    LORAPASS_UNROLL
    for (int lanes = 1; lanes < kLanes; lanes *= 2) {
      pairs = {zip_low(pairs.first, pairs.second), zip_high(pairs.first, pairs.second)};
    }
    return pairs;
  }

  LORAPASS_INLINE void write(int64_t pair, int64_t count, Floats first, Floats second) const {
    if (is_interleaved) {
      const int64_t col = start + 2 * pair;
      row.write(col, 2 * count, zip_low(first, second));
      if (2 * count > kLanes) row.write(col + kLanes, 2 * count - kLanes, zip_high(first, second));
    } else {
      row.write(start + pair, count, first);
      row.write(start + gap + pair, count, second);
    }
  }
};

inline void copy_features(Row source, Row target, int64_t first, int64_t end) {
  for_each_vector(end - first, [&](int64_t at, int64_t count) LORAPASS_INLINE_LAMBDA {
    target.write(first + at, count, source.read(first + at, count));
  });
}

// Without `kMayInterleave`, the usual rotation by halves has no code for the other kind.
template <bool kMayInterleave>
void rotary_rows(const RotaryCall call, int64_t first, int64_t end) {
  const bool reads = kMayInterleave && call.reads_interleaved;
  const bool writes = kMayInterleave && call.writes_interleaved;
  const int64_t table_gap = call.table_width - call.pairs, stop = call.start + 2 * call.pairs;
  for (int64_t row = first; row < end; ++row) {
    const int64_t sequence = row / call.tokens, token = row % call.tokens;
    for (int64_t head = 0; head < call.heads; ++head) {
      const auto in = [&](const Heads& heads) { return row_of(heads, sequence, head, token); };
      const Turning x{in(call.x), call.start, call.pairs, call.is_backward ? writes : reads};
      const Turning result{in(call.result), call.start, call.pairs,
                           call.is_backward ? reads : writes};
      const Turning cosines{in(call.cos), 0, table_gap, writes && table_gap};
      const Turning sines{in(call.sin), 0, table_gap, writes && table_gap};
      for_each_vector(call.pairs, [&](int64_t at, int64_t count) LORAPASS_INLINE_LAMBDA {
        const Pairs v = x.read(at, count), cos = cosines.read(at, count), sin = sines.read(at, count);
        result.write(at, count,
                     v.first * cos.first + v.second * (call.is_backward ? sin.second : -sin.first),
                     v.second * cos.second + v.first * (call.is_backward ? -sin.first : sin.second));
      });
      if (call.start) copy_features(x.row, result.row, 0, call.start);
      if (stop < call.width) copy_features(x.row, result.row, stop, call.width);
    }
  }
}

inline void rotary(const RotaryCall& call, int64_t first, int64_t end) {
  const bool interleaves = call.reads_interleaved || call.writes_interleaved;
  (interleaves ? rotary_rows<true> : rotary_rows<false>)(call, first, end);
}

}  // namespace lorapass::LORAPASS_PATH
