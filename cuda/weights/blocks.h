// Moving weights into and out of their run-time layouts.
//
// Each job is a struct with `items()` and `operator()(item)`. The host runs it in a loop and the GPU in a grid, so both
// give the same bytes.
#pragma once

#include "formats/layouts.h"
#include "rows/rows.h"

namespace nybble {

// One row of one block. Rows have no 32-bit word of codes in common, so threads can write them side by side.
template <class L>
struct BlockRow {
  using Codes = typename L::Codes;
  static constexpr int kCodes = L::kColumns / Codes::kWidth;
  uint8_t* block;
  int row;

  NYBBLE_HOST_DEVICE BlockRow(const WeightView& w, int64_t matrix, int64_t row, int64_t index)
      : block(w.data + ((matrix * w.tiles() + row / kTileRows) * w.blocks + index) * L::kBlockBytes),
        row(row % kTileRows) {}

  NYBBLE_HOST_DEVICE typename L::Scales& scales() const {
    return const_cast<typename L::Scales&>(L::scales(block, row));
  }

  // Into a block that began as zeros.
  NYBBLE_HOST_DEVICE void put(int index, uint32_t code) const {
    for (int part = 0; part < Codes::kParts; ++part) {
      const Field field = Codes::field(row, index, part);
      const uint64_t bits = (code >> field.from & ((1ull << field.width) - 1)) << field.address % 32;
      uint32_t* word = reinterpret_cast<uint32_t*>(block) + field.address / 32;
      word[0] |= bits;
      if (bits >> 32) word[1] |= bits >> 32;
    }
  }

  NYBBLE_HOST_DEVICE uint32_t get(int index) const {
    uint32_t code = 0;
    for (int part = 0; part < Codes::kParts; ++part) {
      const Field field = Codes::field(row, index, part);
      const uint32_t* word = reinterpret_cast<const uint32_t*>(block) + field.address / 32;
      const uint64_t both = word[0] | (field.address % 32 + field.width > 32 ? uint64_t{word[1]} << 32 : 0);
      code |= (both >> field.address % 32 & ((1ull << field.width) - 1)) << field.from;
    }
    return code;
  }
};

// The place of item `item` of a job with one for each row and block. Neighbors share a block.
struct Place {
  int64_t matrix, row, block;

  NYBBLE_HOST_DEVICE static int64_t count(const WeightView& w) { return w.matrices * w.tiles() * w.blocks * kTileRows; }
  NYBBLE_HOST_DEVICE static Place of(const WeightView& w, int64_t item) {
    const int64_t tile = item / kTileRows / w.blocks;
    return {tile / w.tiles(), tile % w.tiles() * kTileRows + item % kTileRows, item / kTileRows % w.blocks};
  }
};

// Fills in the RowFactors, once the blocks are written.
template <class L>
struct SetFactors {
  WeightView w;
  const float* multipliers;  // [matrices, rows]

  NYBBLE_HOST_DEVICE int64_t items() const { return w.matrices * w.tiles() * kTileRows; }
  NYBBLE_HOST_DEVICE void operator()(int64_t item) const {
    const int64_t matrix = item / (w.tiles() * kTileRows), row = item % (w.tiles() * kTileRows);
    float peak = 0;
    for (int64_t block = 0; block < w.blocks; ++block) {
      for (int group = 0; group < L::kGroups; ++group) {
        const Affine affine = BlockRow<L>(w, matrix, row, block).scales().at(group);
        peak = fmaxf(peak, fmaxf(fabsf(affine.scale), L::kForm == Form::kShifted ? fabsf(affine.other) : 0));
      }
    }
    const int exponent = greatest<int>(bit_cast<uint32_t>(peak) >> 23, 1) - 127;
    w.factors[item] = {row < w.rows ? multipliers[matrix * w.rows + row] : 0,
                       bit_cast<float>(greatest((127 - exponent) << 23, 1 << 22))};
  }
};

struct DequantizeParams {
  WeightView w;
  const int32_t* order;  // the true column of each stored one, or -1; null if they are in order
  int64_t columns;
  float* out;  // [matrices, rows, columns]
};

// Through `pair<T>`, as the GEMMs dequantize, but with the scales applied in fp32.
template <class L, class T>
struct Dequantize : DequantizeParams {
  using Codes = typename L::Codes;

  NYBBLE_HOST_DEVICE int64_t items() const { return Place::count(w) * 4; }
  NYBBLE_HOST_DEVICE void operator()(int64_t item) const {
    const Place at = Place::of(w, item / 4);
    if (at.row >= w.rows) return;
    float* row = out + (at.matrix * w.rows + at.row) * columns;
    for_each_value(at, item % 4, [&](int64_t column, float value) { row[column] = value; });
  }

  // Calls visit(true column, value) for a quarter of one row of one block.
  NYBBLE_HOST_DEVICE void for_each_value(const Place& at, int quarter, auto visit) const {
    const BlockRow<L> source(w, at.matrix, at.row, at.block);
    const int lane = source.row * 4 + quarter;
    const auto registers = Codes::load(source.block, lane);
    const float multiplier = w.factors[at.matrix * w.tiles() * kTileRows + at.row].multiplier;
    NYBBLE_UNROLL
    for (int j = 0; j < L::kColumns / 8; ++j) {
      const Affine affine = source.scales().at(j / L::kPairsPerGroup);
      NYBBLE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int64_t stored = at.block * L::kColumns + 8 * j + quarter * 2 + half;
        const int64_t column = order ? order[stored] : stored;
        if (column >= 0 && column < columns) visit(column, scaled(code(registers, j, half, lane), affine) * multiplier);
      }
    }
  }

  NYBBLE_HOST_DEVICE static float code(const typename Codes::Registers& registers, int j, int half, int lane) {
    if constexpr (L::kForm == Form::kBare) {
      return Codes::value(registers, j, half);
    } else {
      return code_in(pair(registers, j, lane), half);
    }
  }

  NYBBLE_HOST_DEVICE static uint32_t pair(const typename Codes::Registers& registers, int j, int lane) {
    return Codes::template pair<T>(registers, j, [lane](auto bits, int at) {
      using Table = typename Codes::Table;
      return table_pair<Table, T>(bits >> at & (Table::kEntries - 1), lane);
    });
  }

  NYBBLE_HOST_DEVICE static float code_in(uint32_t pair, int half) {
    // In fp64, where a bf16 subnormal is an ordinary number.
    const float x = double{T::value(pair >> 16 * half & 0xffff)} * power_of_two(Codes::template kShortfall<T>);
    return x - Codes::template kOffset<T>;
  }

  NYBBLE_HOST_DEVICE static float scaled(float code, Affine affine) {
    if (L::kForm == Form::kShifted) return affine.scale * code + affine.other;
    return affine.scale * (code - (L::kForm == Form::kZeroed ? affine.other : Codes::kCenter));
  }
};

// y[t] = scale * w[ids[t]], or zeros for an id out of range.
struct GatherWeightParams {
  DequantizeParams table;
  Indices ids;
  float scale;
  Destination y;
};

template <class L>
struct GatherWeightRows : GatherWeightParams {
  NYBBLE_HOST_DEVICE int64_t items() const { return ids.columns * table.w.blocks * 4; }
  NYBBLE_HOST_DEVICE void operator()(int64_t item) const {
    const int64_t token = item / 4 / table.w.blocks;
    const int id = ids(0, token);
    const Place at = {0, greatest(id, 0), item / 4 - token * table.w.blocks};
    uint8_t* row = static_cast<uint8_t*>(y.data) + token * y.stride;
    Dequantize<L, Bf16>{table}.for_each_value(at, item % 4, [&](int64_t column, float value) {
      store_float(row, y.dtype, column, id < 0 ? 0.0f : value * scale);
    });
  }
};

}  // namespace nybble
