// The forms in which a thread's values travel: kEights eights of them in kWords words, none of which is all ones.
#pragma once

#include "collectives/peer_buffers.cuh"
#include "rows/vec8.cuh"

namespace nybble::collectives {

// All ones are one NaN or two, and so is this.
NYBBLE_DEVICE uint32_t sendable(uint32_t floats) { return floats == kEmpty ? kEmpty >> 1 : floats; }

// Rounded to the array's own type, of kBits.
template <int kBits>
struct PlainPayload {
  static constexpr int kEights = 1, kWords = kBits / 4, kThreads = kBits == 16 ? 512 : 256;

  NYBBLE_DEVICE static Words<kWords> encode(const Vec8 (&x)[1], Dtype dtype) {
    Words<kWords> packet;
    if constexpr (kBits == 16) packet = x[0].pairs(dtype);
    if constexpr (kBits == 32) packet = bit_cast<Words<8>>(x[0]);
#pragma unroll
    for (uint32_t& word : packet.at) word = sendable(word);
    return packet;
  }

  NYBBLE_DEVICE static void add(Vec8 (&sum)[1], const Words<kWords>& packet, Dtype dtype) {
    if constexpr (kBits == 16) sum[0] = sum[0].plus(Vec8::of(packet, dtype));
    if constexpr (kBits == 32) sum[0] = sum[0].plus(bit_cast<Vec8>(packet));
  }
};

// 32 integers and their scale. The codes are symmetric, which leaves out the one that is all ones.
template <int kBits>
struct CodedPayload {
  static constexpr int kEights = 4, kWords = kBits + 1, kThreads = 256, kLargest = (1 << (kBits - 1)) - 1;

  NYBBLE_DEVICE static Words<kWords> encode(const Vec8 (&x)[4], Dtype) {
    float peak = 0;
#pragma unroll
    for (const Vec8& part : x) peak = larger_magnitude(peak, part.peak());
    const float factor = peak > 0 ? kLargest / peak : 0.0f;
    Words<kWords> packet = {};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const float level = x[i / 8].at[i % 8] * factor;
      const uint32_t code = kLargest + int(level == level ? rintf(fminf(fmaxf(level, -kLargest), kLargest)) : 0.0f);
      const int word = i * kBits / 32, shift = i * kBits % 32;
      packet.at[word] |= code << shift;
      if (shift + kBits > 32) packet.at[word + 1] |= code >> (32 - shift);
    }
    packet.at[kBits] = sendable(bit_cast<uint32_t>(peak / kLargest));
    return packet;
  }

  NYBBLE_DEVICE static void add(Vec8 (&sum)[4], const Words<kWords>& packet, Dtype) {
    const float scale = bit_cast<float>(packet.at[kBits]);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int word = i * kBits / 32;
      const int code = __funnelshift_r(packet.at[word], packet.at[word + 1], i * kBits % 32) & (2 * kLargest + 1);
      sum[i / 8].at[i % 8] = fmaf(code - kLargest, scale, sum[i / 8].at[i % 8]);
    }
  }
};

}  // namespace nybble::collectives
