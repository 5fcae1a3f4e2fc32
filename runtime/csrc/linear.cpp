// The formulas of `kernels/interface.py`, as products. Masks here only zero elements. Their factor
// 1 / (1 - p) goes into h and u, where it costs nothing and adds no rounding.
#include "linear.h"

#include <atomic>
#include <deque>
#include <utility>
#include <vector>

#include "integers.h"
#include "partition.h"
#include "rounding.h"
#include "scratch.h"
#include "team.h"

namespace lorapass {
namespace {

constexpr int64_t kSharesPerWorker = 3;

// Products that do not depend on each other, and all that they point to.
class Batch {
 public:
  Product& add(const Matrix& output, std::vector<Term> terms) {
    const std::vector<Term>& kept = terms_.emplace_back(std::move(terms));
    Product product{};
    product.rows = output.rows;
    product.cols = output.cols;
    product.terms = kept.data();
    product.term_count = static_cast<int64_t>(kept.size());
    product.output = output;
    product.factor = 1;
    return products_.emplace_back(product);
  }

  // `output` gets the transpose of the product.
  Product& add_transposed(const Matrix& output, std::vector<Term> terms) {
    Product& product = add(output, std::move(terms));
    std::swap(product.rows, product.cols);
    product.output_is_transposed = true;
    return product;
  }

  bool empty() const { return products_.empty(); }

  void list_rounding(const Engine& engine, Rounding& rounding) {
    for (std::size_t i = 0; i < products_.size(); ++i) {
      for (Term& term : terms_[i]) rounding.add(engine, products_[i], term);
    }
  }

  void compute(const Engine& engine, Worker worker, WorkQueue& queue) const {
    compute_share(engine, products_, worker, queue);
  }

 private:
  std::deque<std::vector<Term>> terms_;
  std::vector<Product> products_;
};

struct Transposition {
  Matrix source;
  Matrix target;

  void compute(const Engine& engine, Worker worker) const {
    const int64_t share = round_up(ceil_div(source.rows, worker.count), kLineFloats);
    const int64_t row = worker.index * share;
    if (row >= source.rows) return;
    engine.transpose(static_cast<float*>(source.data) + row * source.cols,
                     least(share, source.rows - row), source.cols,
                     static_cast<float*>(target.data) + row, target.stride);
  }
};

// Gives each thread a queue with `bytes` of the scratch. Those that are done help the others.
template <class Work>
void run_with_queues(int64_t threads, char* scratch, int64_t bytes, Work work) {
  std::vector<WorkQueue> queues(threads);
  run_team(threads, [&](Worker worker) {
    WorkQueue& own = queues[worker.index];
    own.scratch = scratch + worker.index * bytes;
    work(worker, own);
    own.close();
    own.help(queues.data(), worker.count);
  });
}

Matrix floats(float* data, int64_t rows, int64_t cols) {
  return {data, rows, cols, cols, Encoding::kFloat32, nullptr};
}

bool has_a(const Part& part) { return part.rank && part.halves != Halves::kOnlyB; }

bool has_b(const Part& part) { return part.rank && part.halves != Halves::kOnlyA; }

const Mask* mask_of(const Part& part) { return part.mask.threshold ? &part.mask : nullptr; }

Operand plain(const Matrix& matrix) { return {matrix, 1, nullptr}; }

Operand input(const Matrix& matrix, const Mask* mask = nullptr) {
  return {matrix, 1, mask, nullptr, true};
}

Term times(const Operand& left, const Operand& right) { return {left, right, false, nullptr}; }

Term times_transposed(const Operand& left, const Operand& right) {
  return {left, right, true, nullptr};
}

}  // namespace

void linear_forward(const Engine& engine, const LinearCall& call, const Part* parts) {
  const Matrix& x = call.x;
  Batch projections, outputs;
  for (const Part* part = parts; part != parts + call.part_count; ++part) {
    std::vector<Term> terms{{input(x), plain(part->weight), !part->weight_is_transposed, nullptr}};
    const Matrix h = floats(part->projection, x.rows, part->rank);
    if (has_a(*part)) {
      const Matrix a = floats(part->a, part->rank, x.cols);
      projections.add(h, {times_transposed(input(x, mask_of(*part)), plain(a))}).factor =
          part->mask.kept_factor;
    }
    if (has_b(*part)) {
      const Matrix b = floats(part->b, part->output.cols, part->rank);
      terms.push_back(times_transposed(plain(h), {b, static_cast<float>(part->scale), nullptr}));
    }
    Product& y = outputs.add(part->output, std::move(terms));
    y.bias = part->bias;
    y.accumulate = call.accumulate;
  }
  const int64_t private_bytes = call.threads * engine.scratch_bytes;
  char* scratch = reserve_scratch(private_bytes + Rounding::kBytes);
  Rounding rounding(call.threads, scratch + private_bytes);
  projections.list_rounding(engine, rounding);
  outputs.list_rounding(engine, rounding);
  run_with_queues(call.threads, scratch, engine.scratch_bytes, [&](Worker worker, WorkQueue& own) {
    rounding.compute(own.scratch);
    if (!projections.empty()) {
      projections.compute(engine, worker, own);
      wait_for_team();
    }
    outputs.compute(engine, worker, own);
  });
}

void linear_backward(const Engine& engine, const Engine& for_grad_x, const LinearCall& call,
                     const Part* parts) {
  const Matrix& x = call.x;
  const Part* const end = parts + call.part_count;
  const int64_t tokens = parts->output.rows;
  const auto padded_size = [&](const Part& part) {
    return round_up(tokens * part.rank, kLineFloats);
  };
  int64_t shared_floats = 0;  // u, u^T and h^T of each adapter
  for (const Part* part = parts; part != end; ++part) shared_floats += 3 * padded_size(*part);
  const int64_t own_bytes = most(engine.scratch_bytes, for_grad_x.scratch_bytes);
  const int64_t private_bytes = call.threads * own_bytes;
  char* scratch = reserve_scratch(private_bytes + Rounding::kBytes + shared_floats * sizeof(float));
  float* shared = reinterpret_cast<float*>(scratch + private_bytes + Rounding::kBytes);

  Batch projections, adapter_grads, input_grad;
  std::vector<Transposition> transpositions;
  std::vector<Term> terms, masked_terms;
  for (const Part* part = parts; part != end; ++part) {
    const Matrix& g = part->output;
    terms.push_back({input(g), plain(part->weight), part->weight_is_transposed != 0, nullptr});
    if (!part->rank) continue;
    const int64_t rank = part->rank, size = padded_size(*part);
    const bool is_whole = part->halves == Halves::kBoth;
    const Matrix u = floats(is_whole ? shared : part->grad_projection, tokens, rank);
    const Matrix u_t = floats(shared + size, rank, tokens);
    const Matrix h_t = floats(shared + 2 * size, rank, tokens);
    shared += 3 * size;
    // The u that passes between halves is without the mask's factor.
    const float kept_in_u = is_whole ? part->mask.kept_factor : 1;
    const float kept_later = is_whole ? 1 : part->mask.kept_factor;
    if (has_b(*part)) {
      projections.add(u, {times(input(g), plain(floats(part->b, g.cols, rank)))}).factor =
          part->scale * kept_in_u;
      transpositions.push_back({floats(part->projection, tokens, rank), h_t});
      const Matrix grad_b = floats(part->grad_b, g.cols, rank);
      adapter_grads.add_transposed(grad_b, {times(plain(h_t), plain(g))}).factor = part->scale;
    }
    if (!has_a(*part)) continue;
    transpositions.push_back({u, u_t});
    const Matrix grad_a = floats(part->grad_a, rank, x.cols);
    adapter_grads.add(grad_a, {times(plain(u_t), input(x, mask_of(*part)))}).factor = kept_later;
    const Operand a{floats(part->a, rank, x.cols), kept_later, nullptr};
    const Term through_a{plain(u), a, false, mask_of(*part)};
    (through_a.result_mask ? masked_terms : terms).push_back(through_a);
  }
  // A masked term is summed apart, so it must not come between the others.
  terms.insert(terms.end(), masked_terms.begin(), masked_terms.end());
  input_grad.add(call.grad_x, std::move(terms)).accumulate = call.accumulate;

  Rounding rounding(call.threads, scratch + private_bytes);
  input_grad.list_rounding(for_grad_x, rounding);
  projections.list_rounding(engine, rounding);
  adapter_grads.list_rounding(engine, rounding);

  std::atomic<int64_t> next_share{0}, transposed{0};
  run_with_queues(call.threads, scratch, own_bytes, [&](Worker worker, WorkQueue& own) {
    rounding.compute(own.scratch);
    if (!adapter_grads.empty()) {
      projections.compute(engine, worker, own);
      wait_for_team();
      for (const Transposition& each : transpositions) each.compute(engine, worker);
    }
    ++transposed;
    input_grad.compute(for_grad_x, worker, own);
    while (transposed < worker.count) give_way();
    // Whoever is done first takes more of these.
    const int64_t shares = worker.count > 1 ? kSharesPerWorker * worker.count : 1;
    for (int64_t share; (share = next_share++) < shares;) {
      adapter_grads.compute(engine, {share, shares}, own);
    }
  });
}

}  // namespace lorapass
