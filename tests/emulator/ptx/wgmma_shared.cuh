// The layouts of the PTX manual. Each warp computes its own 16 rows, at once.
#pragma once

#include "ptx/wgmma.cuh"

namespace nybble::ptx {

inline uint64_t descriptor(const void* matrix, uint64_t leading_bytes, uint64_t stride_bytes, bool swizzled) {
  return swizzled_descriptor(matrix) | leading_bytes >> 4 << 16 | stride_bytes >> 4 << 32 | uint64_t{swizzled} << 62;
}

template <Dtype kType>
float half_value(uint32_t bits) {
  return kType == Dtype::kFloat16 ? Fp16::value(bits & 0xffff) : Bf16::value(bits & 0xffff);
}

// `k` runs along the summed dimension, and `n` along the other.
template <Dtype kType>
float described_value(uint64_t matrix, int n, int k, bool transposed) {
  const int leading = (matrix >> 16 & 0x3fff) * 16, stride = (matrix >> 32 & 0x3fff) * 16;
  uint32_t at = (matrix & 0x3fff) * 16;
  if (matrix >> 62) {
    at += transposed ? n % 64 * 2 + n / 64 * leading + k % 8 * 128 + k / 8 * stride
                     : n % 8 * 128 + n / 8 * stride + 2 * k;
    at ^= at >> 3 & 0x70;
  } else {
    at += n / 8 * stride + k / 8 * leading + (transposed ? n % 8 * 2 + k % 8 * 16 : n % 8 * 16 + k % 8 * 2);
  }
  return half_value<kType>(*reinterpret_cast<const uint16_t*>(emulator::shared_memory() + at));
}

template <Dtype kType, int kGroups>
void multiply_described(float (&d)[kGroups][4], auto a, uint64_t b, bool transposed, bool keep) {
  float rows[2][16];
  for (int i = 0; i < 32; ++i) rows[i / 16][i % 16] = a(i / 16, i % 16);
  for (int i = 0; i < 2 * kGroups; ++i) {
    float &upper = d[i / 2][i % 2], &lower = d[i / 2][2 + i % 2];
    if (!keep) upper = lower = 0;
    for (int k = 0; k < 16; ++k) {
      const float x = described_value<kType>(b, i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, k, transposed);
      upper += rows[0][k] * x, lower += rows[1][k] * x;
    }
  }
}

template <Dtype kType, int kGroups>
[[gnu::noinline]] void wgmma_shared(float (&d)[kGroups][4], uint64_t a, uint64_t b, bool keep) {
  const int row = threadIdx.x / 32 % 4 * 16 + emulator::lane() / 4;
  multiply_described<kType>(
      d, [&](int lower, int k) { return described_value<kType>(a, row + 8 * lower, k, false); }, b, false, keep);
}

template <Dtype kType, int kGroups>
[[gnu::noinline]] void wgmma_transposed(float (&d)[kGroups][4], const uint32_t (&a)[4], uint64_t b) {
  const auto registers = emulator::gather(std::array{a[0], a[1], a[2], a[3]});
  auto own = [&](int lower, int k) {
    return half_value<kType>(registers(emulator::lane() / 4 * 4 + k / 2 % 4)[lower + k / 8 * 2] >> k % 2 * 16);
  };
  multiply_described<kType>(d, own, b, true, true);
}

}  // namespace nybble::ptx
