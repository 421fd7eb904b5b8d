// Codes that index a table of short vectors. `pair` gets `lookup(bits, at)`, which returns the lane's pair of the
// entry whose index starts at bit `at`.
#pragma once

#include "formats/codes.h"
#include "tables.h"  // generated from the gguf package by cmake/tables.py

namespace nybble {

// A lane's pair of an entry. Every value in the tables is exact in bf16 and fp16.
template <class Table, class T>
NYBBLE_HOST_DEVICE uint32_t table_pair(uint32_t entry, uint32_t lane) {
  const int8_t* values = Table::values() + (entry * Table::kWidth + lane * 2 % Table::kWidth);
  return T::pack(values[0] * Table::kUnit, values[1] * Table::kUnit);
}

// Nibbles that index 16 levels. The table lists all pairs of levels, so one lookup dequantizes a byte.
template <class Pairs>
struct Levels : OnePlane<4> {
  using Table = Pairs;

  NYBBLE_HOST_DEVICE static constexpr Field field(int row, int column, int) {
    return {Registers::address(row, column & ~1) + column / 8 % 4 * 8 + column % 2 * 4, 0, 4};
  }
  template <class T>
  NYBBLE_HOST_DEVICE static uint32_t pair(const Registers& r, int j, auto lookup) {
    return lookup(r.word(j), j % 4 * 8);
  }
};

enum class Twist {
  kNone,
  kSigns,  // a sign for each value
  kShift,  // a bit that adds 1/8 to the whole vector, or subtracts it: to the table, the top bit of the index
};

// One code for 4 or 8 columns: an index in the low 16 bits, and the bits of the twist above it. A row's indices are a
// stream of bits that all four of its lanes read; signs are a plane.
template <class Vectors, int kIndexBits, Twist kTwist>
struct Codebook : Codes {
  using Code = uint32_t;
  using Table = Vectors;
  static constexpr bool kSigned = kTwist == Twist::kSigns, kShifted = kTwist == Twist::kShift;
  static constexpr int kWidth = Table::kWidth, kStep = kIndexBits + kShifted;
  static constexpr int kWords = ceil_div(kColumns / kWidth * kStep, 32), kStreamStart = kSigned ? 128 : 0;
  static constexpr int kRowBytes = 4 * kWords + kStreamStart / 8, kParts = 1 + (kSigned ? kWidth : kShifted);
  struct Registers {
    uint32_t stream[kWords + 1];
    Plane<1> signs;
  };

  NYBBLE_HOST_DEVICE static constexpr Field field(int row, int index, int part) {
    const int address = 8 * kStreamStart + 32 * kWords * row + kStep * index, column = index * kWidth + part - 1;
    if (part == 0) return {address, 0, kIndexBits};
    return {kSigned ? Plane<1>::address(row, column) + Plane<1>::position(column / 8) : address + kIndexBits, 15 + part,
            1};
  }
  NYBBLE_HOST_DEVICE static uint64_t window(const uint32_t* stream) { return uint64_t{stream[1]} << 32 | stream[0]; }
  NYBBLE_HOST_DEVICE static Registers load(const uint8_t* block, int lane) {
    const auto words = reinterpret_cast<const Words<kWords>*>(block + kStreamStart)[lane / 4];
    Registers r = {{}, kSigned ? Plane<1>::load(block, lane) : Plane<1>{}};
    NYBBLE_UNROLL
    for (int i = 0; i < kWords; ++i) r.stream[i] = words.at[i];
    // With two vectors to 8 columns, lanes 2 and 3 want the odd ones. One shift now keeps all later ones constant.
    NYBBLE_UNROLL
    for (int i = 0; i < (kWidth == 4 ? kWords : 0); ++i) r.stream[i] = window(r.stream + i) >> lane / 2 % 2 * kStep;
    return r;
  }
  template <class T>
  NYBBLE_HOST_DEVICE static uint32_t pair(const Registers& r, int j, auto lookup) {
    const int bit = j * (8 / kWidth) * kStep;
    const uint32_t values = lookup(window(r.stream + bit / 32), bit % 32);
    if constexpr (kSigned) return and_or(move_bit(r.signs.word(j), j, 15), 0x80008000, values);
    return values;
  }
};

}  // namespace nybble
