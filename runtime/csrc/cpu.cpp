// What this machine can run.
#include <unistd.h>

#include "engine.h"
#include "operations.h"

#ifdef LORAPASS_X86
#include <cpuid.h>
#endif

namespace lorapass {

#define LORAPASS_DECLARE_PATH(name)            \
  namespace name {                             \
  const Engine* engine(Arithmetic arithmetic); \
  extern const Operations operations;          \
  }
LORAPASS_DECLARE_PATH(avx512bf16)
LORAPASS_DECLARE_PATH(avx512vnni)
LORAPASS_DECLARE_PATH(avx512)
LORAPASS_DECLARE_PATH(avx2)
LORAPASS_DECLARE_PATH(portable)

#ifdef LORAPASS_X86
namespace {

struct Registers {
  unsigned eax, ebx, ecx, edx;
};

Registers cpuid(unsigned leaf, unsigned subleaf) {
  Registers result{};
  __get_cpuid_count(leaf, subleaf, &result.eax, &result.ebx, &result.ecx, &result.edx);
  return result;
}

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Each path needs everything that the narrower ones need.
Path widest_path() {
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xE0, kBf16 = 1 << 5;
  if (!has_all(cpuid(1, 0).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return Path::kPortable;
  // The system must also save the wide registers when it switches threads.
  unsigned saved, unused;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  const Registers extended = cpuid(7, 0);
  if (!has_all(saved, kYmmState) || !has_all(extended.ebx, bit_AVX2)) return Path::kPortable;
  const unsigned avx512 = bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
  if (!has_all(saved, kZmmState) || !has_all(extended.ebx, avx512)) return Path::kAvx2;
  if (!has_all(extended.ecx, bit_AVX512VNNI)) return Path::kAvx512;
  const bool has_bf16 = extended.eax >= 1 && has_all(cpuid(7, 1).eax, kBf16);
  return has_bf16 ? Path::kAvx512Bf16 : Path::kAvx512Vnni;
}

}  // namespace
#endif

const Engine* find_engine(Path path, Arithmetic arithmetic) {
#ifdef LORAPASS_X86
  static const Path widest = widest_path();
  if (path < widest) return nullptr;
#endif
#ifdef LORAPASS_HAS_avx512bf16
  if (path == Path::kAvx512Bf16) return avx512bf16::engine(arithmetic);
#endif
#ifdef LORAPASS_HAS_avx512vnni
  if (path == Path::kAvx512Vnni) return avx512vnni::engine(arithmetic);
#endif
#ifdef LORAPASS_HAS_avx512
  if (path == Path::kAvx512) return avx512::engine(arithmetic);
#endif
#ifdef LORAPASS_HAS_avx2
  if (path == Path::kAvx2) return avx2::engine(arithmetic);
#endif
  return path == Path::kPortable ? portable::engine(arithmetic) : nullptr;
}

const Operations* find_operations(Path path) {
  if (!find_engine(path, Arithmetic::kFloat32)) return nullptr;
#ifdef LORAPASS_HAS_avx512bf16
  if (path == Path::kAvx512Bf16) return &avx512bf16::operations;
#endif
#ifdef LORAPASS_HAS_avx512vnni
  if (path == Path::kAvx512Vnni) return &avx512vnni::operations;
#endif
#ifdef LORAPASS_HAS_avx512
  if (path == Path::kAvx512) return &avx512::operations;
#endif
#ifdef LORAPASS_HAS_avx2
  if (path == Path::kAvx2) return &avx2::operations;
#endif
  return &portable::operations;
}

bool has_amx() {
#ifdef LORAPASS_X86
  constexpr unsigned kAmxBf16 = 1 << 22;
  return has_all(cpuid(7, 0).edx, kAmxBf16);
#else
  return false;
#endif
}

int64_t cache_bytes() {
  constexpr int64_t kAssumed = 512 << 10;
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return reported;
#endif
  return kAssumed;
}

}  // namespace lorapass
