// Reading a weight whose layout is known only at run time, with no shared memory to spare for codebooks.
#pragma once

#include "weights/blocks.h"

namespace nybble {

// Calls visitor(L{}) for a low-bit layout.
NYBBLE_DEVICE void visit_low_bit(LayoutId id, auto visitor) {
  switch (id) {
    default:
#define NYBBLE_CASE(name, ...) \
  case LayoutId::name:         \
    return visitor(layouts::name{});
      NYBBLE_LOW_BIT_LAYOUTS(NYBBLE_CASE)
#undef NYBBLE_CASE
  }
}

// One value of a matrix that is bf16 and has no factors, or low-bit.
NYBBLE_DEVICE float weight_value(const WeightView& w, int row, int column) {
  if (w.layout == LayoutId::bf16) {
    const BlockRow<layouts::bf16> source(w, 0, row, column / layouts::bf16::kColumns);
    return Bf16::value(source.get(column % layouts::bf16::kColumns));
  }
  const float multiplier = w.factors[row].multiplier;
  float value;
  visit_low_bit(w.layout, [&]<class L>(L) {
    using Reader = Dequantize<L, Bf16>;
    const BlockRow<L> source(w, 0, row, column / L::kColumns);
    const int lane = source.row * 4 + column / 2 % 4, pair = column % L::kColumns / 8;
    const float code = Reader::code(L::Codes::load(source.block, lane), pair, column % 2, lane);
    value = Reader::scaled(code, source.scales().at(pair / L::kPairsPerGroup));
  });
  return value * multiplier;
}

}  // namespace nybble
