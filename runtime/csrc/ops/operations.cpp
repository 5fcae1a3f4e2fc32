// The operations of one path. The build compiles this file once for each.
#include "ops/attention.h"
#include "ops/gate.h"
#include "ops/norm.h"
#include "ops/quantize.h"
#include "ops/rotary.h"
#include "ops/scan.h"

namespace lorapass::LORAPASS_PATH {

extern const Operations operations = {
    attention_sizes, attention_forward, attention_backward, write_key_grads, rms_norm,
    gate,            rotary,            scan_logits,        quantize};

}  // namespace lorapass::LORAPASS_PATH
