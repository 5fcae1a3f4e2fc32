// Runs the instructions of a formula: see `kernels/formula.py`.
//
// The tensors go through it in tiles. A register holds one value of the formula for a whole tile,
// so an instruction is one short loop in the first cache, and only loads and stores reach memory.
#pragma once

#include "ops/functions.h"
#include "pointwise/abi.h"

namespace lorapass::LORAPASS_PATH {

constexpr int64_t kTileElements = 512, kMostTileRows = 32;

struct TileShape {
  int64_t rows, cols;
  int64_t stride;  // of a register's rows, in whole vectors
};

inline TileShape tile_shape(const FormulaCall& call) {
  const int64_t width = call.shape[3];
  const int64_t cols = call.group_size ? width : even_piece(width, kTileElements, kLanes);
  const int64_t stride = round_up(cols, kLanes);
  return {least(most(kTileElements / stride, 1), kMostTileRows), cols, stride};
}

// A further cache line keeps the registers from all starting in the same cache sets.
inline int64_t register_floats(const TileShape& tile) {
  return round_up(tile.rows * tile.stride, kLineFloats) + kLineFloats;
}

// A thread's registers, one more for intermediate values, and where each one's values are.
inline int64_t formula_scratch(const FormulaCall& call) {
  return (call.registers + 1) * register_floats(tile_shape(call)) +
         round_up(call.registers * sizeof(float*) / sizeof(float), kLineFloats);
}

class FormulaRun {
 public:
  FormulaRun(const FormulaCall& call, float* scratch)
      : call_(call),
        tile_(tile_shape(call)),
        size_(register_floats(tile_)),
        registers_(scratch),
        values_(reinterpret_cast<const float**>(scratch + (call.registers + 1) * size_)) {}

  void run_rows(int64_t first, int64_t end) {
    const int64_t* const shape = call_.shape;
    Place next{first / shape[2] / shape[1], first / shape[2] % shape[1], first % shape[2]};
    for (int64_t row = first; row < end; row += rows_) {
      rows_ = least(tile_.rows, end - row);
      for (int64_t at = 0; at < rows_; ++at) {
        places_[at] = next;
        if (++next.inner < shape[2]) continue;
        next.inner = 0;
        if (++next.middle == shape[1]) next = {next.outer + 1, 0, 0};
      }
      for (first_col_ = 0; first_col_ < shape[3]; first_col_ += tile_.cols) {
        cols_ = least(tile_.cols, shape[3] - first_col_);
        stride_ = round_up(cols_, kLanes);
        for (int64_t i = 0; i < call_.instruction_count; ++i) execute(call_.instructions[i]);
      }
    }
  }

 private:
  struct Place {
    int64_t outer, middle, inner;
  };

  void execute(const FormulaStep& step) {
    const float p = step.constants[0], q = step.constants[1];
    const auto small = [](Floats x) { return minus_magnitude(x); };
    switch (step.operation) {
      case Operation::kLoad:
        return load_tile(call_.tensors[step.integer], step.result);
      case Operation::kStore:
        return store_tile(call_.tensors[step.integer], values_[step.inputs[0]]);
      case Operation::kConstant:
        return fill(step.result, [=](int64_t) { return splat(p); });
      case Operation::kAffine:
        return fill(step.result, [=, x = values_[step.inputs[0]]](int64_t at) {
          return multiply_add(load(x + at), splat(p), splat(q));
        });
      case Operation::kAdd:
        return combine(step, [](Floats a, Floats b) { return a + b; });
      case Operation::kSubtract:
        return combine(step, [](Floats a, Floats b) { return a - b; });
      case Operation::kMultiply:
        return combine(step, [](Floats a, Floats b) { return a * b; });
      case Operation::kMinimum:
        return combine(step, [](Floats a, Floats b) { return (b < a) | (b != b) ? b : a; });
      case Operation::kLess:
        return combine(step, [](Floats a, Floats b) { return a < b ? splat(1) : Floats{}; });
      case Operation::kSelect:
        return fill(step.result, [test = values_[step.inputs[0]], yes = values_[step.inputs[1]],
                                  no = values_[step.inputs[2]]](int64_t at) {
          return load(test + at) != 0 ? load(yes + at) : load(no + at);
        });
      case Operation::kClamp:
        return apply(step, values_[step.inputs[0]], [=](Floats x, Floats) {
          const Floats value = x < p ? splat(p) : x > q ? splat(q) : x;
          return Sloped{value, value == x ? splat(1) : Floats{}};
        });
      case Operation::kLeakyRelu:
        return apply(step, values_[step.inputs[0]], [=](Floats x, Floats) {
          return Sloped{x < 0 ? (p ? x * p : Floats{}) : x, x > 0 ? splat(1) : splat(p)};
        });
      case Operation::kSigmoid:
        return apply_with_exponential<sigmoid_from>(step, small);
      case Operation::kSoftplus:
        return apply_with_exponential<softplus_from>(step, small);
      case Operation::kSilu:
        return apply_with_exponential<swish_from<Silu>>(step, small);
      case Operation::kTanhGelu:
        return apply_with_exponential<swish_from<TanhGelu>>(
            step, [](Floats x) { return minus_magnitude(TanhGelu::z(x)); });
      case Operation::kGelu:
        return apply_with_exponential<gelu_from>(step, [](Floats x) { return x * x * -0.5f; });
      case Operation::kTanh:
        return apply_with_exponential<tanh_from>(
            step, [](Floats x) { return 2 * minus_magnitude(x); });
      case Operation::kExpm1:
        return apply_with_exponential<expm1_from>(step, [](Floats x) { return x; });
      case Operation::kNorm:
        return normalize<false>(step);
      case Operation::kNormGradient:
        return normalize<true>(step);
    }
  }

  // The register's own memory, which from now on has its values.
  float* claim(int64_t index) {
    float* const own = registers_ + index * size_;
    values_[index] = own;
    return own;
  }

  template <class ValueAt>
  LORAPASS_INLINE void fill(int64_t index, ValueAt value_at) {
    float* const result = claim(index);
    const int64_t end = rows_ * stride_;
#pragma GCC unroll 4
    for (int64_t at = 0; at < end; at += kLanes) store(result + at, value_at(at));
  }

  template <class Function>
  LORAPASS_INLINE void combine(const FormulaStep& step, Function function) {
    const float *const a = values_[step.inputs[0]], *const b = values_[step.inputs[1]];
    fill(step.result, [=](int64_t at) { return function(load(a + at), load(b + at)); });
  }

  // `function` takes an element and the one of `helpers` in its place.
  template <class Function>
  LORAPASS_INLINE void apply(const FormulaStep& step, const float* helpers, Function function) {
    const float* const x = values_[step.inputs[0]];
    const auto at = [=](int64_t i) LORAPASS_INLINE_LAMBDA {
      return function(load(x + i), load(helpers + i));
    };
    if (step.slope < 0) {
      return fill(step.result, [=](int64_t i) LORAPASS_INLINE_LAMBDA { return at(i).value; });
    }
    float* const slopes = claim(step.slope);
    fill(step.result, [=](int64_t i) LORAPASS_INLINE_LAMBDA {
      const Sloped found = at(i);
      store(slopes + i, found.slope);
      return found.value;
    });
  }

  // In two short loops. One long chain would fill the scheduler.
  template <Sloped (*kFunction)(Floats, Floats), class Exponent>
  LORAPASS_INLINE void apply_with_exponential(const FormulaStep& step, Exponent exponent) {
    const float* const x = values_[step.inputs[0]];
    float* const exponentials = registers_ + call_.registers * size_;
    const int64_t end = rows_ * stride_;
#pragma GCC unroll 2
    for (int64_t at = 0; at < end; at += kLanes) {
      store(exponentials + at, two_to_the(exponent(load(x + at)) * kLog2E));
    }
    apply(step, exponentials,
          [](Floats value, Floats helper) LORAPASS_INLINE_LAMBDA { return kFunction(value, helper); });
  }

  // With r = 1 / sqrt(mean(c^2) + epsilon), where c is x, less its mean if the norm is centered:
  //
  //     y = c r      dx = r (g - c r^2 mean(g c)), less r mean(g) if it is centered
  template <bool kIsGradient>
  void normalize(const FormulaStep& step) {
    const float *const xs = values_[step.inputs[0]], *const gs = values_[step.inputs[kIsGradient]];
    float* const results = claim(step.result);
    const int64_t size = step.integer;
    const float epsilon = step.constants[0];
    const bool is_centered = step.constants[1];
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t at = row * stride_; at < row * stride_ + cols_; at += size) {
        const float *const x = xs + at, *const g = gs + at;
        const float mean = is_centered ? mean_of(size, [=](int64_t i) { return load(x + i); }) : 0;
        const auto c = [=](int64_t i) { return load(x + i) - mean; };
        const float variance = mean_of(size, [=](int64_t i) { return c(i) * c(i); });
        const float r = 1 / __builtin_sqrtf(variance + epsilon);
        float along = 0, shift = 0;
        if (kIsGradient) {
          along = mean_of(size, [=](int64_t i) { return load(g + i) * c(i); }) * r * r;
          if (is_centered) shift = mean_of(size, [=](int64_t i) { return load(g + i); });
        }
        float* const result = results + at;
        for_each_vector(size, [=](int64_t i, int64_t count) LORAPASS_INLINE_LAMBDA {
          const Floats y = kIsGradient ? (load(g + i) - shift - c(i) * along) * r : c(i) * r;
          store_some(result + i, Encoding::kFloat32, count, y);
        });
      }
    }
  }

  // It reads whole vectors, for which a register has room behind its last row.
  template <class ValueAt>
  static LORAPASS_INLINE float mean_of(int64_t size, ValueAt value_at) {
    Floats sums[4] = {};
    int64_t at = 0;
    for (; at + 4 * kLanes <= size; at += 4 * kLanes) {
      LORAPASS_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] += value_at(at + i * kLanes);
    }
    for (; at + kLanes <= size; at += kLanes) sums[0] += value_at(at);
    float total = sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    if (at < size) {
      const Floats rest = value_at(at);
      for (int lane = 0; lane < size - at; ++lane) total += rest[lane];
    }
    return total / size;
  }

  char* address_in(const FormulaTensor& tensor, int64_t row) const {
    const Place& place = places_[row];
    const int64_t* const strides = tensor.strides;
    const int64_t at = place.outer * strides[0] + place.middle * strides[1] +
                       place.inner * strides[2] + first_col_ * strides[3];
    const int64_t bytes = tensor.encoding == Encoding::kInt8 ? 1 : element_bytes(tensor.encoding);
    return static_cast<char*>(tensor.data) + at * bytes;
  }

  void load_tile(const FormulaTensor& tensor, int64_t index) {
    const int64_t step = tensor.strides[3], cols = cols_;
    const Encoding encoding = tensor.encoding;
    // A norm of groups may read beyond its last one.
    const bool is_in_vectors = rows_ == 1 && cols == stride_ && !(call_.group_size % kLanes);
    if (is_in_vectors && step == 1 && encoding == Encoding::kFloat32) {
      values_[index] = reinterpret_cast<const float*>(address_in(tensor, 0));
      return;
    }
    float* target = claim(index);
    for (int64_t row = 0; row < rows_; ++row, target += stride_) {
      char* const data = address_in(tensor, row);
      store(target + stride_ - kLanes, Floats{});
      if (encoding == Encoding::kInt8) {
        gather(target, cols, step, reinterpret_cast<const int8_t*>(data));
      } else if (step == 1) {
        for_each_vector(cols, [=](int64_t col, int64_t count) LORAPASS_INLINE_LAMBDA {
          store(target + col, Row{data, encoding}.read(col, count));
        });
      } else if (encoding == Encoding::kFloat32) {
        gather(target, cols, step, reinterpret_cast<const float*>(data));
      } else {
        gather(target, cols, step, reinterpret_cast<const uint16_t*>(data));
      }
    }
  }

  static float widened(float value) { return value; }
  static float widened(int8_t flag) { return flag; }
  static float widened(uint16_t bfloat16) {
    const uint32_t bits = uint32_t{bfloat16} << 16;
    return load<float>(&bits);
  }

  // The compiler vectorizes the loops whose step it knows.
  template <class Element>
  static void gather(float* __restrict target, int64_t cols, int64_t step, const Element* source) {
    const auto copy = [=](int64_t by) LORAPASS_INLINE_LAMBDA {
      for (int64_t col = 0; col < cols; ++col) target[col] = widened(source[col * by]);
    };
    step == 0 ? copy(0) : step == 1 ? copy(1) : step == 2 ? copy(2) : copy(step);
  }

  void store_tile(const FormulaTensor& tensor, const float* source) const {
    const int64_t step = tensor.strides[3];
    const Encoding encoding = tensor.encoding;
    for (int64_t row = 0; row < rows_; ++row, source += stride_) {
      char* const data = address_in(tensor, row);
      if (step == 1) {
        for_each_vector(cols_, [=](int64_t col, int64_t count) LORAPASS_INLINE_LAMBDA {
          Row{data, encoding}.write(col, count, load(source + col));
        });
      } else if (encoding == Encoding::kFloat32) {
        float* const target = reinterpret_cast<float*>(data);
        for (int64_t col = 0, cols = cols_; col < cols; ++col) target[col * step] = source[col];
      } else {
        uint16_t* const target = reinterpret_cast<uint16_t*>(data);
        for_each_vector(cols_, [=](int64_t col, int64_t count) LORAPASS_INLINE_LAMBDA {
          uint16_t halves[kLanes];
          store_bfloat16(halves, load(source + col));
          for (int lane = 0; lane < count; ++lane) target[(col + lane) * step] = halves[lane];
        });
      }
    }
  }

  const FormulaCall call_;
  const TileShape tile_;
  const int64_t size_;
  float* const registers_;
  const float** const values_;  // in a register's own memory, or still in a tensor
  // The present tile.
  Place places_[kMostTileRows];
  int64_t rows_ = 0, first_col_ = 0, cols_ = 0, stride_ = 0;
};

inline void formula(const FormulaCall& call, int64_t first, int64_t end, float* scratch) {
  FormulaRun(call, scratch).run_rows(first, end);
}

}  // namespace lorapass::LORAPASS_PATH
