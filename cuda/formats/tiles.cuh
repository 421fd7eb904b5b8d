// A 16-bit matrix in shared memory, and its 16 x 16 tiles as operands of mma.
#pragma once

#include "formats/native.cuh"
#include "ptx/mma.cuh"
#include "ptx/tensor_copy.cuh"
#include "ptx/wgmma_shared.cuh"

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

// The 16-byte pieces of a row are swizzled, so that eight along a row or down a column meet in no bank. wgmma wants
// swizzled rows of 64 columns, so with kPanelRows the matrix lies in panels of that width and height.
template <int kColumns, int kPanelRows = 0>
struct SharedMatrix {
  static_assert(kColumns == 16 || kColumns % 64 == 0);
  uint8_t* data;
  int lane;

  NYBBLE_DEVICE uint16_t* at(unsigned row, unsigned column) const { return within(0, 0, row, column); }

  // The result is a * b^T, so both have the summed dimension along their rows, unless they are loaded transposed.
  NYBBLE_DEVICE void load_a(Operand& a, int row, int column) const { ptx::load_matrices(a, down(row, column)); }
  NYBBLE_DEVICE void load_b(Operand& b, int row, int column) const { ptx::load_matrices(b, across(row, column)); }
  NYBBLE_DEVICE void load_a_transposed(Operand& a, int row, int column) const {
    ptx::load_matrices_transposed(a, across(row, column));
  }
  NYBBLE_DEVICE void load_b_transposed(Operand& b, int row, int column) const {
    ptx::load_matrices_transposed(b, down(row, column));
  }

  // For wgmma, from a corner on: with the summed dimension along the rows, or down the columns.
  NYBBLE_DEVICE uint64_t along_rows(int row, int column) const {
    return ptx::descriptor(data, 16, 1024, true) + corner(row, column) / 16;
  }
  NYBBLE_DEVICE uint64_t down_columns(int row) const {
    return ptx::descriptor(data, 128 * kPanelRows, 1024, true) + corner(row, 0) / 16;
  }

  NYBBLE_DEVICE void store(const Sums& sums, int row, int column) const {
    Operand pairs;
    round_tile<Native>(pairs, sums);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      *reinterpret_cast<uint32_t*>(within(row + i % 2 * 8, column + i / 2 * 8, lane / 4, lane % 4 * 2)) = pairs[i];
  }

  // Starts the copy of `rows` x `columns`, padded with zeros. source(row, column) is the address of 8 columns.
  // Eight neighboring threads make one request to L2, so they run along a row.
  template <int kRows, int kThreads>
  NYBBLE_DEVICE void request(unsigned thread, int rows, int columns, auto source) const {
    constexpr int kWide = least(kColumns, kThreads), kHigh = 8 * kThreads / kWide;
    static_assert(kRows % kHigh == 0);
    const int own_row = thread * 8 / kWide;
    const int own_column = thread * 8 % kWide;
#pragma unroll
    for (int i = 0; i < kRows / kHigh * (kColumns / kWide); ++i) {
      const int row = i / (kColumns / kWide) * kHigh, column = i % (kColumns / kWide) * kWide;
      const bool valid = own_row < rows - row && own_column < columns - column;
      ptx::copy_piece(within(row, column, own_row, own_column), source(own_row + row, own_column + column), valid);
    }
  }

  // The same by one warp, for the kRows rows from `first_row` on, which lie `stride` apart from `start` on.
  template <int kRows>
  NYBBLE_DEVICE void request_run(unsigned lane, unsigned first_row, int rows, int columns, const uint16_t* start,
                                 auto stride) const {
    const int own_row = lane / 8, own_column = lane % 8 * 8;
#pragma unroll
    for (int row = 0; row < kRows; row += 4) {
      const uint16_t* from = start + ((own_row + row) * stride + own_column);
#pragma unroll
      for (int column = 0; column < kColumns; column += 64) {
        const bool valid = own_row < rows - row && own_column < columns - column;
        ptx::copy_piece(within(row / 8 * 8, column, first_row + row % 8 + own_row, own_column), from + column, valid);
      }
    }
  }

 private:
  // In bytes, and before the swizzle.
  NYBBLE_DEVICE static unsigned corner(unsigned row, unsigned column) {
    return 2 * ((column / 64 * kPanelRows + row) * 64 + column % 64);
  }

  // A lane's place from a corner whose row is a multiple of 8. Only the corner's column within 64 meets the swizzle.
  NYBBLE_DEVICE uint16_t* within(int row, unsigned column, unsigned own_row, unsigned own_column) const {
    if constexpr (kPanelRows != 0) {
      const unsigned own = corner(own_row, own_column) ^ own_row % 8 * 16;
      return reinterpret_cast<uint16_t*>(data + corner(row, column / 64 * 64) + (own ^ column % 64 * 2));
    }
    const unsigned swizzle = kColumns == 16 ? own_row / 4 % 2 : own_row % 8;
    const unsigned own = own_row * 2 * kColumns + (own_column * 2 ^ swizzle * 16);
    return reinterpret_cast<uint16_t*>(data + (row * kColumns + column / 64 * 64) * 2 + (own ^ column % 64 * 2));
  }
  NYBBLE_DEVICE const uint16_t* down(int row, int column) const {
    return within(row, column, lane & 15, lane >> 4 << 3);
  }
  NYBBLE_DEVICE const uint16_t* across(int row, int column) const {
    return within(row, column, lane >> 4 << 3 | (lane & 7), lane & 8);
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
