// The gated delta rule: S = exp(g) S;  d = beta (v - S k);  S += d k^T;  o = S q.
//
// The rows of S, one per value, never meet, so a head spreads over many blocks. A warp holds kUnit rows with its lanes
// across the keys, and needs neither shared memory nor a barrier. Since o = exp(g) S q + d (k . q) in terms of the old
// S, all the sums go through one round of shuffles, and the update of S waits until o is on its way.
//
// The input is q, k and v after the convolution, then the gate, a and b. Different sequences go to different warps.
// Drafts follow their token through the same warp, which stores the state after each, for the next round to choose
// from.
#pragma once

#include "activations.cuh"
#include "megakernel/consumer.cuh"
#include "warp.cuh"

namespace nybble::megakernel {

NYBBLE_DEVICE float dot(const TaggedLoad<4>& a, const auto& b) {
  return fmaf(a[3], b[3], fmaf(a[2], b[2], fmaf(a[1], b[1], a[0] * b[0])));
}

struct DeltaInput {
  TaggedLoad<4> q, k;
  TaggedLoad<1> v, a, b;
};

// Publishes o, and updates s.
NYBBLE_DEVICE void delta_step(float (&s)[kUnit][4], const DeltaInput& in, float2 decay, float width, int lane,
                              auto publish) {
  constexpr float kLengthEps = 1e-6f;
  const auto& [q, k, v, a, b] = in;
  const float q_scale = ptx::rsqrt((warp_sum(dot(q, q)) + kLengthEps) * width);
  const float k_scale = ptx::rsqrt(warp_sum(dot(k, k)) + kLengthEps);
  const float overlap = warp_sum(dot(q, k));
  auto with_state = [&](const TaggedLoad<4>& x) {
    return warp_sums({dot(x, s[0]), dot(x, s[1]), dot(x, s[2]), dot(x, s[3])}, lane);
  };

  // From here eight lanes have a row. d has k's scale, for its use with the raw k.
  const float kept = fast_exp(decay.x * softplus(a[0] + decay.y));
  const float d = sigmoid(b[0]) * fmaf(-kept * k_scale, with_state(k), v[0]) * k_scale;
  const float o = fmaf(d, overlap, kept * with_state(q)) * q_scale;
  if (lane % 8 == 0) publish(o);
#pragma unroll
  for (int r = 0; r < kUnit; ++r) {
    const float written = __shfl_sync(kAllLanes, d, 8 * r);
#pragma unroll
    for (int i = 0; i < 4; ++i) s[r][i] = fmaf(written, k[i], kept * s[r][i]);
  }
}

template <class V>
NYBBLE_DEVICE void run_delta(const Consumer& self, const Task& task) {
  const Delta& p = task.delta;
  const int keys = p.key_heads * p.key_dim, key = self.lane * 4;
  const int sequences = has_drafts<V>(self.launch) ? 1 : tokens_of<V>(task);
  const bool live = key < p.key_dim;

  for (int item = self.warp; item < task.range.count * sequences; item += kWarps) {
    const int unit = V::kSeveral ? small_quotient(item, sequences) : item, first = item - unit * sequences;
    const int row = (task.range.first + unit) * kUnit, last = has_drafts<V>(self.launch) ? task.tokens - 1 : first;
    auto own = [&](auto* state, int r) { return state + p.state + (row + r) * p.key_dim + key; };
    alignas(16) float s[kUnit][4] = {};
#pragma unroll
    for (int r = 0; r < kUnit; ++r) {
      const auto* from = reinterpret_cast<const float4*>(own(state_before<V>(self.launch, first), r));
      if (live) *reinterpret_cast<float4*>(s[r]) = __ldcg(from);
    }

    const int head = small_quotient(row, p.value_dim);
    const int key_head = p.tiled ? head - small_quotient(head, p.key_heads) * p.key_heads
                                 : small_quotient(head * p.key_heads, p.value_heads);
    const float2 decay = __ldg(reinterpret_cast<const float2*>(p.decay) + head);
    auto input_of = [&](int token) -> DeltaInput {
      const Exchange exchange = self.exchange(token);
      return {exchange.expect<4>(task.input, key_head * p.key_dim + key, live),
              exchange.expect<4>(task.input, keys + key_head * p.key_dim + key, live),
              exchange.expect<1>(task.input, 2 * keys + row + self.lane / 8),
              exchange.expect<1>(task.input, p.a_offset + head), exchange.expect<1>(task.input, p.b_offset + head)};
    };
    DeltaInput next = input_of(first);
    const TaggedStore tagged_store = self.exchange().tagged_store(task.output, row + self.lane / 8);
    const float width = ptx::opaque<float>(p.key_dim);
#pragma unroll 1
    for (int token = first; token <= last; ++token) {
      self.exchange().await(next.q, next.k, next.v, next.a, next.b);
      self.record(task, Moment::kFed);
      const DeltaInput in = next;
      if (token < last)
        next = input_of(token + 1), poll(next.q), poll(next.k), poll(next.v), poll(next.a), poll(next.b);
      delta_step(s, in, decay, width, self.lane, [&](float o) { tagged_store.publish(o, token); });
#pragma unroll
      for (int r = 0; r < kUnit; ++r) {
        auto* to = reinterpret_cast<float4*>(own(self.launch.sequences[token].state, r));
        if (live) __stcg(to, {s[r][0], s[r][1], s[r][2], s[r][3]});
      }
    }
  }
}

}  // namespace nybble::megakernel
