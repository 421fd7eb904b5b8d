// The gated delta rule a token at a time, on states in a pool.
//
// The rows of a state never meet, so a warp keeps four in registers, with its lanes across the keys. A block prepares
// eight tokens at a time in shared memory, as entries of the same kind that a log of drafts holds.
#include "rows/vec8.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

// Only Hopper's code fits the 64 registers that 32 warps leave, and Volta's needs more than 128.
constexpr int kMostStepWarps = Arch::kWgmma ? 32 : Arch::kVolta ? 8 : 16;
constexpr int kFewestStepBlocks = Arch::kVolta ? 1 : 0;  // left to choose, ptxas spills to fit a second one there
constexpr int kWarpRows = 4;

struct alignas(16) Entry {
  float q[kMaxDeltaKeyDim], k[kMaxDeltaKeyDim], decay[kMaxDeltaKeyDim], v[32 * 4];  // four for each lane
  float beta;
  int snapshot;
};

enum Fields { kQuery = 1, kKey = 2, kValue = 4, kDecay = 8 };  // of an entry; beta and snapshot go with the value

struct StepsLaunch : DeltaStepsParams {
  int parts;                       // blocks for a head
  bool is_aligned;                 // every row of a state, to 16 bytes
  Divisor by_group, by_key_heads;  // a head's key head is head / group % key_heads; tiled heads have groups of 1

  NYBBLE_DEVICE int first_token(int sequence) const {
    return offsets.data ? offsets.clamped(sequence) : sequence * (tokens / sequences);
  }
  NYBBLE_DEVICE int key_row(int token, int head) const {
    const unsigned own = unsigned(head) / by_group;
    return (token - own / by_key_heads) * key_heads + own;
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

 private:
  Dtype dtype_;
  uint32_t bits_[4] = {};
};

class Head {
 public:
  NYBBLE_DEVICE Head(const StepsLaunch& p, int sequence)
      : p_(p),
        sequence_(sequence),
        head_(blockIdx.x / p.parts % p.value_heads),
        warp_(own_warp()),
        lane_(threadIdx.x % 32),
        rows_(blockDim.x / 32 * kWarpRows),
        first_(p.first_token(sequence)),
        count_(p.first_token(sequence + 1) - first_) {
    const int64_t accepted = p.accepted.data ? p.accepted.raw(0, sequence) : !p.drafts;
    replayed_ = p.drafts ? least<int64_t>(greatest<int64_t>(accepted, 0), p.draft_count) : 0;
    if (p.snapshots) {
      slot_ = accepted >= 1 && accepted <= p.slots.columns ? p.slots(sequence, accepted - 1) : -1;
    } else {
      slot_ = p.slots.data ? p.slots(0, sequence) : sequence < p.pool ? sequence : -1;
    }
  }

  NYBBLE_DEVICE void run() {
    for (row_ = blockIdx.x % p_.parts * rows_; row_ < p_.value_dim; row_ += p_.parts * rows_) {
      if (slot_ < 0) {
        for (int token = 0; token < count_; ++token) write(token, 0);
      } else if (count_ > 0 || replayed_) {
        advance();
      }
    }
  }

 private:
  NYBBLE_DEVICE static Entry& entry(int i) {
    return reinterpret_cast<Entry*>(ptx::dynamic_shared_memory())[i % kMaxDrafts];
  }

  NYBBLE_DEVICE void advance() {
    move_state<false>(slot_);
    if (replayed_) {
      stage([&] {
        if (warp_ < replayed_) move_draft<false>();
      });
      if (p_.parts > 1) ptx::cluster_sync();
      for (int i = 0; i < replayed_; ++i) step(entry(i));
      move_state<true>(slot_);
    }
    const int64_t marked = p_.checkpoints.data ? p_.checkpoints.raw(sequence_, 0) : -1;
    for (int token = 0; token < count_; ++token) {
      if (token % kMaxDrafts == 0) prepare_from(token);
      step(entry(token));
      write(token, recall(entry(token).q));
      move_state<true>(entry(token).snapshot);
      if (token == marked) move_state<true>(p_.checkpoints(sequence_, 1));
    }
    if (!p_.drafts && !p_.snapshots) move_state<true>(slot_);
  }

  NYBBLE_DEVICE static void stage(auto fill) { __syncthreads(), fill(), __syncthreads(); }

  template <bool kStores>
  NYBBLE_DEVICE void move_state(int slot) {
    if (slot < 0) return;
    const int key = lane_ * 4, first = row_ + warp_ * kWarpRows;
    float* at = p_.state + slot * p_.state_stride + ((head_ * p_.value_dim + first) * p_.key_dim + key);
    auto move = [](auto& memory, auto& own) { kStores ? memory = own : own = memory; };
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r, at += p_.key_dim) {
      const int count = first + r < p_.value_dim ? p_.key_dim - key : 0;
      if (!kStores) s_[r] = {};
      if (p_.is_aligned && count > 0) move(*reinterpret_cast<float4*>(at), s_[r]);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (!p_.is_aligned && i < count) move(at[i], (&s_[r].x)[i]);
    }
  }

  // A warp's entry. What all rows share is logged only with the last of them, since the others still need the old.
  template <bool kStores>
  NYBBLE_DEVICE void move_draft() const {
    const int keys = p_.key_dim, size = 2 * keys + p_.value_dim + 1;
    float* draft = p_.drafts + slot_ * p_.drafts_stride + (int64_t{head_} * p_.draft_count + warp_) * size;
    const bool shares = !kStores || row_ + rows_ >= p_.value_dim;
    auto move = [&](int at, float& own, bool exists) {
      if (kStores && exists) draft[at] = own;
      if (!kStores) own = exists ? draft[at] : 0.0f;
    };
    Entry& own = entry(warp_);
#pragma unroll
    for (int i = lane_; i - lane_ < kMaxDeltaKeyDim; i += 32) {
      move(i, own.k[i], shares && i < keys), move(keys + i, own.decay[i], shares && i < keys);
      move(2 * keys + row_ + i, own.v[i], i < rows_ && row_ + i < p_.value_dim);
    }
    if (lane_ == 0) move(size - 1, own.beta, shares);
  }

  NYBBLE_DEVICE float decay(float raw, float a_log, float bias) const {
    if (!p_.a_log.data) return fast_exp(raw);
    const float rate = fast_exp(a_log), biased = raw + bias;
    return fast_exp(p_.lower_bound ? p_.lower_bound * sigmoid(rate * biased) : -rate * softplus(biased));
  }

  // One warp takes microseconds over an entry, and all others wait. So where warps are spare, four share it.
  NYBBLE_DEVICE void prepare_from(int token) const {
    const int count = least(count_ - token, kMaxDrafts);
    const bool is_shared = 4 * count <= kMaxDrafts;
    const int own = is_shared ? warp_ / 4 : warp_;
    stage([&] {
      if (own < count) prepare(token + own, is_shared ? 1 << warp_ % 4 : kQuery | kKey | kValue | kDecay);
    });
    if (p_.drafts && !token && warp_ < least(count, p_.draft_count)) move_draft<true>();
  }

  // All loads come first, so that they are in flight together.
  NYBBLE_DEVICE void prepare(int token, int fields) const {
    const int row = (first_ + token) * p_.value_heads + head_, key_row = p_.key_row(first_ + token, head_);
    const int column = least(lane_ * 4, p_.key_dim - 1), keys = p_.key_dim - lane_ * 4, first = row_ + lane_ * 4;
    const bool has_value = fields & kValue, has_gates = fields & kDecay && p_.a_log.data;
    const Four q(fields & kQuery, p_.q, key_row, column, keys), k(fields & kKey, p_.k, key_row, column, keys);
    const Four v(has_value, p_.v, row, least(first, p_.value_dim - 1), p_.value_dim - first);
    const Four beta(has_value, p_.beta, row, 0, 1), raw(fields & kDecay, p_.log_decay, row, column, keys);
    const Four a_log(has_gates, p_.a_log, 0, head_, 1), bias(has_gates, p_.dt_bias, head_, column, keys);
    const int snapshot = has_value && p_.snapshots && token < p_.slots.columns ? p_.slots(sequence_, token) : -1;

    auto inverse_length = [&](const Four& x) {
      return p_.normalize ? ptx::rsqrt(warp_sum(x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3]) + 1e-6f) : 1.0f;
    };
    auto put = [&](float* to, const Four& x, float scale) {
      reinterpret_cast<float4*>(to)[lane_] = {x[0] * scale, x[1] * scale, x[2] * scale, x[3] * scale};
    };
    Entry& own = entry(token);
    if (fields & kQuery) put(own.q, q, p_.scale * inverse_length(q));
    if (fields & kKey) put(own.k, k, inverse_length(k));
    if (has_value) {
      put(own.v, v, 1);
      if (lane_ == 0) own.beta = p_.a_log.data ? sigmoid(beta[0]) : beta[0], own.snapshot = snapshot;
    }
    if (fields & kDecay) {
      auto kept = [&](int i) { return decay(raw[i], a_log[0], bias[i]); };
      reinterpret_cast<float4*>(own.decay)[lane_] = {kept(0), kept(1), kept(2), kept(3)};
    }
  }

  // S x, where lanes 8r to 8r + 7 get row r.
  NYBBLE_DEVICE float recall(const float* vector) const {
    const float4 x = reinterpret_cast<const float4*>(vector)[lane_];
    auto dot = [&](int r) { return s_[r].x * x.x + s_[r].y * x.y + s_[r].z * x.z + s_[r].w * x.w; };
    return warp_sums({dot(0), dot(1), dot(2), dot(3)}, lane_);
  }

  NYBBLE_DEVICE void step(const Entry& e) {
    const float4 kept = reinterpret_cast<const float4*>(e.decay)[lane_],
                 k = reinterpret_cast<const float4*>(e.k)[lane_];
#pragma unroll
    for (float4& s : s_) s = {s.x * kept.x, s.y * kept.y, s.z * kept.z, s.w * kept.w};
    const float change = e.beta * (e.v[warp_ * kWarpRows + lane_ / 8] - recall(e.k));
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      const float d = __shfl_sync(kAllLanes, change, 8 * r);
      s_[r] = {fmaf(d, k.x, s_[r].x), fmaf(d, k.y, s_[r].y), fmaf(d, k.z, s_[r].z), fmaf(d, k.w, s_[r].w)};
    }
  }

  NYBBLE_DEVICE void write(int token, float y) const {
    const int column = row_ + warp_ * kWarpRows + lane_ / 8;
    uint8_t* to = static_cast<uint8_t*>(p_.y.data) + (int64_t{first_ + token} * p_.value_heads + head_) * p_.y.stride;
    if (lane_ % 8 == 0 && column < p_.value_dim) store_float(to, p_.y.dtype, column, y);
  }

  const StepsLaunch& p_;
  int sequence_, head_, warp_, lane_, rows_, first_, count_, slot_, replayed_, row_;
  float4 s_[kWarpRows];
};

// Each of a block's first loads depends on the one before. So while the previous kernel still runs, it follows that
// chain as far as L2, through indices that may yet change and that therefore must not stay in L1.
NYBBLE_DEVICE void prefetch(const StepsLaunch& p, int sequence) {
  auto peek = [](const Indices& x, int row, int column) {
    return __ldcg(static_cast<const unsigned*>(x.data) +
                  (row * x.row_stride + column * x.column_stride) * (1 + x.is_wide));
  };
  const int head = blockIdx.x / p.parts % p.value_heads, rows = blockDim.x / 32 * kWarpRows, lane = threadIdx.x % 32;
  const unsigned accepted = p.accepted.data ? peek(p.accepted, 0, sequence) : 1;
  const unsigned token = (p.offsets.data ? peek(p.offsets, 0, sequence) : p.first_token(sequence)) + threadIdx.x / 32;
  if (p.snapshots && accepted - 1 >= p.slots.columns) return;
  const unsigned slot = !p.slots.data ? sequence
                        : p.snapshots ? peek(p.slots, sequence, accepted - 1)
                                      : peek(p.slots, 0, sequence);
  auto floats = [](const float* first, int count) {
    for (int i = threadIdx.x * 32; i < count; i += blockDim.x * 32) ptx::prefetch_to_l2(first + i);
  };
  if (slot < p.pool) {
    const int first = blockIdx.x % p.parts * rows, log = p.draft_count * (2 * p.key_dim + p.value_dim + 1);
    floats(p.state + slot * p.state_stride + (int64_t{head} * p.value_dim + first) * p.key_dim,
           least(rows, p.value_dim - first) * p.key_dim);
    floats(p.drafts + slot * p.drafts_stride + head * log, log);
  }
  if (token >= p.tokens) return;
  const int row = token * p.value_heads + head, key_row = p.key_row(token, head);
  auto values = [&](const Strided& x, int row, int columns) {
    const int64_t offset = x.offset(row) + lane * 32 * x.column_stride;
    if (x.data && lane * 32 < columns)
      ptx::prefetch_to_l2(static_cast<const uint8_t*>(x.data) + offset * size_of(x.dtype));
  };
  values(p.q, key_row, p.key_dim), values(p.k, key_row, p.key_dim), values(p.v, row, p.value_dim);
  values(p.log_decay, row, p.key_dim), values(p.beta, row, 1), values(p.a_log, 0, p.value_heads),
      values(p.dt_bias, head, p.key_dim);
}

// A last block clears the tokens that no sequence has.
__global__ void __launch_bounds__(kMostStepWarps * 32, kFewestStepBlocks)
    steps_kernel(const __grid_constant__ StepsLaunch p) {
  const int sequence = blockIdx.x / p.parts / p.value_heads;
  ptx::let_next_kernel_start();
  if (sequence < p.sequences) prefetch(p, sequence);
  ptx::wait_for_previous_kernel();
  if (sequence < p.sequences) return Head(p, sequence).run();
  if (blockIdx.x + 1 < gridDim.x) return;
  auto clear = [&](int first, int end) {
    for (int64_t row = int64_t{first} * p.value_heads + threadIdx.x / 32; row < int64_t{end} * p.value_heads;
         row += blockDim.x / 32)
      for (int column = threadIdx.x % 32 * 8; column < p.value_dim; column += 32 * 8) Vec8{}.store(p.y, row, column);
  };
  if (p.offsets.data) clear(0, p.first_token(0)), clear(p.first_token(p.sequences), p.tokens);
}

}  // namespace

// A head's log is read and then overwritten, so its blocks form a cluster, or else it has only one.
void delta_steps(const DeltaStepsParams& p, Stream stream) {
  const int parts = ceil_div(p.value_dim, kMaxDrafts * kWarpRows);
  const bool is_whole = p.drafts && (!Arch::kClusters || parts > 8);
  const int warps = is_whole ? least(parts * kMaxDrafts, kMostStepWarps) : kMaxDrafts;
  const bool is_aligned = (reinterpret_cast<uintptr_t>(p.state) | 4 * (p.key_dim | p.state_stride)) % 16 == 0;
  const Divisor by_group(p.tiled_heads ? 1 : p.value_heads / p.key_heads);
  const StepsLaunch launch = {p, is_whole ? 1 : parts, is_aligned, by_group, Divisor(p.key_heads)};
  Grid grid = {.blocks = (int64_t{p.sequences} * p.value_heads + 1) * launch.parts,
               .threads = 32 * warps,
               .shared_bytes = kMaxDrafts * sizeof(Entry),
               .cluster = p.drafts ? launch.parts : 1,
               .overlaps = Arch::kClusters};
  // Blocks that start early crowd onto the multiprocessors that are free first, so a small grid lets each hold three.
  if (grid.overlaps && 2 * grid.blocks <= 3 * multiprocessors(stream.device))
    grid.shared_bytes = greatest(grid.shared_bytes, Arch::kSharedBytes / 4 + 1024);
  launch_kernel<steps_kernel>("delta_rule", launch, grid, stream);
}

}  // namespace nybble::NYBBLE_TIER
