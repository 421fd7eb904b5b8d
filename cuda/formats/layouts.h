// The run-time layouts of weights. They are private: nothing that is saved depends on them.
//
// A matrix is [tiles of 8 rows][blocks along the row], padded with zero bytes. A block is its codes, then the scales of
// each row. Everything that a tile needs for a run of columns is therefore one contiguous copy.
#pragma once

#include "formats/codebooks.h"
#include "formats/scales.h"

namespace nybble {

constexpr int kTileRows = 8;

// Two numbers for each row, besides its blocks.
struct alignas(8) RowFactors {
  float multiplier;  // of the whole row: global and per-row scales end up here
  float gain;        // the power of two that brings the row's largest scale into [1, 2), so that fp16 has room for it

  // The lowest four bits of a stored gain hold a part of its Weight's mark: python/nybble/weights/marks.py.
  NYBBLE_HOST_DEVICE float exact_gain() const { return bit_cast<float>(bit_cast<uint32_t>(gain) & ~15u); }
};

// A gain is a power of two, so mirroring its exponent inverts it.
NYBBLE_HOST_DEVICE float inverse_of_gain(float gain) { return E8M0::value(254 - (bit_cast<uint32_t>(gain) >> 23)); }

template <class CodesTrait, class ScalesTrait>
struct Layout {
  using Codes = CodesTrait;
  using Scales = ScalesTrait;
  static constexpr Form kForm = Scales::kForm;
  static constexpr int kColumns = Codes::kColumns, kGroups = Scales::kGroups, kPairsPerGroup = kColumns / 8 / kGroups;
  static constexpr int kScaleBytes = kForm == Form::kBare ? 0 : sizeof(Scales);
  static constexpr int kBlockBytes = kTileRows * (Codes::kRowBytes + kScaleBytes);
  static_assert(kBlockBytes % 16 == 0, "copies move 16 bytes at a time");

  NYBBLE_HOST_DEVICE static constexpr int scales_offset(int row) {
    return kTileRows * Codes::kRowBytes + row * kScaleBytes;
  }
  NYBBLE_HOST_DEVICE static const Scales& scales(const uint8_t* block, int row) {
    return *reinterpret_cast<const Scales*>(block + scales_offset(row));
  }
};

// X(name, codes, scales). A name ends in the number of columns that share a scale, where that is a choice.
// clang-format off
#define NYBBLE_DENSE_LAYOUTS(X)                                                        \
  X(bf16,          Floats<Bf16, uint16_t>,                     Unscaled)               \
  X(fp16,          Floats<Fp16, uint16_t>,                     Unscaled)               \
  X(fp32,          Floats<Fp32, uint32_t>,                     Unscaled)
#define NYBBLE_MINIFLOAT_LAYOUTS(X)                                                    \
  X(e2m1_e4m3_16,  E2M1Codes,                                  Plain<E4M3, uint8_t, 8>)   \
  X(e2m1_fp16_16,  E2M1Codes,                                  Plain<Fp16, uint16_t, 8>)  \
  X(e2m1_fp16_128, E2M1Codes,                                  Plain<Fp16, uint16_t, 1>)  \
  X(e2m1_e8m0_32,  E2M1Codes,                                  Plain<E8M0, uint8_t, 4>)   \
  X(e4m3_e8m0_32,  E4M3Codes,                                  Plain<E8M0, uint8_t, 4>)   \
  X(e4m3_fp32_128, E4M3Codes,                                  Plain<Fp32, uint32_t, 1>)
#define NYBBLE_INTEGER_LAYOUTS(X)                                                      \
  X(int4_128,      Integers<4>,                                ZeroPoints<1>)          \
  X(int4_32,       Integers<4>,                                ZeroPoints<4>)          \
  X(int4_fp32_128, Integers<4>,                                WideZeroPoints<1>)      \
  X(int4_fp32_32,  Integers<4>,                                WideZeroPoints<4>)      \
  X(int8_32,       Bytes,                                      ZeroPoints<4>)          \
  X(int8_fp32_32,  Bytes,                                      WideZeroPoints<4>)      \
  X(q4_1,          Integers<4>,                                Minimums)               \
  X(q5_0,          Integers<5>,                                Plain<Fp16, uint16_t, 4>)  \
  X(q5_1,          Integers<5>,                                Minimums)               \
  X(int4_zeros_32, Integers<4>,                                FloatZeroPoints)        \
  X(q1_0,          Signs,                                      Plain<Fp16, uint16_t, 1>)  \
  X(q2_0,          Integers<2, 1>,                             Plain<Fp16, uint16_t, 2>)
#define NYBBLE_NESTED_LAYOUTS(X)                                                       \
  X(tq2_0,         Integers<2, 1>,                             Plain<Fp16, uint16_t, 1>)  \
  X(q2_k,          Integers<2>,                                NestedMinimums<8, uint8_t>)   \
  X(q3_k,          Integers<3>,                                Nested<8>)              \
  X(q4_k,          Integers<4>,                                NestedMinimums<4, uint16_t>)  \
  X(q5_k,          Integers<5>,                                NestedMinimums<4, uint16_t>)  \
  X(q6_k,          Integers<6>,                                Nested<8>)
#define NYBBLE_CODEBOOK_LAYOUTS(X)                                                     \
  X(iq4_nl,        Levels<tables::Iq4>,                        Plain<Fp16, uint16_t, 4>)  \
  X(iq4_xs,        Levels<tables::Iq4>,                        Nested<4>)              \
  X(iq3_s,         Codebook<tables::Iq3S, 9, Twist::kSigns>,   NestedOdd<4>)           \
  X(iq3_xxs,       Codebook<tables::Iq3Xxs, 8, Twist::kSigns>, NestedOdd<4>)           \
  X(iq2_s,         Codebook<tables::Iq2S, 10, Twist::kSigns>,  NestedOdd<8>)           \
  X(iq2_xs,        Codebook<tables::Iq2Xs, 9, Twist::kSigns>,  NestedOdd<8>)           \
  X(iq2_xxs,       Codebook<tables::Iq2Xxs, 8, Twist::kSigns>, NestedOdd<4>)           \
  X(iq1_m,         Codebook<tables::Iq1, 11, Twist::kShift>,   NestedOdd<8>)           \
  X(iq1_s,         Codebook<tables::Iq1, 11, Twist::kShift>,   NestedOdd<4>)           \
  X(tq1_0,         Codebook<tables::Ternary, 7, Twist::kNone>, Plain<Fp16, uint16_t, 1>)
#define NYBBLE_LOW_BIT_LAYOUTS(X)                                                      \
  NYBBLE_MINIFLOAT_LAYOUTS(X) NYBBLE_INTEGER_LAYOUTS(X) NYBBLE_NESTED_LAYOUTS(X) NYBBLE_CODEBOOK_LAYOUTS(X)
#define NYBBLE_LAYOUTS(X) NYBBLE_DENSE_LAYOUTS(X) NYBBLE_LOW_BIT_LAYOUTS(X)
// clang-format on

enum class LayoutId : int32_t {
#define NYBBLE_ENUMERATE(name, ...) name,
  NYBBLE_LAYOUTS(NYBBLE_ENUMERATE) kCount
#undef NYBBLE_ENUMERATE
};

namespace layouts {
#define NYBBLE_DEFINE(name, ...)                    \
  struct name : Layout<__VA_ARGS__> {               \
    static constexpr LayoutId kId = LayoutId::name; \
    static constexpr const char* kName = #name;     \
  };
NYBBLE_LAYOUTS(NYBBLE_DEFINE)
#undef NYBBLE_DEFINE
}  // namespace layouts

// Returns visitor(L{}) for the layout L that has this id.
template <class Visitor>
auto visit_layout(LayoutId id, Visitor visitor) {
  switch (id) {
    default:
#define NYBBLE_CASE(name, ...) \
  case LayoutId::name:         \
    return visitor(layouts::name{});
      NYBBLE_LAYOUTS(NYBBLE_CASE)
#undef NYBBLE_CASE
  }
}

// One matrix, or a stack of them with the same shape.
struct WeightView {
  LayoutId layout;
  uint8_t* data;
  RowFactors* factors;  // [matrices, 8 * tiles]; the megakernel leaves them out for bf16
  int64_t matrices, rows, blocks;

  NYBBLE_HOST_DEVICE int64_t tiles() const { return ceil_div<int64_t>(rows, kTileRows); }
};

}  // namespace nybble
