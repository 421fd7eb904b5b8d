// The gated delta rule for one token: S = exp(g) S;  d = beta (v - S k);  S += d k^T;  o = S q.
//
// The rows of S, one per value, never meet, so a head spreads over many blocks. A warp holds kUnit rows with its lanes
// across the keys, and needs neither shared memory nor a barrier. Since o = exp(g) S q + d (k . q) in terms of the old
// S, all the sums go through one round of shuffles, and the update of S waits until o is on its way.
//
// The input is q, k and v after the convolution, then the gate, a and b.
#pragma once

#include "activations.cuh"
#include "megakernel/consumer.cuh"
#include "warp.cuh"

namespace nybble::megakernel {

NYBBLE_DEVICE float dot(const TaggedLoad<4>& a, const auto& b) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
}

NYBBLE_DEVICE void run_delta(const Consumer& self, const Task& task) {
  constexpr float kLengthEps = 1e-6f;
  const Delta& p = task.delta;
  const Exchange exchange = self.exchange();
  const int keys = p.key_heads * p.key_dim, key = self.lane * 4;
  const bool live = key < p.key_dim;

  for (int unit = self.warp; unit < task.range.count; unit += kWarps) {
    const int row = (task.range.first + unit) * kUnit;
    float* state = self.launch.state + p.state + row * p.key_dim + key;
    float s[kUnit][4] = {};
#pragma unroll
    for (int r = 0; r < kUnit; ++r)
      if (live) *reinterpret_cast<float4*>(s[r]) = __ldcg(reinterpret_cast<const float4*>(state + r * p.key_dim));

    const int head = small_quotient(row, p.value_dim);
    const int key_head = p.tiled ? head - small_quotient(head, p.key_heads) * p.key_heads
                                 : small_quotient(head * p.key_heads, p.value_heads);
    const float2 decay = __ldg(reinterpret_cast<const float2*>(p.decay) + head);
    auto q = exchange.expect<4>(task.input, key_head * p.key_dim + key, live);
    auto k = exchange.expect<4>(task.input, keys + key_head * p.key_dim + key, live);
    auto v = exchange.expect<1>(task.input, 2 * keys + row + self.lane / 8);
    auto a = exchange.expect<1>(task.input, p.a_offset + head);
    auto b = exchange.expect<1>(task.input, p.b_offset + head);
    const TaggedStore tagged_store = exchange.tagged_store(task.output, row + self.lane / 8);
    const float width = ptx::opaque<float>(p.key_dim);
    exchange.await(q, k, v, a, b);
    self.record(task, Moment::kFed);

    const float q_scale = ptx::rsqrt((warp_sum(dot(q, q)) + kLengthEps) * width);
    const float k_scale = ptx::rsqrt(warp_sum(dot(k, k)) + kLengthEps);
    const float overlap = warp_sum(dot(q, k));
    auto with_state = [&](const TaggedLoad<4>& x) {
      return warp_sums({dot(x, s[0]), dot(x, s[1]), dot(x, s[2]), dot(x, s[3])}, self.lane);
    };

    // From here eight lanes have a row. d has k's scale, for its use with the raw k.
    const float kept = fast_exp(decay.x * softplus(a[0] + decay.y));
    const float d = sigmoid(b[0]) * (v[0] - kept * k_scale * with_state(k)) * k_scale;
    const float o = (kept * with_state(q) + d * overlap) * q_scale;
    if (self.lane % 8 == 0) tagged_store.publish(o);

    float written[kUnit];
#pragma unroll
    for (int r = 0; r < kUnit; ++r) written[r] = __shfl_sync(kAllLanes, d, 8 * r);
#pragma unroll
    for (int r = 0; r < kUnit; ++r) {
      auto next = [&](int i) { return kept * s[r][i] + written[r] * k[i]; };
      if (live) __stcg(reinterpret_cast<float4*>(state + r * p.key_dim), {next(0), next(1), next(2), next(3)});
    }
  }
}

}  // namespace nybble::megakernel
