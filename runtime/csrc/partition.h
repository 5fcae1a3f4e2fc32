// Divides products among the threads of a team.
#pragma once

#include <vector>

#include "engine.h"
#include "team.h"

namespace lorapass {

// Computes this worker's share, and waits for nobody. Each element is summed by one thread, in an
// order that does not depend on the size of the team.
void compute_share(const Engine& engine, const std::vector<Product>& products, Worker worker,
                   WorkQueue& queue);

}  // namespace lorapass
