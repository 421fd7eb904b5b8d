// What headers need in order to compile for both the host and the device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define NYBBLE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define NYBBLE_HOST_DEVICE inline
#endif
#ifdef __CUDA_ARCH__
#define NYBBLE_UNROLL _Pragma("unroll")
#else
#define NYBBLE_UNROLL
#endif
#define NYBBLE_DEVICE __device__ __forceinline__

namespace nybble {

enum class Dtype : int32_t { kBfloat16, kFloat16, kFloat32 };

NYBBLE_HOST_DEVICE constexpr int size_of(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

constexpr float kLargestFloat = 0x1.fffffep127f;

NYBBLE_HOST_DEVICE constexpr float largest_finite(Dtype dtype) {
  return dtype == Dtype::kFloat16 ? 65504.0f : dtype == Dtype::kBfloat16 ? 0x1.fep127f : kLargestFloat;
}

template <class To, class From>
NYBBLE_HOST_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
NYBBLE_HOST_DEVICE constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
NYBBLE_HOST_DEVICE constexpr T greatest(T a, T b) {
  return a < b ? b : a;
}

template <class T>
NYBBLE_HOST_DEVICE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
NYBBLE_HOST_DEVICE constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

// Hands out aligned places in an op's scratch.
struct Arena {
  int64_t bytes = 0;

  int64_t take(int64_t size) { return (bytes += round_up<int64_t>(size, 256)) - round_up<int64_t>(size, 256); }
};

// Divides numbers below 2^31 in three instructions, where the compiler would take twenty.
class Divisor {
 public:
  constexpr Divisor() = default;
  constexpr explicit Divisor(uint32_t value) {
    while (1u << shift_ < value) ++shift_;
    inverse_ = (((uint64_t{1} << shift_) - value) << 32) / value + 1;
  }

  NYBBLE_HOST_DEVICE friend uint32_t operator/(uint32_t x, Divisor d) {
    return (static_cast<uint32_t>(uint64_t{x} * d.inverse_ >> 32) + x) >> d.shift_;
  }

 private:
  uint32_t inverse_ = 1, shift_ = 0;
};

}  // namespace nybble
