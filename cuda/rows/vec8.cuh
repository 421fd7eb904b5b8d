// Eight neighboring values of a row, which is what a thread moves at a time.
#pragma once

#include "activations.cuh"
#include "formats/codes.h"
#include "ptx/cluster.cuh"
#include "rows/rows.h"
#include "warp.cuh"

namespace nybble {

// The first `count` of eight 16-bit values, at any alignment.
NYBBLE_DEVICE void store_pairs(uint16_t* to, int count, const Words<4>& pairs) {
  if (count >= 8 && reinterpret_cast<uintptr_t>(to) % 16 == 0) {
    *reinterpret_cast<Words<4>*>(to) = pairs;
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i)
    if (i < count) to[i] = pairs.at[i / 2] >> i % 2 * 16;
}

struct Vec8 {
  float at[8];

  template <class T = Bf16>
  NYBBLE_DEVICE static Vec8 of(const Words<4>& pairs) {
    Vec8 x;
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] = T::value(pairs.at[i / 2] >> i % 2 * 16 & 0xffff);
    return x;
  }
  NYBBLE_DEVICE static Vec8 of(Words<4> pairs, Dtype dtype) {
    return dtype == Dtype::kFloat16 ? of<Fp16>(pairs) : of<Bf16>(pairs);
  }
  template <class T = Bf16>
  NYBBLE_DEVICE static Vec8 of(const uint16_t* from) {
    return of<T>(*reinterpret_cast<const Words<4>*>(from));
  }
  NYBBLE_DEVICE static Vec8 of(const float* from) { return bit_cast<Vec8>(*reinterpret_cast<const Words<8>*>(from)); }

  template <class T = Bf16>
  NYBBLE_DEVICE Words<4> pairs() const {
    auto pair = [&](int i) { return T::pack(at[2 * i], at[2 * i + 1]); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
  NYBBLE_DEVICE Words<4> pairs(Dtype dtype) const { return dtype == Dtype::kFloat16 ? pairs<Fp16>() : pairs<Bf16>(); }

  NYBBLE_DEVICE Vec8 rounded_to(Dtype dtype) const {
    return dtype == Dtype::kFloat32 ? *this : of(pairs(dtype), dtype);
  }

  NYBBLE_DEVICE void store(float* to) const { *reinterpret_cast<Words<8>*>(to) = bit_cast<Words<8>>(*this); }
  template <class T = Bf16>
  NYBBLE_DEVICE void store(uint16_t* to) const {
    *reinterpret_cast<Words<4>*>(to) = pairs<T>();
  }

  // As far as y has columns.
  NYBBLE_DEVICE void store(const Destination& y, int64_t row, int column) const {
    uint8_t* to = static_cast<uint8_t*>(y.data) + row * y.stride + column * size_of(y.dtype);
    const int count = y.columns - column;
    if (y.dtype != Dtype::kFloat32) return store_pairs(reinterpret_cast<uint16_t*>(to), count, pairs(y.dtype));
    if (count >= 8 && reinterpret_cast<uintptr_t>(to) % 16 == 0) return store(reinterpret_cast<float*>(to));
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (i < count) reinterpret_cast<float*>(to)[i] = at[i];
  }

  // f of each value, and of those of `others` beside it.
  NYBBLE_DEVICE Vec8 map(auto f, const auto&... others) const {
    Vec8 y;
#pragma unroll
    for (int i = 0; i < 8; ++i) y.at[i] = f(at[i], others.at[i]...);
    return y;
  }
  NYBBLE_DEVICE Vec8 operator*(float factor) const {
    return map([factor](float x) { return x * factor; });
  }

  NYBBLE_DEVICE Vec8 clipped(float limit) const {
    return map([limit](float x) { return clip(x, limit); });
  }

  NYBBLE_DEVICE Vec8 operator*(const Vec8& other) const {
    return map([](float a, float b) { return a * b; }, other);
  }
  NYBBLE_DEVICE Vec8 plus(const Vec8& other, float factor = 1) const {
    return map([factor](float a, float b) { return fmaf(b, factor, a); }, other);
  }

  NYBBLE_DEVICE float dot(const Vec8& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += at[i] * other.at[i];
    return sum;
  }
  NYBBLE_DEVICE float squares() const { return dot(*this); }

  // The largest magnitude in an aligned run of lanes.
  NYBBLE_DEVICE float peak(int lanes = 1) const {
    float peak = 0;
#pragma unroll
    for (const float x : at) peak = larger_magnitude(peak, x);
    return warp_peak(peak, lanes);
  }
};

// One row of a matrix, with what its loads have in common worked out once. With kPairs the launcher has seen
// that the matrix `has_pairs`, which leaves a tenth of the code.
template <bool kPairs = false>
class Row {
 public:
  NYBBLE_DEVICE Row(const Strided& x, int row, int columns)
      : x_(x),
        data_(static_cast<const uint8_t*>(x.data) + x.offset(row) * (kPairs ? 2 : size_of(x.dtype))),
        columns_(columns) {
    whole_ = kPairs || (x.column_stride == 1 && reinterpret_cast<uintptr_t>(data_) % 16 == 0) ? columns - 7 : 0;
    if constexpr (kPairs) data_ = ptx::opaque(data_);  // or it would be worked out again for every load
  }

  // From a multiple of 8, with zeros past the end.
  NYBBLE_DEVICE Words<4> pairs(int column) const {
    if constexpr (!kPairs) return (*this)[column].pairs(x_.dtype);
    return column < whole_ ? *reinterpret_cast<const Words<4>*>(data_ + 2 * column) : Words<4>{};
  }
  NYBBLE_DEVICE Vec8 operator[](int column) const {
    if constexpr (kPairs) return Vec8::of(pairs(column), x_.dtype);
    if (column < whole_) {
      if (x_.dtype == Dtype::kFloat32) return Vec8::of(reinterpret_cast<const float*>(data_) + column);
      return Vec8::of(*reinterpret_cast<const Words<4>*>(data_ + 2 * column), x_.dtype);
    }
    Vec8 values = {};
#pragma unroll 1
    for (int i = least(columns_ - column, 8); i-- > 0;) {  // a loop, since this is inlined in many places
#pragma unroll
      for (int j = 7; j > 0; --j) values.at[j] = values.at[j - 1];
      values.at[0] = load_float(data_, x_.dtype, (column + i) * x_.column_stride);
    }
    return values;
  }

  NYBBLE_DEVICE void prefetch(int column) const {
    if (column < whole_) ptx::prefetch_to_l2(data_ + column * size_of(x_.dtype));
  }

 private:
  const Strided& x_;
  const uint8_t* data_;
  int columns_, whole_;
};

// Of sixteen values in a row, leaves the even ones in `low` and the odd ones in `high`.
NYBBLE_DEVICE void deinterleave(Vec8& low, Vec8& high) {
  const Vec8 both[] = {low, high};
#pragma unroll
  for (int i = 0; i < 8; ++i) low.at[i] = both[i / 4].at[i % 4 * 2], high.at[i] = both[i / 4].at[i % 4 * 2 + 1];
}

NYBBLE_DEVICE Vec8 swiglu(const Vec8& gate, const Vec8& up, float limit) {
  return gate.map([limit](float g, float u) { return swiglu(g, u, limit); }, up);
}

}  // namespace nybble
