// The forward and quick backward of linears that share an input. Both may throw std::bad_alloc,
// before they write anything.
#pragma once

#include "engine.h"

namespace lorapass {

void linear_forward(const Engine& engine, const LinearCall& call, const Part* parts);
void linear_backward(const Engine& engine, const Engine& for_grad_x, const LinearCall& call,
                     const Part* parts);

}  // namespace lorapass
