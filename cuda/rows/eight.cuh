// Eight neighboring values of a row, which is what a thread moves at a time.
#pragma once

#include "activations.cuh"
#include "formats/codes.h"
#include "rows/rows.h"
#include "warp.cuh"

namespace nybble {

struct Eight {
  float at[8];

  template <class T = Bf16>
  NYBBLE_DEVICE static Eight of(const Words<4>& pairs) {
    Eight x;
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] = T::value(pairs.at[i / 2] >> i % 2 * 16 & 0xffff);
    return x;
  }
  NYBBLE_DEVICE static Eight of(Words<4> pairs, Dtype dtype) {
    return dtype == Dtype::kFloat16 ? of<Fp16>(pairs) : of<Bf16>(pairs);
  }
  NYBBLE_DEVICE static Eight of(const uint16_t* from) { return of(*reinterpret_cast<const Words<4>*>(from)); }
  NYBBLE_DEVICE static Eight of(const float* from) { return bit_cast<Eight>(*reinterpret_cast<const Words<8>*>(from)); }

  // Zeros from `columns` on.
  NYBBLE_DEVICE static Eight of(const Strided& x, int64_t row, int column, int columns) {
    const uint8_t* from = static_cast<const uint8_t*>(x.data) + (row * x.row_stride + column) * size_of(x.dtype);
    if (x.column_stride == 1 && column + 8 <= columns && reinterpret_cast<uintptr_t>(from) % 16 == 0) {
      if (x.dtype == Dtype::kFloat32) return of(reinterpret_cast<const float*>(from));
      return of(*reinterpret_cast<const Words<4>*>(from), x.dtype);
    }
    Eight values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] = column + i < columns ? x(row, column + i) : 0.0f;
    return values;
  }

  template <class T = Bf16>
  NYBBLE_DEVICE Words<4> pairs() const {
    auto pair = [&](int i) { return T::pack(at[2 * i], at[2 * i + 1]); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
  NYBBLE_DEVICE Words<4> pairs(Dtype dtype) const { return dtype == Dtype::kFloat16 ? pairs<Fp16>() : pairs<Bf16>(); }

  NYBBLE_DEVICE void store(float* to) const { *reinterpret_cast<Words<8>*>(to) = bit_cast<Words<8>>(*this); }
  NYBBLE_DEVICE void store(uint16_t* to) const { *reinterpret_cast<Words<4>*>(to) = pairs(); }

  // As far as y has columns.
  NYBBLE_DEVICE void store(const Destination& y, int64_t row, int column) const {
    uint8_t* to = static_cast<uint8_t*>(y.data) + row * y.stride + column * size_of(y.dtype);
    const int count = y.columns - column;
    const bool whole = count >= 8 && reinterpret_cast<uintptr_t>(to) % 16 == 0;
    if (y.dtype == Dtype::kFloat32) {
      if (whole) return store(reinterpret_cast<float*>(to));
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (i < count) reinterpret_cast<float*>(to)[i] = at[i];
    } else if (const Words<4> words = pairs(y.dtype); whole) {
      *reinterpret_cast<Words<4>*>(to) = words;
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        if (i < count) reinterpret_cast<uint16_t*>(to)[i] = words.at[i / 2] >> i % 2 * 16;
    }
  }

  // f of each value, and of those of `others` beside it.
  NYBBLE_DEVICE Eight map(auto f, const auto&... others) const {
    Eight y;
#pragma unroll
    for (int i = 0; i < 8; ++i) y.at[i] = f(at[i], others.at[i]...);
    return y;
  }
  NYBBLE_DEVICE Eight operator*(float factor) const {
    return map([factor](float x) { return x * factor; });
  }

  NYBBLE_DEVICE float squares() const {
    float sum = 0;
#pragma unroll
    for (const float x : at) sum += x * x;
    return sum;
  }

  // The largest magnitude in an aligned run of lanes.
  NYBBLE_DEVICE float peak(int lanes = 1) const {
    float peak = 0;
#pragma unroll
    for (const float x : at) peak = larger_magnitude(peak, x);
    return warp_peak(peak, lanes);
  }
};

NYBBLE_DEVICE Eight swiglu(const Eight& gate, const Eight& up, float limit) {
  return gate.map([limit](float g, float u) { return swiglu(g, u, limit); }, up);
}

}  // namespace nybble
