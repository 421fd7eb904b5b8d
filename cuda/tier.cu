#include <runtime.cuh>  // by the search path, on which the emulator puts its own first
#include <string>

#include "errors.h"
#include "formats/native.cuh"

#define NYBBLE_QUOTE_TEXT(text) #text
#define NYBBLE_QUOTE(macro) NYBBLE_QUOTE_TEXT(macro)

namespace nybble::NYBBLE_TIER {

void refuse_bf16(const char* op) {
  throw TypeError(std::string(op) + ": the activations are bfloat16, but the tensor cores of the tier sm_" +
                  std::to_string(Arch::kVersion) + " take only float16; cast them first");
}

Tier tier() {
  return {.name = NYBBLE_QUOTE(NYBBLE_TIER),
          .oldest = NYBBLE_TIER_OLDEST,
          .newest = NYBBLE_TIER_NEWEST,
          .cuda_version = CUDART_VERSION,
          .native = Arch::kNative,
          .has_fp4 = Arch::kFp4,
          .linear_tiles = linear_tiles(),
          .capability = capability,
          .current_device = current_device,
          .prefers_fp8 = prefers_fp8,
          .decode = decode,
          .quantize = quantize,
          .read = read,
          .copy = copy_memory,
#define NYBBLE_ENTRY(name, Params) .name = name,
          NYBBLE_LAUNCHERS(NYBBLE_ENTRY)
#undef NYBBLE_ENTRY
  };
}

}  // namespace nybble::NYBBLE_TIER
