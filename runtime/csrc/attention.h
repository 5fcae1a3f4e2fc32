// Attention, divided among threads. Both directions may throw std::bad_alloc, before they write.
#pragma once

#include "operations.h"

namespace lorapass {

void attention_forward(const Operations& operations, const AttentionCall& call);
void attention_backward(const Operations& operations, const AttentionCall& call);

// See `lorapass_find_ranges`.
bool find_ranges(const uint8_t* mask, int64_t rows, int64_t keys, KeyRange* ranges);

}  // namespace lorapass
