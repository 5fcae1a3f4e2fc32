// The engines of one path. The build compiles this file once for each.
#include "engine.h"

#include "tiles/blocked.h"
#include "tiles/dots.h"
#include "tiles/transpose.h"

#ifdef LORAPASS_HAS_INT16
#include "tiles/int16/blocked.h"
#endif

namespace lorapass::LORAPASS_PATH {
namespace {

constexpr int64_t kPageBytes = 4096;

template <class Math>
void compute(const Product& product, const Region& region, char* memory) {
  Scratch& scratch = *reinterpret_cast<Scratch*>(memory);
  if (suits_dots(product)) {
    compute_dots<Math>(product, region, scratch);
  } else {
    compute_blocked<Math>(product, region, scratch);
  }
}

template <class Math>
int64_t spin(int64_t operations) {
  constexpr int kChains = kTileRows * kTileVectors;
  constexpr int64_t kPerRound = 2 * kChains * kPerVector<Math>;
  // Volatile, so that the compiler can neither fold nor drop the work.
  volatile float opaque = 0;
  Floats sums[kChains];
  LORAPASS_UNROLL
  for (int i = 0; i < kChains; ++i) sums[i] = splat(opaque);
  const Floats factor = splat(opaque);
  const int64_t rounds = operations / kPerRound;
  for (int64_t round = 0; round < rounds; ++round) {
    LORAPASS_UNROLL
    for (int i = 0; i < kChains; ++i) sums[i] = Math::dot(sums[i], factor, sums[i]);
  }
  LORAPASS_UNROLL
  for (int i = 0; i < kChains; ++i) opaque = sums[i][0];
  return rounds * kPerRound;
}

template <class Math>
constexpr Engine kEngine = {kTileRows,        kTileCols,     round_up(sizeof(Scratch), kPageBytes),
                            block_cols<Math>, compute<Math>, transpose,
                            spin<Math>};

#ifdef LORAPASS_HAS_INT16
int64_t block_cols_int16(const Product& product) {
  return int16::suits(product) ? int16::block_cols(product) : block_cols<Float32>(product);
}

void compute_int16(const Product& product, const Region& region, char* memory) {
  if (int16::suits(product)) {
    int16::compute(product, region, *reinterpret_cast<int16::Scratch*>(memory));
  } else {
    compute<Float32>(product, region, memory);
  }
}

// The microkernel itself, on a tile that stays in L1.
int64_t spin_int16(int64_t operations) {
  constexpr int64_t kWords = 4096 / kTileCols, kPerTile = 4 * kWords * kTileRows * kTileCols;
  const int16::RoundedStrip strip{};
  alignas(kLineBytes) float panel[kWords * kTileCols] = {};
  const int16::Tile tile{&strip, kWords, panel, panel, {}, panel};
  const Sink sink{reinterpret_cast<char*>(panel), 0, Encoding::kFloat32, 1, nullptr, 0};
  for (int64_t i = 0; i < operations / kPerTile; ++i)
    int16::multiply_tile<kTileVectors>(tile, sink);
  return operations / kPerTile * kPerTile;
}

constexpr Engine kInt16Engine = {
    kTileRows,        kTileCols,     round_up(sizeof(int16::Scratch), kPageBytes),
    block_cols_int16, compute_int16, transpose,
    spin_int16};
#endif

}  // namespace

const Engine* engine(Arithmetic arithmetic) {
#ifdef LORAPASS_HAS_BFLOAT16
  if (arithmetic == Arithmetic::kBfloat16) return &kEngine<Bfloat16>;
#endif
#ifdef LORAPASS_HAS_INT16
  if (arithmetic == Arithmetic::kInt16) return &kInt16Engine;
#endif
  return arithmetic == Arithmetic::kFloat32 ? &kEngine<Float32> : nullptr;
}

}  // namespace lorapass::LORAPASS_PATH
