// Dropout, compiled for one instruction set.
#pragma once

#include "dropout/abi.h"
#include "launch.h"

namespace lorapass {

struct DropoutTable {
  void (*draw_kept)(const DrawCall&);
  RowFunction<DropCall> drop;
};

}  // namespace lorapass
