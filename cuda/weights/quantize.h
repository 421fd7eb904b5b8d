// Quantizers, as jobs like those of blocks.h. They must be compiled without contraction into fused multiply-adds, for
// the host and the GPU to agree.
#pragma once

#include "formats/dense.h"
#include "weights/blocks.h"

namespace nybble {

// A stack of matrices of floats. Strides count elements.
struct Matrices {
  const void* data;
  Dtype dtype;
  int64_t matrices, rows, columns;
  int64_t matrix_stride, row_stride, column_stride;

  NYBBLE_HOST_DEVICE float operator()(int64_t matrix, int64_t row, int64_t column) const {
    return load_float(data, dtype, matrix * matrix_stride + row * row_stride + column * column_stride);
  }
};

// The largest magnitude in each row, or infinity if it holds a NaN.
struct RowPeaks {
  Matrices source;
  float* peaks;

  NYBBLE_HOST_DEVICE int64_t items() const { return source.matrices * source.rows; }
  NYBBLE_HOST_DEVICE void operator()(int64_t item) const {
    float peak = 0;
    for (int64_t column = 0; column < source.columns; ++column) {
      const float x = source(item / source.rows, item % source.rows, column);
      peak = greatest(peak, x != x ? INFINITY : fabsf(x));
    }
    peaks[item] = peak;
  }
};

// A recipe makes a scale's code from a group's extreme, the value of the largest magnitude. In a group of up to
// kLongestSearch it also tries the steps from kLowest to kHighest. The least squared error wins, and on a tie the first
// of 0, kLowest, ..., kHighest.
constexpr int kLongestSearch = 128;

template <class Element>
struct MinifloatRecipe {
  static constexpr int kLowest = 0, kHighest = 0;
  NYBBLE_HOST_DEVICE static uint32_t code(float x) { return Element::nearest(x); }
  NYBBLE_HOST_DEVICE static float value(uint32_t code) { return Element::value(code); }
  NYBBLE_HOST_DEVICE static float ratio(float extreme) {
    return fabsf(extreme) / Element::value(Element::kLargestCode);
  }
  NYBBLE_HOST_DEVICE static void store(auto& scales, int group, int code) { scales.scales[group] = code; }
};

struct Nvfp4Recipe : MinifloatRecipe<E2M1> {
  static constexpr int kLowest = -2, kHighest = 6;
  NYBBLE_HOST_DEVICE static int scale_code(float extreme, int step) {
    return least<int>(greatest<int>(E4M3::nearest(ratio(extreme)) + step, 1), E4M3::kLargestCode);
  }
  NYBBLE_HOST_DEVICE static float scale(int code) { return E4M3::value(code); }
};

// The extreme comes to lie between 4 and 7.
struct Fp4Recipe : MinifloatRecipe<E2M1> {
  static constexpr int kLowest = -4, kHighest = 2;
  NYBBLE_HOST_DEVICE static int scale_code(float extreme, int step) {
    return greatest<int>(Fp16::nearest(fminf(fabsf(extreme) / (6 + 0.5f * step), 65504)), 1);
  }
  NYBBLE_HOST_DEVICE static float scale(int code) { return Fp16::value(code); }
};

// The least power of two that clips nothing, or the one below it.
template <class Element>
struct MxRecipe : MinifloatRecipe<Element> {
  static constexpr int kLowest = -1;
  NYBBLE_HOST_DEVICE static int scale_code(float extreme, int step) {
    return greatest<int>(((bit_cast<uint32_t>(MxRecipe::ratio(extreme)) + 0x7fffff) >> 23) + step, 0);
  }
  NYBBLE_HOST_DEVICE static float scale(int code) { return E8M0::value(code); }
};

// The row's multiplier is the only scale.
struct Fp8Recipe : MinifloatRecipe<E4M3> {
  NYBBLE_HOST_DEVICE static int scale_code(float, int) { return bit_cast<int>(1.0f); }
  NYBBLE_HOST_DEVICE static float scale(int) { return 1.0f; }
};

// With a bf16 scale. Step 0 is symmetric. There is one more level below zero than above, so the further steps, which
// only four bits are worth, choose the scale's sign to put the extreme between -7 and -9.5.
template <int kBits>
struct IntegerRecipe {
  static constexpr int kLowest = 0, kHighest = kBits == 4 ? 11 : 0, kZero = 1 << (kBits - 1);
  NYBBLE_HOST_DEVICE static uint32_t code(float x) { return fminf(fmaxf(rintf(x), -kZero), kZero - 1) + kZero; }
  NYBBLE_HOST_DEVICE static float value(uint32_t code) { return static_cast<int>(code) - kZero; }
  NYBBLE_HOST_DEVICE static int scale_code(float extreme, int step) {
    const float level = step ? kZero + 0.25f * (step - 5) : kZero - 0.5f;
    return greatest<int>(Bf16::nearest(fabsf(extreme) / level), 1) | (step && extreme > 0) << 15;
  }
  NYBBLE_HOST_DEVICE static float scale(int code) { return Bf16::value(code); }
  NYBBLE_HOST_DEVICE static void store(auto& scales, int group, int code) {
    scales.words[group] = uint32_t(code) << 16 | kZero;
  }
};

struct QuantizeParams {
  Matrices source;
  const float* multipliers;  // [matrices, rows], by which the source is divided first
  int64_t group_size;
  WeightView w;  // all zeros
};

template <class L, class Recipe>
struct Quantize : QuantizeParams {
  static constexpr int kSlot = L::kColumns / L::kGroups;  // columns for each stored scale

  bool takes_group_size() const { return group_size > 0 && group_size % kSlot == 0; }

  NYBBLE_HOST_DEVICE int64_t items() const { return Place::count(w); }
  NYBBLE_HOST_DEVICE void operator()(int64_t item) const {
    const Place at = Place::of(w, item);
    if (at.row >= w.rows) return;
    const BlockRow<L> target(w, at.matrix, at.row, at.block);
    const float multiplier = multipliers[at.matrix * w.rows + at.row];
    auto x = [&](int64_t column) { return source(at.matrix, at.row, column) / multiplier; };

    int scale = 0;
    for (int i = 0; i < L::kColumns; ++i) {
      const int64_t column = at.block * L::kColumns + i;
      if (column >= source.columns) break;
      if (i % kSlot == 0) {
        const int64_t first = column / group_size * group_size;
        if (i == 0 || first == column) scale = best_scale(x, first, least(first + group_size, source.columns));
        Recipe::store(target.scales(), i / kSlot, scale);
      }
      target.put(i, Recipe::code(x(column) / Recipe::scale(scale)));
    }
  }

  NYBBLE_HOST_DEVICE static int best_scale(auto x, int64_t first, int64_t end) {
    float extreme = 0;
    for (int64_t column = first; column < end; ++column)
      if (const float value = x(column); fabsf(value) > fabsf(extreme)) extreme = value;
    int best = Recipe::scale_code(extreme, 0);
    if (Recipe::kLowest == Recipe::kHighest || end - first > kLongestSearch) return best;

    // Errors are relative to the extreme's binade, so that their squares stay finite.
    float group[kLongestSearch];
    const float unit = power_of_two(127 - least(greatest<int>(bit_cast<uint32_t>(fabsf(extreme)) >> 23, 1), 253));
    for (int i = 0; i < end - first; ++i) group[i] = x(first + i);
    auto error_of = [&](int code) {
      const float scale = Recipe::scale(code);
      float sum = 0;
      for (int i = 0; i < end - first; ++i) {
        const float error = (Recipe::value(Recipe::code(group[i] / scale)) * scale - group[i]) * unit;
        sum += error * error;
      }
      return sum;
    };
    float lowest = error_of(best);
    for (int step = Recipe::kLowest; step <= Recipe::kHighest; ++step) {
      const int code = Recipe::scale_code(extreme, step);
      if (const float error = step ? error_of(code) : lowest; error < lowest) best = code, lowest = error;
    }
    return best;
  }
};

// Rounds to a 16-bit type. An item is the 16 bytes that one row has in one core.
template <class T>
struct RoundDense : QuantizeParams {
  NYBBLE_HOST_DEVICE bool takes_group_size() const { return true; }
  NYBBLE_HOST_DEVICE int64_t items() const {
    return source.matrices * source.rows * ceil_div<int64_t>(source.columns, 8);
  }
  NYBBLE_HOST_DEVICE void operator()(int64_t item) const {
    const int64_t cores = ceil_div<int64_t>(source.columns, 8), column = item % cores * 8;
    const int64_t matrix = item / cores / source.rows, row = item / cores - matrix * source.rows;
    const float multiplier = multipliers[item / cores];
    auto value = [&](int i) {
      return column + i < source.columns ? source(matrix, row, column + i) / multiplier : 0.0f;
    };
    auto pair = [&](int i) { return T::pack(value(2 * i), value(2 * i + 1)); };
    const int64_t at = Dense::offset(matrix * w.tiles() * kTileRows + row, column, w.blocks * Dense::kColumnMultiple);
    *reinterpret_cast<Words<4>*>(w.data + 2 * at) = {pair(0), pair(1), pair(2), pair(3)};
  }
};

// Calls run(job) with the quantizer that writes p.w's layout, and returns whether there is one.
bool visit_quantizer(const QuantizeParams& p, auto run) {
  auto attempt = [&]<class L, class Recipe>(L, Recipe) {
    if (p.w.layout != L::kId) return false;
    if constexpr (L::kForm == Form::kBare) {
      run(RoundDense<Recipe>{p});
    } else {
      run(Quantize<L, Recipe>{p});
    }
    run(SetFactors<L>{p.w, p.multipliers});
    return true;
  };
  using namespace layouts;
  return attempt(e2m1_e4m3_16{}, Nvfp4Recipe{}) || attempt(e2m1_fp16_16{}, Fp4Recipe{}) ||
         attempt(e2m1_fp16_128{}, Fp4Recipe{}) || attempt(e2m1_e8m0_32{}, MxRecipe<E2M1>{}) ||
         attempt(e4m3_e8m0_32{}, MxRecipe<E4M3>{}) || attempt(e4m3_fp32_128{}, Fp8Recipe{}) ||
         attempt(int4_128{}, IntegerRecipe<4>{}) || attempt(int4_32{}, IntegerRecipe<4>{}) ||
         attempt(int8_32{}, IntegerRecipe<8>{}) || attempt(bf16{}, Bf16{}) || attempt(fp16{}, Fp16{});
}

}  // namespace nybble
