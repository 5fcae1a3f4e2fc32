// A matrix unit that lets torch multiply: its `brgemm` runs code that oneDNN generates for the CPU.
#pragma once

#include "abi.h"
#include "tile_product.h"

namespace lorapass {

// See `tiles/matrix/unit.h` for what a unit offers. Each new shape of a product is compiled once.
struct TorchUnit {
  static void acquire();
  static void release();
  static void multiply(const TileProduct& product);
};

void connect_torch(const TorchFunctions& functions);
bool is_torch_connected();
// Checks a few small products.
TorchVerdict try_torch();
// Whether torch has thrown since this was last asked.
bool has_torch_failed();

}  // namespace lorapass
