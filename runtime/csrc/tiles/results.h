// Takes the sums of one chunk to their place. Between chunks they wait in fp32 scratch, so each
// element of the output is rounded and written once.
#pragma once

#include "tiles/dropout.h"
#include "tiles/microkernel.h"

namespace lorapass::LORAPASS_PATH {

class Results {
 public:
  // `partials` has room for `region`, with rows padded to whole vectors.
  Results(const Product& product, const Chunk& chunk, const Region& region, float* partials)
      : product_(product),
        chunk_(chunk),
        region_(region),
        partials_(partials),
        stride_(round_up(region.cols, kLanes)) {}

  // Whether the microkernel can finish the tile by itself, through `direct_sink`.
  bool is_direct(const Region& tile) const {
    if (chunk_.result_mask || tile.cols % kLanes) return false;
    if (chunk_.is_last && product_.output_is_transposed) return false;
    if (!chunk_.is_first || !product_.accumulate) return true;
    return !product_.bias && product_.output.encoding == Encoding::kFloat32;
  }

  Sink direct_sink(const Region& tile) const {
    const Matrix& output = product_.output;
    float* partial = partial_at(tile.row, tile.col);
    Sink sink{reinterpret_cast<char*>(partial), 4 * stride_, Encoding::kFloat32, product_.factor,
              partial, stride_};
    if (chunk_.is_first && product_.accumulate) {
      sink.addend = reinterpret_cast<float*>(address_of(output, tile.row, tile.col));
      sink.addend_stride = output.stride;
    } else if (chunk_.is_first) {
      sink.addend = product_.bias ? product_.bias + tile.col : nullptr;
      sink.addend_stride = 0;
    }
    if (chunk_.is_last) {
      sink.target = address_of(output, tile.row, tile.col);
      sink.stride_bytes = output.stride * element_bytes(output.encoding);
      sink.encoding = output.encoding;
    }
    return sink;
  }

  // Finishes any tile from its sums, whose rows are `kTileCols` apart.
  void finish(const Region& tile, const float* sums) const {
    for (int64_t r = 0; r < tile.rows; ++r, sums += kTileCols) {
      const int64_t row = tile.row + r;
      if (chunk_.result_mask) {
        const RowMask mask(*chunk_.result_mask, row);
        for (int64_t at = 0; at < tile.cols; at += kLanes) {
          const Floats kept = mask.apply(load(sums + at), tile.col + at);
          finish_vector(kept, row, tile.col + at, tile.cols - at);
        }
      } else {
        for (int64_t at = 0; at < tile.cols; at += kLanes) {
          finish_vector(load(sums + at), row, tile.col + at, tile.cols - at);
        }
      }
    }
  }

 private:
  float* partial_at(int64_t row, int64_t col) const {
    return partials_ + (row - region_.row) * stride_ + (col - region_.col);
  }

  LORAPASS_INLINE void finish_vector(Floats value, int64_t row, int64_t col, int64_t count) const {
    const Matrix& output = product_.output;
    value *= product_.factor;
    if (chunk_.is_first) {
      if (product_.bias) value += load_some(product_.bias + col, Encoding::kFloat32, count);
      if (product_.accumulate) {
        value += load_some(address_of(output, row, col), output.encoding, count);
      }
    } else {
      value += load(partial_at(row, col));
    }
    if (!chunk_.is_last) {
      store(partial_at(row, col), value);
    } else if (product_.output_is_transposed) {
      float* target = static_cast<float*>(output.data) + col * output.stride + row;
      for (int lane = 0; lane < least(count, kLanes); ++lane) {
        target[lane * output.stride] = value[lane];
      }
    } else {
      store_some(address_of(output, row, col), output.encoding, count, value);
    }
  }

  const Product& product_;
  const Chunk& chunk_;
  const Region region_;
  float* const partials_;
  const int64_t stride_;
};

}  // namespace lorapass::LORAPASS_PATH
