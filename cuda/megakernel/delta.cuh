// The gated delta rule for one token: S = exp(g) S;  d = beta (v - S k);  S += d k^T;  o = S q.
//
// The rows of S, one per value, never meet, so a head spreads over many blocks. A warp holds kUnit rows with its lanes
// across the keys, and needs neither shared memory nor a barrier. Since o = exp(g) S q + d (k . q) in terms of the old
// S, all the sums go through one round of shuffles, and the update of S waits until o is on its way.
//
// The input is q, k and v after the filter, then the gate, a and b.
#pragma once

#include "activations.cuh"
#include "megakernel/consumer.cuh"
#include "warp.cuh"

namespace nybble::megakernel {

template <class Vector>
NYBBLE_DEVICE float warp_dot(const Parcel<4>& a, const Vector& b) {
  return warp_sum(a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]);
}

NYBBLE_DEVICE void run_delta(const Consumer& self, const Task& task) {
  constexpr float kLengthEps = 1e-6f;
  const Delta& p = task.delta;
  const Exchange& exchange = self.exchange;
  const int keys = p.key_heads * p.key_dim, key = self.lane * 4;
  const bool live = key < p.key_dim;

  for (int unit = self.warp; unit < task.share.count; unit += kWarps) {
    const int row = (task.share.first + unit) * kUnit;
    float* state = self.launch.state + p.state + row * p.key_dim + key;
    float s[kUnit][4] = {};
#pragma unroll
    for (int r = 0; r < kUnit; ++r)
      if (live) *reinterpret_cast<float4*>(s[r]) = __ldcg(reinterpret_cast<const float4*>(state + r * p.key_dim));

    const int head = row / p.value_dim, key_head = p.tiled ? head % p.key_heads : head * p.key_heads / p.value_heads;
    const float2 decay = __ldg(reinterpret_cast<const float2*>(p.decay) + head);
    auto q = exchange.expect<4>(task.input, key_head * p.key_dim + key, live);
    auto k = exchange.expect<4>(task.input, keys + key_head * p.key_dim + key, live);
    auto v = exchange.expect<kUnit>(task.input, 2 * keys + row);
    auto a = exchange.expect<1>(task.input, p.a_offset + head);
    auto b = exchange.expect<1>(task.input, p.b_offset + head);
    exchange.await(q, k, v, a, b);
    self.record(Moment::kFed);

    const float q_scale = rsqrtf((warp_dot(q, q) + kLengthEps) * p.key_dim);
    const float k_scale = rsqrtf(warp_dot(k, k) + kLengthEps);
    const float overlap = warp_dot(q, k);
    float sk[kUnit], sq[kUnit];
#pragma unroll
    for (int r = 0; r < kUnit; ++r) sk[r] = warp_dot(k, s[r]), sq[r] = warp_dot(q, s[r]);

    const float kept = __expf(decay.x * softplus(a[0] + decay.y)), beta = sigmoid(b[0]);
    float d[kUnit], o[kUnit];
#pragma unroll
    for (int r = 0; r < kUnit; ++r) {
      d[r] = beta * (v[r] - kept * k_scale * sk[r]) * k_scale;  // with k's scale, for its use with the raw k
      o[r] = (kept * sq[r] + d[r] * overlap) * q_scale;
    }
    if (self.lane < kCopies) exchange.publish_copy(task.output, self.lane, row, o[0], o[1], o[2], o[3]);

#pragma unroll
    for (int r = 0; r < kUnit; ++r) {
      auto next = [&](int i) { return kept * s[r][i] + d[r] * k[i]; };
      if (live) *reinterpret_cast<float4*>(state + r * p.key_dim) = {next(0), next(1), next(2), next(3)};
    }
  }
}

}  // namespace nybble::megakernel
