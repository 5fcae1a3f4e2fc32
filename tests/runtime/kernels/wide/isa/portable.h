// Stands in for the portable path, with the shape of the AVX-512 ones and every arithmetic. So any
// CPU can test the shared templates as those paths use them.
#pragma once

#include "isa/emulated_lanes.h"

#define LORAPASS_HAS_INT16
#define LORAPASS_HAS_INT8
