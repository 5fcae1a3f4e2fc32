// The operands of one attention task.
//
// The query heads that share a key head count as one list of queries, by token and then by head.
// Scores are held as `[keys, queries]`: a query is a lane, so softmax never sums across lanes.
#pragma once

#include "attention/table.h"
#include "attention/factors.h"
#include "tiles/transpose.h"

namespace lorapass::LORAPASS_PATH {

constexpr int64_t kBlockQueries = round_up(48, kTileCols);
constexpr int64_t kBlockKeys = kMaxSummedTokens;
static_assert(kBlockQueries <= kMaxSummedTokens);

// Hands out a task's scratch. Given none, it only counts.
class Arena {
 public:
  explicit Arena(float* memory) : memory_(memory) {}

  Dense take(int64_t rows, int64_t cols) {
    const Dense matrix{memory_ ? memory_ + used : nullptr, round_up(cols, kLanes)};
    used += round_up(rows * matrix.stride, kLineFloats);
    return matrix;
  }

  // Room for the factors of `factors.h`, and their padding in `tile_factors.h`.
  Factor take_by_rows(int64_t rows, int64_t cols) {
    return {take(round_up(rows, kLanes), round_up(cols, kLanes) / 2), take(1, rows).data};
  }
  Factor take_by_columns(int64_t rows, int64_t cols) {
    return {take(round_up(ceil_div(rows, 2), kLanes), cols), take(1, most(rows, cols)).data};
  }

  int64_t used = 0;

 private:
  float* memory_;
};

inline void read_row(const Row row, int64_t width, float* target) {
  for_each_vector(width, [&](int64_t col, int64_t count) LORAPASS_INLINE_LAMBDA {
    store(target + col, row.read(col, count));
  });
}

// Room for a block's queries, both as rows and as lanes.
struct BothWays {
  BothWays(Arena& arena, int64_t width)
      : width(width),
        rows(arena.take(kBlockQueries, width)),
        lanes(arena.take(rows.stride, kBlockQueries)) {}

  int64_t width;
  Dense rows, lanes;
};

class QueryBlock {
 public:
  // `first` counts from the task's first query, and all keys here from its first key.
  QueryBlock(const AttentionCall& call, const AttentionTask& task, int64_t first)
      : count(least(kBlockQueries, task.queries * call.group - first)),
        lanes(round_up(count, kLanes)),
        place(first + call.group * ((task.row * call.key_heads + task.key_head) * call.queries +
                                    task.first_query)),
        row_(task.row),
        any_{task.keys, 0},
        all_{0, task.keys} {
    int64_t token = task.first_query + first / call.group, member = first % call.group;
    for (int64_t i = 0; i < count; ++i) {
      tokens[i] = token;
      heads[i] = task.key_head * call.group + member;
      KeyRange range = range_of(call, task.row, token);
      range = {range.first - task.first_key, range.end - task.first_key};
      firsts_[i] = static_cast<int32_t>(range.first);
      ends_[i] = static_cast<int32_t>(range.end);
      if (range.first < range.end)
        any_ = {least(any_.first, range.first), most(any_.end, range.end)};
      all_ = {most(all_.first, range.first), least(all_.end, range.end)};
      if (++member == call.group) member = 0, ++token;
    }
  }

  Row row(const Heads& tensor, int64_t i) const {
    return row_of(tensor, row_, heads[i], tokens[i]);
  }

  // Reads the queries' rows, and gives them as a right factor with one lane for each.
  template <class Math>
  Factor read(const Heads& tensor, const BothWays& target, const Factor& room) const {
    for (int64_t i = 0; i < count; ++i) read_row(row(tensor, i), target.width, target.rows.at(i));
    clear(target.rows.from(count), lanes - count);
    // Rounding comes first, so that half as many words are transposed.
    const Dense words{target.lanes.data, round_up(target.rows.stride / 2, kLanes)};
    const Factor rows = Math::by_rows({target.rows, lanes, target.width}, {words, room.steps});
    const Dense result = Math::kIsRounded ? room.words : target.lanes;
    transpose(rows.words.data, lanes, rows.words.stride, result.data, kBlockQueries);
    return {result, rows.steps};
  }

  // Writes each lane of `source`, times its factor.
  void write(const BothWays& source, const float* factors, const Heads& tensor) const {
    const Dense& rows = source.rows;
    transpose(source.lanes.data, rows.stride, kBlockQueries, rows.data, rows.stride);
    for (int64_t i = 0; i < count; ++i) {
      const Row target = row(tensor, i);
      for_each_vector(source.width, [&](int64_t col, int64_t some) LORAPASS_INLINE_LAMBDA {
        target.write(col, some, load(rows.at(i, col)) * factors[i]);
      });
    }
  }

  void write_zeros(const Heads& tensor, int64_t width) const {
    for (int64_t i = 0; i < count; ++i) {
      std::memset(row(tensor, i).data, 0, width * element_bytes(tensor.encoding));
    }
  }

  bool sees_keys() const { return any_.first < any_.end; }

  // The queries to prefetch beside these keys, so that all are spread over the block's keys.
  KeyRange share_of(int64_t key, int64_t keys) const {
    const int64_t total = any_.end - any_.first;
    return {kBlockQueries * most(key - any_.first, 0) / total,
            kBlockQueries * (key + keys - any_.first) / total};
  }

  // Fetches some queries' rows. They lie too far apart for the CPU to guess them.
  void prefetch(const Heads& tensor, int64_t width, const KeyRange& some) const {
    for (int64_t i = some.first; i < least(some.end, count); ++i) {
      prefetch_bytes(row(tensor, i).data, width * element_bytes(tensor.encoding));
    }
  }

  // Calls `visit(first, count)` for the blocks of the keys that any query attends to. None starts
  // within a word, or within a matrix unit's tile.
  template <class Math, class Visit>
  void for_each_key_block(Visit visit) const {
    const int64_t first = any_.first / Math::kFirstKeyUnit * Math::kFirstKeyUnit;
    for (int64_t key = first, count; key < any_.end; key += count) {
      count = least(Math::keys_in_block(key, any_.end - first), any_.end - key);
      visit(key, count);
    }
  }

  // Sets the scores outside each query's range to minus infinity.
  void hide(const Dense& scores, int64_t first_key, int64_t keys) const {
    for (int64_t j = 0; j < keys; ++j) {
      const auto key = static_cast<int32_t>(first_key + j);
      if (all_.first <= key && key < all_.end) continue;
      for (int64_t at = 0; at < lanes; at += kLanes) {
        const Ints is_seen = (load<Ints>(firsts_ + at) <= key) & (key < load<Ints>(ends_ + at));
        store(scores.at(j, at), is_seen ? load(scores.at(j, at)) : splat(-kInfinity));
      }
    }
  }

  int64_t count, lanes;
  int64_t place;  // of its first query, in `[batch, key_heads, queries, group]`
  int64_t heads[kBlockQueries], tokens[kBlockQueries];

 private:
  int64_t row_;
  int32_t firsts_[kBlockQueries] = {}, ends_[kBlockQueries] = {};
  KeyRange any_, all_;  // the keys that any query attends to, and that all do
};

// Calls `visit(block, next)`. The block after the last has no queries.
template <class Visit>
void for_each_query_block(const AttentionCall& call, const AttentionTask& task, Visit visit) {
  int64_t first = task.slice * kBlockQueries;
  for (QueryBlock block(call, task, first); block.count > 0;) {
    const QueryBlock next(call, task, first += task.slices * kBlockQueries);
    visit(block, next);
    block = next;
  }
}

constexpr int64_t kKeysAhead = 8;

LORAPASS_INLINE void prefetch_key(const Heads& tensor, const AttentionTask& task, int64_t key,
                                  int64_t width) {
  prefetch_bytes(row_of(tensor, task.row, task.key_head, key).data,
                 width * element_bytes(tensor.encoding));
}

// A matrix for the keys and one for the values. A matrix unit also writes the rows that pad them.
struct KeysAndValues {
  KeysAndValues(Arena& arena, const AttentionCall& call, int64_t count)
      : keys(arena.take(round_up(count, kLanes), call.key_width)),
        values(arena.take(round_up(count, kLanes), call.value_width)) {}

  void read(const AttentionCall& call, const AttentionTask& task) const {
    for (int64_t j = 0; j < task.keys; ++j) {
      const int64_t key = task.first_key + j;
      if (j + kKeysAhead < task.keys) {
        prefetch_key(call.key, task, key + kKeysAhead, call.key_width);
        prefetch_key(call.value, task, key + kKeysAhead, call.value_width);
      }
      read_row(row_of(call.key, task.row, task.key_head, key), call.key_width, keys.at(j));
      read_row(row_of(call.value, task.row, task.key_head, key), call.value_width, values.at(j));
    }
  }

  Dense keys, values;
};

}  // namespace lorapass::LORAPASS_PATH
