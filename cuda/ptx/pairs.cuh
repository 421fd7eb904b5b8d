// Arithmetic on two 16-bit floats in one register, and the bit operations that make them.
#pragma once

#include "ptx/convert.cuh"

namespace nybble::ptx {

template <Dtype kType>
NYBBLE_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t d;
  if constexpr (kType == Dtype::kFloat16) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  } else if constexpr (Arch::kBf16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  } else {
    auto half = [&](auto widen) { return fmaf(widen(a), widen(b), widen(c)); };
    d = pack_bf16(half([](uint32_t x) { return __uint_as_float(x << 16); }),
                  half([](uint32_t x) { return __uint_as_float(x & 0xffff0000); }));
  }
  return d;
}

// One half in both places. ptxas folds this into an operand of the instruction that uses it.
template <int kHalf>
NYBBLE_DEVICE uint32_t spread(uint32_t pair) {
  uint32_t both;
  if constexpr (kHalf == 0) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }" : "=r"(both) : "r"(pair));
  } else {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }" : "=r"(both) : "r"(pair));
  }
  return both;
}

// (a & mask) | b in one instruction. Left to itself, the compiler spends two when both are constants.
NYBBLE_DEVICE uint32_t and_or(uint32_t a, uint32_t mask, uint32_t b) {
  uint32_t d;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(d) : "r"(a), "r"(mask), "r"(b));
  return d;
}

}  // namespace nybble::ptx
