// The 16-bit types that a tier's tensor cores take.
#pragma once

#include <type_traits>

#include "arch.cuh"
#include "formats/numbers.h"

namespace nybble {

using Native = std::conditional_t<Arch::kBf16, Bf16, Fp16>;

namespace NYBBLE_TIER {

[[noreturn]] void refuse_bf16(const char* op);

// Like visit_half, for the operands of an MMA.
void visit_operands(const char* op, Dtype dtype, auto visitor) {
  if (dtype == Dtype::kFloat16) return visitor(Fp16{});
  if constexpr (Arch::kBf16) return visitor(Bf16{});
  refuse_bf16(op);
}

}  // namespace NYBBLE_TIER

// The power of two that brings a peak into [2^14, 2^15), where fp16 keeps every bit of bf16 for 31 binades below it.
NYBBLE_DEVICE float gain_for_fp16(float peak) {
  const int exponent = (bit_cast<uint32_t>(peak) >> 23 & 0xff) - 127;
  return power_of_two(least(14 - exponent, 60));
}

}  // namespace nybble
