// Finds the code of a path, if this build has it and this machine can run it.
#include "engine.h"
#include "operations.h"
#include "processor.h"
#include "torch_unit.h"

namespace lorapass {

#define LORAPASS_DECLARE_CODE(name)                       \
  namespace name {                                        \
  const Engine* engine(Path path, Arithmetic arithmetic); \
  extern const Operations operations;                     \
  }
LORAPASS_DECLARE_CODE(amx)
LORAPASS_DECLARE_CODE(avx512bf16)
LORAPASS_DECLARE_CODE(avx512vnni)
LORAPASS_DECLARE_CODE(avx512)
LORAPASS_DECLARE_CODE(avx2)
LORAPASS_DECLARE_CODE(portable)
LORAPASS_DECLARE_CODE(amx_emulated)

namespace {

struct Code {
  Path path;
  Feature needs;
  const Engine* (*engine)(Path, Arithmetic);
  const Operations* operations;
};

// Of a path's entries, the first that can run is taken.
constexpr Code kCodes[] = {
#ifdef LORAPASS_HAS_amx
    {Path::kAmx, Feature::kAmx, amx::engine, &amx::operations},
    {Path::kOnednn, Feature::kAvx512Bf16, amx::engine, &amx::operations},
#endif
#ifdef LORAPASS_HAS_avx512bf16
    {Path::kAvx512Bf16, Feature::kAvx512Bf16, avx512bf16::engine, &avx512bf16::operations},
#endif
#ifdef LORAPASS_HAS_avx512vnni
    {Path::kAvx512Vnni, Feature::kAvx512Vnni, avx512vnni::engine, &avx512vnni::operations},
#endif
#ifdef LORAPASS_HAS_avx512
    {Path::kAvx512, Feature::kAvx512, avx512::engine, &avx512::operations},
#endif
#ifdef LORAPASS_HAS_avx2
    {Path::kAvx2, Feature::kAvx2, avx2::engine, &avx2::operations},
#endif
    {Path::kPortable, Feature::kNone, portable::engine, &portable::operations},
#ifdef LORAPASS_HAS_amx_emulated
    {Path::kAmxEmulated, Feature::kNone, amx_emulated::engine, &amx_emulated::operations},
    {Path::kOnednn, Feature::kNone, amx_emulated::engine, &amx_emulated::operations},
#endif
};

const Code* find_code(Path path) {
  if (path == Path::kAmx && !request_tiles()) return nullptr;
  if (path == Path::kOnednn && !is_torch_connected()) return nullptr;
  for (const Code& code : kCodes) {
    if (code.path == path && code.needs <= best_feature()) return &code;
  }
  return nullptr;
}

}  // namespace

const Engine* find_engine(Path path, Arithmetic arithmetic) {
  const Code* code = find_code(path);
  return code ? code->engine(path, arithmetic) : nullptr;
}

const Operations* find_operations(Path path) {
  const Code* code = find_code(path);
  return code ? code->operations : nullptr;
}

}  // namespace lorapass
