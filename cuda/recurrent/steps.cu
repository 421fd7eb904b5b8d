// The gated delta rule a token at a time, on states in a pool.
//
// The rows of a state never meet, so a warp keeps four in registers, with its lanes across the keys. A block prepares
// eight tokens at a time in shared memory, as entries of the same kind that a log of drafts holds. This kernel is
// built for the latency of a few sequences, and for drafts. A large batch without them goes to sweep.cuh.
#include "recurrent/sweep.cuh"
#include "recurrent/token.cuh"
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

class Head {
 public:
  NYBBLE_DEVICE Head(const steps::Launch& p, int sequence)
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
      slot_ = p.own_slot(sequence);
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
      write(token, state_.recall(own_four(entry(token).q), lane_));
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
      if (!kStores) state_.at[r] = {};
      if (p_.is_aligned && count > 0) move(*reinterpret_cast<float4*>(at), state_.at[r]);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (!p_.is_aligned && i < count) move(at[i], (&state_.at[r].x)[i]);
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

  // One warp takes microseconds over an entry, and all others wait. So where warps are spare, four share it.
  NYBBLE_DEVICE void prepare_from(int token) const {
    const int count = least(count_ - token, kMaxDrafts);
    const bool is_shared = 4 * count <= kMaxDrafts;
    const int own = is_shared ? warp_ / 4 : warp_;
    stage([&] {
      if (own < count) prepare(token + own, is_shared ? 1 << warp_ % 4 : steps::kAllFields);
    });
    if (p_.drafts && !token && warp_ < least(count, p_.draft_count)) move_draft<true>();
  }

  NYBBLE_DEVICE void prepare(int token, int fields) const {
    const steps::Token inputs(p_, first_ + token, head_, lane_, row_ + lane_ * 4, fields);
    const bool has_value = fields & steps::kValue;
    const int snapshot = has_value && p_.snapshots && token < p_.slots.columns ? p_.slots(sequence_, token) : -1;
    Entry& own = entry(token);
    if (fields & steps::kQuery) own_four(own.q) = inputs.query();
    if (fields & steps::kKey) own_four(own.k) = inputs.key();
    if (has_value) {
      own_four(own.v) = inputs.values();
      if (lane_ == 0) own.beta = inputs.beta(), own.snapshot = snapshot;
    }
    if (fields & steps::kDecay) own_four(own.decay) = inputs.decay();
  }

  NYBBLE_DEVICE float4& own_four(float* vector) const { return reinterpret_cast<float4*>(vector)[lane_]; }

  NYBBLE_DEVICE void step(Entry& e) {
    state_.step(own_four(e.decay), own_four(e.k), e.v[warp_ * kWarpRows + lane_ / 8], e.beta, lane_);
  }

  NYBBLE_DEVICE void write(int token, float y) const {
    const int column = row_ + warp_ * kWarpRows + lane_ / 8;
    uint8_t* to = p_.result(first_ + token, head_);
    if (lane_ % 8 == 0 && column < p_.value_dim) store_float(to, p_.y.dtype, column, y);
  }

  const steps::Launch& p_;
  int sequence_, head_, warp_, lane_, rows_, first_, count_, slot_, replayed_, row_;
  steps::Rows state_;
};

// Each of a block's first loads depends on the one before. So while the previous kernel still runs, it follows that
// chain as far as L2, through indices that may yet change and that therefore must not stay in L1.
NYBBLE_DEVICE void prefetch(const steps::Launch& p, int sequence) {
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
    steps_kernel(const __grid_constant__ steps::Launch p) {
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

// It needs a warp for each scheduler of the GPU, or else the other kernel's many short warps end sooner.
bool suits_sweep(const steps::Launch& p, Stream stream) {
  const int64_t warps = int64_t{p.sequences} * p.value_heads * ceil_div(p.value_dim, steps::kSweepRows);
  const bool is_plain = !p.drafts && !p.snapshots && !p.checkpoints.data;
  return is_plain && p.is_aligned && p.tokens <= p.sequences && warps >= 4 * multiprocessors(stream.device);
}

}  // namespace

void delta_steps(const DeltaStepsParams& p, Stream stream) {
  const bool is_aligned = (reinterpret_cast<uintptr_t>(p.state) | 4 * (p.key_dim | p.state_stride)) % 16 == 0;
  const Divisor by_group(p.tiled_heads ? 1 : p.value_heads / p.key_heads);
  steps::Launch launch = {p, 1, is_aligned, by_group, Divisor(p.key_heads)};
  if (suits_sweep(launch, stream)) {
    launch.parts = ceil_div(p.value_dim, steps::kSweepWarps * steps::kSweepRows);
    const Grid grid = {.blocks = int64_t{p.sequences} * p.value_heads * launch.parts,
                       .threads = 32 * steps::kSweepWarps,
                       .overlaps = Arch::kClusters};
    return launch_kernel<delta_sweep_kernel>("delta_rule", launch, grid, stream);
  }

  // A head's log is read and then overwritten, so its blocks form a cluster, or else it has only one.
  const int parts = ceil_div(p.value_dim, kMaxDrafts * kWarpRows);
  const bool is_whole = p.drafts && (!Arch::kClusters || parts > 8);
  const int warps = is_whole ? least(parts * kMaxDrafts, kMostStepWarps) : kMaxDrafts;
  launch.parts = is_whole ? 1 : parts;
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
