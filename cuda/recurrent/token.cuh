// One token of the gated delta rule, for a warp that keeps rows of a state in registers, with its lanes across the
// keys.
#pragma once

#include "recurrent/recurrent.h"
#include "rows/vec8.cuh"

namespace nybble::steps {

struct Launch : DeltaStepsParams {
  int parts;                       // blocks for a head
  bool is_aligned;                 // every row of a state, to 16 bytes
  Divisor by_group, by_key_heads;  // a head's key head is head / group % key_heads; tiled heads have groups of 1

  NYBBLE_DEVICE int first_token(int sequence) const {
    return offsets.data ? offsets.clamped(sequence) : sequence * (tokens / sequences);
  }
  NYBBLE_DEVICE int own_slot(int sequence) const {
    return slots.data ? slots(0, sequence) : sequence < pool ? sequence : -1;
  }
  NYBBLE_DEVICE int key_row(int token, int head) const {
    const unsigned own = unsigned(head) / by_group;
    return (token - own / by_key_heads) * key_heads + own;
  }
  NYBBLE_DEVICE uint8_t* result(int token, int head) const {
    return static_cast<uint8_t*>(y.data) + (int64_t{token} * value_heads + head) * y.stride;
  }
};

// Up to four neighboring values, and zeros. They are widened only when read, so that loading waits for nothing.
class Four {
 public:
  NYBBLE_DEVICE Four(bool is_wanted, const Strided& x, int row, int column, int count) : dtype_(x.dtype) {
    if (!is_wanted) return;
    auto load = [&](const auto* at) {
      at += x.offset(row) + column * x.column_stride;
#pragma unroll
      for (int i = 0; i < 4; ++i, at += x.column_stride) bits_[i] = i < count ? *at : 0;
    };
    dtype_ == Dtype::kFloat32 ? load(static_cast<const uint32_t*>(x.data)) : load(static_cast<const uint16_t*>(x.data));
  }

  NYBBLE_DEVICE float operator[](int i) const {
    return dtype_ == Dtype::kFloat16 ? Fp16::value(bits_[i])
                                     : bit_cast<float>(bits_[i] << (dtype_ == Dtype::kFloat32 ? 0 : 16));
  }
  NYBBLE_DEVICE float4 times(float scale) const {
    return {(*this)[0] * scale, (*this)[1] * scale, (*this)[2] * scale, (*this)[3] * scale};
  }

 private:
  Dtype dtype_;
  uint32_t bits_[4] = {};
};

enum Fields { kQuery = 1, kKey = 2, kValue = 4, kDecay = 8, kAllFields = 15 };  // beta goes with the value

// A lane's part of a token's inputs: four keys, and the four values from `first`. All loads are in flight together.
class Token {
 public:
  NYBBLE_DEVICE Token(const Launch& p, int token, int head, int lane, int first, int fields)
      : Token(p, token * p.value_heads + head, p.key_row(token, head), head, least(lane * 4, p.key_dim - 1),
              p.key_dim - lane * 4, first, fields) {}

  NYBBLE_DEVICE float4 query() const { return q_.times(p_.scale * inverse_length(q_)); }
  NYBBLE_DEVICE float4 key() const { return k_.times(inverse_length(k_)); }
  NYBBLE_DEVICE float4 values() const { return v_.times(1); }
  NYBBLE_DEVICE float beta() const { return p_.a_log.data ? sigmoid(beta_[0]) : beta_[0]; }
  NYBBLE_DEVICE float4 decay() const { return {kept(0), kept(1), kept(2), kept(3)}; }

 private:
  NYBBLE_DEVICE Token(const Launch& p, int row, int key_row, int head, int column, int keys, int first, int fields)
      : p_(p),
        q_(fields & kQuery, p.q, key_row, column, keys),
        k_(fields & kKey, p.k, key_row, column, keys),
        v_(fields & kValue, p.v, row, least(first, p.value_dim - 1), p.value_dim - first),
        beta_(fields & kValue, p.beta, row, 0, 1),
        raw_(fields & kDecay, p.log_decay, row, column, keys),
        a_log_(fields & kDecay && p.a_log.data, p.a_log, 0, head, 1),
        bias_(fields & kDecay && p.a_log.data, p.dt_bias, head, column, keys) {}

  NYBBLE_DEVICE float inverse_length(const Four& x) const {
    return p_.normalize ? ptx::rsqrt(warp_sum(x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3]) + 1e-6f) : 1.0f;
  }

  NYBBLE_DEVICE float kept(int i) const {
    if (!p_.a_log.data) return fast_exp(raw_[i]);
    const float rate = fast_exp(a_log_[0]), biased = raw_[i] + bias_[i];
    return fast_exp(p_.lower_bound ? p_.lower_bound * sigmoid(rate * biased) : -rate * softplus(biased));
  }

  const Launch& p_;
  Four q_, k_, v_, beta_, raw_, a_log_, bias_;
};

// Four rows of a state. Lanes 8r to 8r + 7 hold what there is one of for row r: its value, and its result.
struct Rows {
  float4 at[4];

  // S x.
  NYBBLE_DEVICE float recall(float4 x, int lane) const {
    auto dot = [&](int r) { return at[r].x * x.x + at[r].y * x.y + at[r].z * x.z + at[r].w * x.w; };
    return warp_sums({dot(0), dot(1), dot(2), dot(3)}, lane);
  }

  NYBBLE_DEVICE void step(float4 kept, float4 k, float value, float beta, int lane) {
#pragma unroll
    for (float4& s : at) s = {s.x * kept.x, s.y * kept.y, s.z * kept.z, s.w * kept.w};
    const float change = beta * (value - recall(k, lane));
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const float d = __shfl_sync(kAllLanes, change, 8 * r);
      at[r] = {fmaf(d, k.x, at[r].x), fmaf(d, k.y, at[r].y), fmaf(d, k.z, at[r].z), fmaf(d, k.w, at[r].w)};
    }
  }
};

}  // namespace nybble::steps
