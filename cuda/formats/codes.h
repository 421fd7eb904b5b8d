// How a block's codes are stored, and how a lane turns them into operands of the tensor cores.
//
// A block is 8 rows by kColumns. Lane 4g + c dequantizes row g, and its pair j is columns 8j + 2c and 8j + 2c + 1, as
// mma and wgmma want them. A trait has two independent faces: `field` says where each bit of a code is stored, for
// packing, and `pair` is the fast way back. A pair holds exactly (code + kOffset<T>) * 2^-kShortfall<T>.
#pragma once

#include <type_traits>

#include "formats/numbers.h"

namespace nybble {

// `width` bits of a code, from bit `from` up, which are stored at bit `address` of the block.
struct Field {
  int address, from, width;
};

template <int N>
struct alignas(N % 4 == 0   ? 16
               : N % 2 == 0 ? 8
                            : 4) Words {
  uint32_t at[N];
};

struct NoTable {
  static constexpr int kEntries = 0, kWidth = 2;
  static constexpr float kUnit = 0;
  NYBBLE_HOST_DEVICE static const int8_t* values() { return nullptr; }
};

// What most traits have in common.
struct Codes {
  using Code = uint8_t;
  using Table = NoTable;
  static constexpr int kColumns = 128;
  static constexpr int kWidth = 1;   // columns per code
  static constexpr int kParts = 1;   // fields per code
  static constexpr int kCenter = 0;  // the code that means zero, unless the scales say otherwise
  template <class T>
  static constexpr int kOffset = 0;
  template <class T>
  static constexpr int kShortfall = 0;
};

// kBits of each of a lane's 32 codes. The two codes of a pair lie at the same place in the two halves of a word, so one
// shift and one mask serve both. Lanes follow each other, in pieces of up to 16 bytes that load without bank conflicts.
template <int kBits>
struct Plane {
  static constexpr int kPiece = kBits < 4 ? kBits : 4, kPairsPerWord = 16 / kBits;
  Words<kPiece> pieces[kBits / kPiece];

  // Of the half-word that holds the code.
  NYBBLE_HOST_DEVICE static constexpr int address(int row, int column) {
    const int lane = row * 4 + column / 2 % 4, word = column / 8 / kPairsPerWord;
    return ((word / kPiece * 32 + lane) * kPiece + word % kPiece) * 32 + column % 2 * 16;
  }
  NYBBLE_HOST_DEVICE static constexpr int position(int pair) { return pair % kPairsPerWord * kBits; }

  NYBBLE_HOST_DEVICE static Plane load(const uint8_t* block, int lane) {
    Plane plane;
    NYBBLE_UNROLL
    for (int i = 0; i < kBits / kPiece; ++i)
      plane.pieces[i] = reinterpret_cast<const Words<kPiece>*>(block)[i * 32 + lane];
    return plane;
  }
  NYBBLE_HOST_DEVICE uint32_t word(int pair) const {
    return pieces[pair / kPairsPerWord / kPiece].at[pair / kPairsPerWord % kPiece];
  }
};

template <int kBits>
struct OnePlane : Codes {
  static constexpr int kRowBytes = 16 * kBits;
  using Registers = Plane<kBits>;

  NYBBLE_HOST_DEVICE static constexpr Field field(int row, int column, int) {
    return {Registers::address(row, column) + Registers::position(column / 8), 0, kBits};
  }
  NYBBLE_HOST_DEVICE static Registers load(const uint8_t* block, int lane) { return Registers::load(block, lane); }
};

// In the float 2^kMantissaBits the last place is 1, so ORing a small integer into it adds that integer.
template <class T>
constexpr uint32_t kIntegerMagic = ((T::kBias + T::kMantissaBits) << T::kMantissaBits) * 0x10001;

// Unsigned integers of 2 to 6 bits: a plane of 2 or 4, and a second one for any others.
template <int kBits, int kZero = 1 << (kBits - 1)>
struct Integers : Codes {
  static constexpr int kLow = kBits < 4 ? 2 : 4, kHigh = kBits - kLow;
  static constexpr int kRowBytes = 16 * kBits, kParts = kHigh ? 2 : 1, kCenter = kZero;
  template <class T>
  static constexpr int kOffset = 1 << T::kMantissaBits;
  using Low = Plane<kLow>;
  using High = Plane<kHigh ? kHigh : 1>;
  struct Registers {
    Low low;
    High high;
  };

  NYBBLE_HOST_DEVICE static constexpr Field field(int row, int column, int part) {
    if (part == 0) return {Low::address(row, column) + Low::position(column / 8), 0, kLow};
    return {1024 * kLow + High::address(row, column) + High::position(column / 8), kLow, kHigh};
  }
  NYBBLE_HOST_DEVICE static Registers load(const uint8_t* block, int lane) {
    return {Low::load(block, lane), kHigh ? High::load(block + 128 * kLow, lane) : High{}};
  }
  template <class T>
  NYBBLE_HOST_DEVICE static uint32_t pair(const Registers& r, int j, auto) {
    const uint32_t low = and_or(r.low.word(j) >> Low::position(j), ((1 << kLow) - 1) * 0x10001, kIntegerMagic<T>);
    if constexpr (kHigh == 0) return low;
    return and_or(move_bit(r.high.word(j), High::position(j), kLow), ((1 << kHigh) - 1) * 0x10001 << kLow, low);
  }
};

// A set bit is 1, and a clear one is -1.
struct Signs : OnePlane<1> {
  template <class T>
  NYBBLE_HOST_DEVICE static uint32_t pair(const Registers& r, int j, auto) {
    return and_or(move_bit(~r.word(j), Registers::position(j), 15), 0x80008000, T::kOnes);
  }
};

// bf16 has room for only 7 bits under the magic number, so the top bit picks what is subtracted: 256 or 128.
struct Bytes : OnePlane<8> {
  static constexpr int kCenter = 128;
  template <class T>
  static constexpr int kOffset = T::kType == Dtype::kFloat16 ? 1024 : -128;

  template <class T>
  NYBBLE_HOST_DEVICE static uint32_t pair(const Registers& r, int j, auto) {
    const uint32_t word = r.word(j) >> Registers::position(j);
    if constexpr (T::kType == Dtype::kFloat16) return and_or(word, 0x00ff00ff, kIntegerMagic<T>);
    return T::sub(and_or(word, 0x007f007f, kIntegerMagic<T>), and_or(~word, 0x00800080, kIntegerMagic<T>));
  }
};

// A small float becomes a T when its sign moves to the top and the rest across the border of T's exponent and mantissa.
// That leaves it short by the difference of the biases, which the scale makes up.
template <class Small, class T>
NYBBLE_HOST_DEVICE uint32_t widen(uint32_t word, int sign_at, int magnitude_at) {
  constexpr int kTarget = T::kMantissaBits - Small::kMantissaBits;
  constexpr uint32_t kMagnitudes = (Small::kSign - 1) * 0x10001 << kTarget;
  const uint32_t signs = move_bit(word, sign_at, 15), magnitudes = move_bit(word, magnitude_at, kTarget);
  if (15 - sign_at == kTarget - magnitude_at) return signs & (0x80008000 | kMagnitudes);
  return and_or(magnitudes, kMagnitudes, signs & 0x80008000);
}

// The four codes of a half-word are woven so that, for bf16, one is already in place and another is one shift away.
struct E2M1Codes : OnePlane<4> {
  static constexpr int kParts = 2;
  template <class T>
  static constexpr int kShortfall = T::kBias - E2M1::kBias;

  NYBBLE_HOST_DEVICE static constexpr int sign_at(int pair) { return 0xdecf >> pair % 4 * 4 & 15; }
  NYBBLE_HOST_DEVICE static constexpr int magnitude_at(int pair) { return 0x9036 >> pair % 4 * 4 & 15; }

  NYBBLE_HOST_DEVICE static constexpr Field field(int row, int column, int part) {
    const int half = Registers::address(row, column);
    return part == 0 ? Field{half + magnitude_at(column / 8), 0, 3} : Field{half + sign_at(column / 8), 3, 1};
  }
  template <class T>
  NYBBLE_HOST_DEVICE static uint32_t pair(const Registers& r, int j, auto) {
    // For the third code, one multiplication makes both shifts, and what else it moves collides with nothing.
    if (T::kType == Dtype::kBfloat16 && magnitude_at(j) == 0) return (r.word(j) & 0x40074007) * (2 + 64) & 0x81c081c0;
    return widen<E2M1, T>(r.word(j), sign_at(j), magnitude_at(j));
  }
};

struct E4M3Codes : OnePlane<8> {
  template <class T>
  static constexpr int kShortfall = T::kBias - E4M3::kBias;

  template <class T>
  NYBBLE_HOST_DEVICE static uint32_t pair(const Registers& r, int j, auto) {
    return widen<E4M3, T>(r.word(j), Registers::position(j) + 7, Registers::position(j));
  }
};

// Plain floats, in the 8 x 8 cores of formats/dense.h. Another type than T's is rounded to it.
template <class Number, class Bits>
struct Floats : Codes {
  using Code = Bits;
  static constexpr int kColumns = 64, kRowBytes = kColumns * sizeof(Bits);
  struct Registers {
    Words<sizeof(Bits) / 2> pairs[kColumns / 8];
  };

  NYBBLE_HOST_DEVICE static constexpr Field field(int row, int column, int) {
    constexpr int kBits = 8 * sizeof(Bits);
    return {(column / 8 * 64 + row * 8 + column % 8) * kBits, 0, kBits};
  }
  NYBBLE_HOST_DEVICE static Registers load(const uint8_t* block, int lane) {
    Registers r;
    NYBBLE_UNROLL
    for (int j = 0; j < kColumns / 8; ++j)
      r.pairs[j] = reinterpret_cast<const Words<sizeof(Bits) / 2>*>(block)[j * 32 + lane];
    return r;
  }
  NYBBLE_HOST_DEVICE static float value(const Registers& r, int j, int half) {
    return Number::value(sizeof(Bits) == 4 ? r.pairs[j].at[half * sizeof(Bits) / 4]
                                           : r.pairs[j].at[0] >> 16 * half & 0xffff);
  }
  template <class T>
  NYBBLE_HOST_DEVICE static uint32_t pair(const Registers& r, int j, auto) {
    if constexpr (std::is_same_v<T, Number>) return r.pairs[j].at[0];
    return T::pack(value(r, j, 0), value(r, j, 1));
  }
};

}  // namespace nybble
