// A 16-bit matrix in shared memory, in the 8 x 8 cores of formats/dense.h, and its 16 x 16 tiles as operands of mma.
#pragma once

#include "formats/dense.h"
#include "formats/numbers.h"
#include "ptx/mma.cuh"
#include "ptx/tensor_copy.cuh"

namespace nybble {

using Operand = uint32_t[4];
using Sums = float[2][4];  // the left and right halves of a tile

template <class T>
NYBBLE_DEVICE void multiply_tile(Sums& sums, const Operand& a, const Operand& b) {
  ptx::mma<T::kType>(sums[0], a, b[0], b[1]);
  ptx::mma<T::kType>(sums[1], a, b[2], b[3]);
}

// A tile's sums lie in the lanes just as operand A does.
template <class T>
NYBBLE_DEVICE void round_tile(Operand& a, const Sums& sums) {
#pragma unroll
  for (int i = 0; i < 4; ++i) a[i] = T::pack(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
}

// Where register i of a lane's operand A lies in its tile. It holds this column and the next.
NYBBLE_DEVICE int row_in_tile(int lane, int i) { return lane / 4 + i % 2 * 8; }
NYBBLE_DEVICE int column_in_tile(int lane, int i) { return lane % 4 * 2 + i / 2 * 8; }

template <int kColumns>
struct Cores {
  uint8_t* data;
  int lane;

  NYBBLE_DEVICE uint16_t* at(int row, int column) const {
    return reinterpret_cast<uint16_t*>(data) + Dense::offset(row, column, kColumns);
  }

  // The product is a * b^T, so both have the summed dimension along their rows, unless they are loaded transposed.
  NYBBLE_DEVICE void load_a(Operand& a, int row, int column) const { ptx::load_matrices(a, down(row, column)); }
  NYBBLE_DEVICE void load_b(Operand& b, int row, int column) const { ptx::load_matrices(b, across(row, column)); }
  NYBBLE_DEVICE void load_a_transposed(Operand& a, int row, int column) const {
    ptx::load_matrices_transposed(a, across(row, column));
  }
  NYBBLE_DEVICE void load_b_transposed(Operand& b, int row, int column) const {
    ptx::load_matrices_transposed(b, down(row, column));
  }

  NYBBLE_DEVICE void store(const Sums& sums, int row, int column) const {
    Operand pairs;
    round_tile<Bf16>(pairs, sums);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      *reinterpret_cast<uint32_t*>(tile(row, column) + i % 2 * 16 * kColumns + i / 2 * 128 + lane * 4) = pairs[i];
  }

  // Starts the copy of `rows` x `columns`, padded with zeros. source(row, column) is the address of 8 columns.
  template <int kRows, int kThreads>
  NYBBLE_DEVICE void request(unsigned thread, int rows, int columns, auto source) const {
    static_assert(kRows * kColumns / 8 % kThreads == 0);
#pragma unroll
    for (unsigned first = 0; first < kRows * kColumns / 8; first += kThreads) {
      const unsigned piece = first + thread;
      const int row = piece / kColumns * 8 + thread % 8, column = piece % kColumns / 8 * 8;
      const bool valid = row < rows && column < columns;
      ptx::copy_piece(data + piece * 16, source(valid ? row : 0, valid ? column : 0), valid);
    }
  }

 private:
  NYBBLE_DEVICE uint8_t* tile(int row, int column) const { return data + row * 2 * kColumns + column * 16; }
  NYBBLE_DEVICE const uint8_t* down(int row, int column) const {
    return tile(row, column) + 2 * Dense::offset(lane % 16, lane / 16 * 8, kColumns);
  }
  NYBBLE_DEVICE const uint8_t* across(int row, int column) const {
    return tile(row, column) + 2 * Dense::offset(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8, kColumns);
  }
};

// The first `count` of two 16-bit values, at any alignment.
NYBBLE_DEVICE uint32_t load_pair(const uint16_t* from, int count) {
  if (count > 1 && reinterpret_cast<uintptr_t>(from) % 4 == 0) return *reinterpret_cast<const uint32_t*>(from);
  return (count > 0 ? from[0] : 0) | (count > 1 ? uint32_t{from[1]} << 16 : 0);
}

NYBBLE_DEVICE void store_pair(uint16_t* to, int count, uint32_t pair) {
  if (count > 1 && reinterpret_cast<uintptr_t>(to) % 4 == 0) {
    *reinterpret_cast<uint32_t*>(to) = pair;
  } else {
    if (count > 0) to[0] = pair;
    if (count > 1) to[1] = pair >> 16;
  }
}

}  // namespace nybble
