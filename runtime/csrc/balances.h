// The pieces of a call's terms that must be balanced before they are rounded to integers.
#pragma once

#include <atomic>
#include <deque>
#include <vector>

#include "engine.h"

namespace lorapass {

class Balances {
 public:
  // Gives `term` its `balance`, if the engine rounds it.
  void add(const Engine& engine, const Product& product, Term& term);
  // The whole team calls this, each with its scratch. It returns when all pieces are done.
  void compute(char* scratch);

 private:
  struct Piece {
    const Engine* engine;
    const Term* term;
    int64_t first;
    int64_t count;
  };

  std::deque<std::vector<float>> factors_;
  std::vector<Piece> pieces_;
  std::atomic<std::size_t> next_{0};
};

}  // namespace lorapass
