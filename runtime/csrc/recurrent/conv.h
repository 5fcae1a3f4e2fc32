// A short causal convolution of each channel by itself, and its activation.
//
//   y[t] = silu(bias + sum over j of weight[j] * x[t - (taps - 1 - j) * dilation])
//
// Both directions walk from the first token to the last, with a window that holds a few tokens and
// the `reach` before them. Backward has a second window, in which the gradients of `x` add up.
#pragma once

#include "ops/functions.h"
#include "recurrent/dense.h"
#include "recurrent/table.h"

namespace lorapass::LORAPASS_PATH::recurrent {

class Conv {
 public:
  Conv(const ConvCall& call, const RecurrentTask& task, int64_t, Arena& arena)
      : call_(call),
        sequence_(task.sequence),
        first_col_(task.block * call.block),
        cols_(least(call.block, call.x.cols - first_col_)),
        reach_((call.taps - 1) * call.dilation),
        weights_(arena.matrix(call.taps + 1, cols_)),
        grad_weights_(arena.matrix(call.taps + 1, cols_)),
        inputs_(arena.matrix(reach_ + kTokens, cols_)),
        grad_inputs_(arena.matrix(reach_ + kTokens, cols_)),
        sums_(arena.matrix(kTokens, cols_)),
        grads_(arena.matrix(most(kTokens, reach_), cols_)) {}

  void forward(const Run& range) {
    start();
    for (int64_t token = range.first; token < range.end; token += kTokens) {
      const Window window = tokens(token, least(kTokens, range.end - token));
      convolve(window);
      if (call_.has_silu) {
        fill(sums_, window.rows, cols_, [sums = sums_](int64_t i, int64_t col) {
          const Floats z = load(sums.at(i, col));
          return z * sigmoid_of(z).value;
        });
      }
      write_window(sums_, call_.result, window);
      advance(inputs_, window.rows);
    }
    if (call_.sequences.final) write_window(inputs_, state(call_.sequences.final), whole_state());
  }

  void backward(const Run& range) {
    start();
    clear(grad_inputs_, reach_ + kTokens);
    clear(grad_weights_, call_.taps + 1);
    for (int64_t token = range.first; token < range.end; token += kTokens) {
      const Window window = tokens(token, least(kTokens, range.end - token));
      read_window(call_.result, window, grads_);
      if (call_.has_silu || call_.grad_weight) convolve(window);
      if (call_.has_silu) {
        fill(grads_, window.rows, cols_, [sums = sums_, grads = grads_](int64_t i, int64_t col) {
          const Floats z = load(sums.at(i, col));
          const Sloped sigmoid = sigmoid_of(z);
          return load(grads.at(i, col)) * multiply_add(z, sigmoid.slope, sigmoid.value);
        });
      }
      spread(window.rows);
      if (call_.grad_weight) add_weight_grads(window.rows);
      write_grads(range, token, window.rows);
      advance(inputs_, window.rows);
      advance(grad_inputs_, window.rows);
      clear(grad_inputs_.from(reach_), window.rows);
    }
    if (call_.sequences.grad_final) {
      read_window(state(call_.sequences.grad_final), whole_state(), grads_);
      for (int64_t i = 0; i < reach_; ++i) add_scaled(grad_inputs_.at(i), 1, grads_.at(i), cols_);
    }
    write_grads(range, range.end, reach_);
    if (call_.grad_weight) {
      const int64_t rows = call_.taps + 1;
      write_window(grad_weights_, floats_as_matrix(call_.grad_weight, 0, call_.x.cols),
                   tokens(sequence_ * rows, rows));
    }
  }

 private:
  static constexpr int64_t kTokens = 8;

  LORAPASS_INLINE static Sloped sigmoid_of(Floats z) {
    return sigmoid_from(z, two_to_the(magnitude(z) * -kLog2E));
  }

  Window tokens(int64_t first, int64_t count) const { return {first, first_col_, count, cols_}; }
  Window whole_state() const { return tokens(0, reach_); }

  Matrix state(const float* states) const {
    return floats_as_matrix(states + sequence_ * reach_ * call_.x.cols, reach_, call_.x.cols);
  }

  void start() {
    const int64_t taps = call_.taps;
    clear(weights_, taps + 1);
    for (int64_t col = 0; col < cols_; ++col) {
      const float* const own = call_.weight + (first_col_ + col) * taps;
      for (int64_t tap = 0; tap < taps; ++tap) *weights_.at(tap, col) = own[tap];
      if (call_.bias) *weights_.at(taps, col) = call_.bias[first_col_ + col];
    }
    clear(inputs_, reach_);
    if (call_.sequences.initial) read_window(state(call_.sequences.initial), whole_state(), inputs_);
  }

  // Reads these tokens, and leaves in `sums_` what goes into the activation.
  void convolve(const Window& window) {
    read_window(call_.x, window, inputs_.from(reach_));
    const Dense weights = weights_, inputs = inputs_, sums = sums_;
    const int64_t taps = call_.taps, dilation = call_.dilation;
    // The rows that a short window lacks are summed too, and never read.
    clear(inputs.from(reach_ + window.rows), kTokens - window.rows);
    for (int64_t col = 0, cols = cols_; col < cols; col += kLanes) {
      Floats totals[kTokens];
      LORAPASS_UNROLL
      for (int i = 0; i < kTokens; ++i) totals[i] = load(weights.at(taps, col));
      for (int64_t tap = 0; tap < taps; ++tap) {
        const Floats weight = load(weights.at(tap, col));
        LORAPASS_UNROLL
        for (int i = 0; i < kTokens; ++i) {
          totals[i] = multiply_add(weight, load(inputs.at(i + tap * dilation, col)), totals[i]);
        }
      }
      LORAPASS_UNROLL
      for (int i = 0; i < kTokens; ++i) store(sums.at(i, col), totals[i]);
    }
  }

  // Adds the gradient of each sum to those of the tokens that it read.
  void spread(int64_t rows) {
    for (int64_t tap = 0; tap < call_.taps; ++tap) {
      const Dense totals = grad_inputs_.from(tap * call_.dilation);
      fill(totals, rows, cols_, [=, weight = weights_.at(tap), grads = grads_](int64_t i, int64_t col) {
        return multiply_add(load(weight + col), load(grads.at(i, col)), load(totals.at(i, col)));
      });
    }
  }

  void add_weight_grads(int64_t rows) {
    for (int64_t i = 0; i < rows; ++i) {
      const float* const grad = grads_.at(i);
      for (int64_t tap = 0; tap < call_.taps; ++tap) {
        float* const total = grad_weights_.at(tap);
        fill_row(total, cols_, [=, x = inputs_.at(i + tap * call_.dilation)](int64_t col) {
          return multiply_add(load(grad + col), load(x + col), load(total + col));
        });
      }
      add_scaled(grad_weights_.at(call_.taps), 1, grad, cols_);
    }
  }

  // The window's first rows are complete. They belong to the tokens from `token - reach` on, of
  // which those before the range are the initial state.
  void write_grads(const Run& range, int64_t token, int64_t rows) const {
    const int64_t done = token - range.first, of_state = least(most(reach_ - done, 0), rows);
    if (call_.sequences.grad_initial) {
      write_window(grad_inputs_, state(call_.sequences.grad_initial), tokens(done, of_state));
    }
    write_window(grad_inputs_.from(of_state), call_.grad_x,
                 tokens(token - reach_ + of_state, rows - of_state));
  }

  void advance(const Dense& window, int64_t rows) const {
    std::memmove(window.data, window.at(rows), reach_ * window.stride * sizeof(float));
  }

  const ConvCall& call_;
  const int64_t sequence_, first_col_, cols_, reach_;
  const Dense weights_, grad_weights_;  // a row for each tap, and then the bias
  const Dense inputs_, grad_inputs_, sums_, grads_;
};

}  // namespace lorapass::LORAPASS_PATH::recurrent
