// What headers need in order to compile for both the host and the device.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define NYBBLE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define NYBBLE_HOST_DEVICE inline
#endif
#define NYBBLE_DEVICE __device__ __forceinline__

namespace nybble {

template <class T>
NYBBLE_HOST_DEVICE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
NYBBLE_HOST_DEVICE constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

}  // namespace nybble
