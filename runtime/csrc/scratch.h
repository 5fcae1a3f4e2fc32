// Working memory that outlives a call, so that its pages are faulted in once.
#pragma once

#include <cstdint>

namespace lorapass {

// At least `bytes` of page-aligned memory, which belongs to the calling thread until it asks again
// or ends. Throws std::bad_alloc.
char* reserve_scratch(int64_t bytes);

}  // namespace lorapass
