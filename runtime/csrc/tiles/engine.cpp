// The engines of one path. The build compiles this file once for each.
#include "engine.h"

#include "tiles/blocked.h"
#include "tiles/dots.h"
#include "tiles/integer/blocked.h"
#include "tiles/thin.h"
#include "tiles/transpose.h"

#ifdef LORAPASS_HAS_INT16
#include "tiles/integer/int16.h"
#endif
#ifdef LORAPASS_HAS_INT8
#include "tiles/integer/int8.h"
#endif

namespace lorapass::LORAPASS_PATH {
namespace {

constexpr int64_t kPageBytes = 4096;

template <class Math>
void compute(const Product& product, const Region& region, Desk& desk) {
  Scratch& scratch = *reinterpret_cast<Scratch*>(desk.scratch);
  if (suits_dots(product)) {
    compute_dots<Math>(product, region, scratch);
  } else if (Math::kEncoding == Encoding::kFloat32 && thin::suits(product)) {
    thin::compute(product, region, scratch);
  } else {
    compute_blocked<Math>(product, region, desk);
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

// `Plain` is the arithmetic of the products that integers do not suit.
template <class Format, class Plain>
int64_t integer_block_cols(const Product& product) {
  return integer::suits(product) ? integer::block_cols<Format>(product) : block_cols<Plain>(product);
}

template <class Format, class Plain>
void integer_compute(const Product& product, const Region& region, Desk& desk) {
  (integer::suits(product) ? integer::compute<Format> : compute<Plain>)(product, region, desk);
}

template <class Format, class Plain = Float32>
constexpr Engine kIntegerEngine = {kTileRows,
                                   kTileCols,
                                   round_up(sizeof(integer::Scratch<Format>), kPageBytes),
                                   integer_block_cols<Format, Plain>,
                                   integer_compute<Format, Plain>,
                                   transpose,
                                   integer::spin<Format>};

}  // namespace

const Engine* engine(Arithmetic arithmetic) {
#ifdef LORAPASS_HAS_BFLOAT16
  if (arithmetic == Arithmetic::kBfloat16) return &kEngine<Bfloat16>;
#endif
#ifdef LORAPASS_HAS_INT16
  if (arithmetic == Arithmetic::kInt16) return &kIntegerEngine<int16::Format>;
#endif
#if defined LORAPASS_HAS_INT8 && defined LORAPASS_HAS_BFLOAT16
  if (arithmetic == Arithmetic::kInt8) return &kIntegerEngine<int8::Format, Bfloat16>;
#elif defined LORAPASS_HAS_INT8
  if (arithmetic == Arithmetic::kInt8) return &kIntegerEngine<int8::Format>;
#endif
  return arithmetic == Arithmetic::kFloat32 ? &kEngine<Float32> : nullptr;
}

}  // namespace lorapass::LORAPASS_PATH
