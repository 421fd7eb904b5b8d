// Reading a weight whose layout is known only at run time, with no shared memory to spare for codebooks.
#pragma once

#include "formats/native.cuh"
#include "weights/blocks.h"

namespace nybble {

// The engine's dense matrices. As bf16 they have no factors.
using NativeLayout = std::conditional_t<Arch::kBf16, layouts::bf16, layouts::fp16>;

struct AnyLayout {};

// Calls visitor(L{}) for a low-bit layout, which the caller may know.
template <class Known>
NYBBLE_DEVICE void visit_low_bit(LayoutId id, auto visitor) {
  if constexpr (!std::is_same_v<Known, AnyLayout>) {
    visitor(Known{});
  } else {
    switch (id) {
      default:
#define NYBBLE_CASE(name, ...) \
  case LayoutId::name:         \
    return visitor(layouts::name{});
        NYBBLE_LOW_BIT_LAYOUTS(NYBBLE_CASE)
#undef NYBBLE_CASE
    }
  }
}

// One value of one of the engine's matrices.
template <class Known>
NYBBLE_DEVICE float weight_value(const WeightView& w, int row, int column) {
  if (w.layout == NativeLayout::kId) {
    const BlockRow<NativeLayout> source(w, 0, row, column / NativeLayout::kColumns);
    return Native::value(source.get(column % NativeLayout::kColumns)) *
           (Arch::kBf16 ? 1.0f : w.factors[row].multiplier);
  }
  const float multiplier = w.factors[row].multiplier;
  float value;
  visit_low_bit<Known>(w.layout, [&]<class L>(L) {
    using Reader = Dequantize<L, Native>;
    const BlockRow<L> source(w, 0, row, column / L::kColumns);
    const int lane = source.row * 4 + column / 2 % 4, pair = column % L::kColumns / 8;
    const auto registers = L::Codes::load(source.block, lane);
    uint32_t bits = 0;
#pragma unroll
    for (int j = 0; j < L::kColumns / 8; ++j) {  // registers cannot be indexed at run time
      const uint32_t each = Reader::pair(registers, j, lane);
      bits |= j == pair ? each : 0;
    }
    const float code = Reader::code_in(bits, column % 2);
    value = Reader::scaled(code, source.scales().at(pair / L::kPairsPerGroup));
  });
  return value * multiplier;
}

}  // namespace nybble
