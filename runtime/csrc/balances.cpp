#include "balances.h"

#include "team.h"

namespace lorapass {

void Balances::add(const Engine& engine, const Product& product, Term& term) {
  if (!engine.balance || !product.rows || !product.cols) return;
  const int64_t depth = term.left.matrix.cols, steps = engine.rounded_steps(product, term);
  if (!steps) return;
  term.balance = factors_.emplace_back(depth).data();
  for (int64_t first = 0; first < depth; first += steps) {
    pieces_.push_back({&engine, &term, first, least(steps, depth - first)});
  }
}

void Balances::compute(char* scratch) {
  if (pieces_.empty()) return;
  for (std::size_t index; (index = next_++) < pieces_.size();) {
    const Piece& piece = pieces_[index];
    piece.engine->balance(*piece.term, piece.first, piece.count, scratch);
  }
  wait_for_team();
}

}  // namespace lorapass
