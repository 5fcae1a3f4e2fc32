// Integer helpers. They are static, unlike std::min, so that the linker can never hand a copy
// compiled for a wide instruction set to code that must run everywhere.
#pragma once

#include <cstdint>

namespace lorapass {

// A cache line.
constexpr int kLineBytes = 64;
constexpr int64_t kLineFloats = kLineBytes / sizeof(float);

static constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static constexpr int64_t most(int64_t a, int64_t b) { return a < b ? b : a; }
static constexpr int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }
static constexpr int64_t round_up(int64_t count, int64_t unit) {
  return ceil_div(count, unit) * unit;
}

// The size, a multiple of `unit`, that cuts `count` into the fewest even pieces within `limit`.
static constexpr int64_t even_piece(int64_t count, int64_t limit, int64_t unit) {
  const int64_t units = most(ceil_div(count, unit), 1);
  return ceil_div(units, ceil_div(units, most(limit / unit, 1))) * unit;
}

}  // namespace lorapass
