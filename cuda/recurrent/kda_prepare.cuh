// What kda.cuh needs of one chunk of one head, whatever the state. A warp has 16 tokens, and goes across the channels.
//
// A matmul needs exp(G_i - G_j) as a factor of i times a factor of j, and exp(G_i) exp(-G_j) would overflow. So it is
// cut at a token between the two, which leaves both factors at most 1. The pairs from opposite halves of an aligned
// run of tokens all share its middle, so there is one matmul for each length of run: 2, 4, 8 and 16, and then whole
// tiles. The factors are products of decays, so no sum cancels, and a decay of 0 is like any other.
#pragma once

#include "recurrent/kda.cuh"
#include "recurrent/prepare.cuh"

namespace nybble::kda {

struct PrepareMemory {
  union {
    float4 decays[kSteps][2][kWarpThreads];  // each thread's own tiles, until the last step
    struct {
      alignas(16) delta::Columns lower;
      uint8_t inverse[kDeltaChunk * kDeltaChunk * 2];
    } solving;
  };
  float beta[kDeltaChunk];
  float scales[2][kDeltaChunk];  // of keys and of queries
  uint8_t transposing[kTiles][16 * 16 * 2];
  // For a step and the next: each tile's keys, decayed to its end, and the decay over all of it.
  Words<4> earlier_keys[2][kTiles][32];
  float4 totals[2][kTiles][4];
};

// The dot products of a tile's keys, and of its queries, with the keys of a tile.
struct Overlaps {
  Sums keys, queries;

  NYBBLE_DEVICE void add(const Tile& k, const Tile& q, const Words<4>& others) {
    const Operand b = {others.at[0], others.at[2], others.at[1], others.at[3]};
    multiply_tile<Native>(keys, k.pairs<Native>().at, b), multiply_tile<Native>(queries, q.pairs<Native>().at, b);
  }
};

// A tile whose tokens lie in aligned runs of some length.
struct Runs {
  Tile keys, queries;  // times the decay from the run's start up to and including the token
  Tile written;        // the keys, times the decay after the token
  Tile kept;           // the decay over the whole run
};

class Preparer {
 public:
  NYBBLE_DEVICE Preparer(const Head& head, Chunk chunk, PrepareMemory& memory, int warp, int lane)
      : p_(head.p),
        head_(head),
        chunk_(chunk),
        memory_(memory),
        prepared_(*head.prepared<Prepared>(head.span.tile)),
        warp_(warp),
        lane_(lane) {}

  NYBBLE_DEVICE void run() {
    prefetch_decays();
    const float scales[] = {inverse_length(p_.k, 0), inverse_length(p_.k, 1), inverse_length(p_.q, 0),
                            inverse_length(p_.q, 1)};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (lane_ % 4 == 0) memory_.scales[i / 2][token(i % 2)] = scales[i];
    __syncwarp();
    if (threadIdx.x < kDeltaChunk) memory_.beta[threadIdx.x] = delta::rounded_beta(beta(threadIdx.x));
#pragma unroll 1
    for (int step = 0; step < kSteps; step += 2) load_decays(step);
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      lane_ = ptx::own_thread() % 32;  // or a dozen addresses would hold registers throughout
      const float4 decay[] = {memory_.decays[step][0][threadIdx.x], memory_.decays[step][1][threadIdx.x]};
      advance(step, scaled(p_.k, memory_.scales[0], step), scaled(p_.q, memory_.scales[1], step),
              {decay[0].x, decay[0].y, decay[0].z, decay[0].w, decay[1].x, decay[1].y, decay[1].z, decay[1].w});
    }
    store(own_, warp_);
#pragma unroll
    for (int back = 1; back < kTiles; ++back)
      if (back <= warp_) store(earlier_[back - 1], warp_ - back);
    __syncthreads();
    const SharedMatrix<kDeltaChunk> inverse = {memory_.solving.inverse, lane_};
    delta::invert(memory_.solving.lower, memory_.beta, inverse, warp_);
    delta::store_triangle(prepared_.writes, inverse, warp_);
  }

 private:
  NYBBLE_DEVICE int token(int row) const { return 16 * warp_ + row_in_tile(lane_, row); }

  template <int kPairs>
  NYBBLE_DEVICE Words<kPairs> load(const Heads<const uint16_t>& array, int row, int first) const {
    return load_channels<kPairs>(array, head_.span.sequence, chunk_, token(row), head_.key_head, first, p_.key_dim);
  }

  NYBBLE_DEVICE Tile scaled(const Heads<const uint16_t>& array, const float* scales, int step) const {
    const int first = channel_at(16 * step + lane_ % 4 * 2);
    const Words<2> upper = load<2>(array, 0, first), lower = load<2>(array, 1, first);
    const float a = scales[token(0)], b = scales[token(1)];
    return Tile::of<Native>(Words<4>{upper.at[0], lower.at[0], upper.at[1], lower.at[1]}) *
           Tile{a, a, b, b, a, a, b, b};
  }

  NYBBLE_DEVICE float inverse_length(const Heads<const uint16_t>& array, int row) const {
    float squares = 0;
#pragma unroll
    for (int first = 0; first < kMaxDeltaKeyDim; first += 32)
      squares += Vec8::of<Native>(load<4>(array, row, first + lane_ % 4 * 8)).squares();
    squares = warp_sum(squares, 4);
    return p_.normalize ? rsqrtf(squares + 1e-6f) : 1.0f;
  }

  NYBBLE_DEVICE float beta(int token) const {
    if (token >= chunk_.count) return 0;
    const int64_t at = p_.beta.offset(head_.span.sequence, chunk_.first + token, head_.value_head);
    const float value = load_float(p_.beta.data, p_.beta_dtype, at);
    return p_.a_log.data ? sigmoid(value) : value;
  }

  // A token's row. Those past the end read the last one's.
  NYBBLE_DEVICE Strided log_decays(int row) const {
    const int own = chunk_.first + least(token(row), chunk_.count - 1);
    const int64_t at = p_.log_decay.offset(head_.span.sequence, own, head_.value_head) * size_of(p_.log_decay_dtype);
    return {static_cast<const uint8_t*>(p_.log_decay.data) + at, p_.log_decay_dtype, 0, p_.channel_stride};
  }

  NYBBLE_DEVICE void prefetch_decays() const {
#pragma unroll
    for (int row = 0; row < 2; ++row) Row(log_decays(row), 0, p_.key_dim).prefetch(lane_ % 4 * 32);
  }

  // Of this step and the next.
  NYBBLE_DEVICE void load_decays(int step) const {
    const int first = 16 * step + lane_ % 4 * 8;
    Vec8 decays[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) decays[row] = Row(log_decays(row), 0, p_.key_dim)[first];
    if (p_.a_log.data) {
      const float rate = fast_exp(p_.a_log(0, head_.value_head));
      const Vec8 bias = Row(p_.dt_bias, head_.value_head, p_.key_dim)[first];
#pragma unroll
      for (Vec8& g : decays)
        g = p_.lower_bound ? g.plus(bias).map([&](float x) { return p_.lower_bound * sigmoid(rate * x); })
                           : g.plus(bias).map([&](float x) { return -rate * softplus(x); });
    }
#pragma unroll
    for (int row = 0; row < 2; ++row)
      decays[row] = decays[row].map([&](float g) { return token(row) < chunk_.count ? fast_exp(g) : 1.0f; });
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float *upper = decays[0].at + 2 * i, *lower = decays[1].at + 2 * i;
      memory_.decays[step + i / 2][i % 2][threadIdx.x] = {upper[0], upper[1], lower[0], lower[1]};
    }
  }

  // Adds the pairs that lie in two neighboring runs of kHalf tokens, and joins those.
  template <int kHalf>
  NYBBLE_DEVICE void join(Runs& runs) {
    add_own<kHalf>(runs.keys, runs.queries, runs.written);
    const Tile kept = runs.kept;
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const float other = kHalf == 8 ? kept.at[n ^ 2] : __shfl_xor_sync(kAllLanes, kept.at[n], 4 * kHalf);
      const bool is_later = kHalf == 8 ? n & 2 : lane_ & 4 * kHalf;
      if (is_later) runs.keys.at[n] *= other, runs.queries.at[n] *= other;
      if (!is_later) runs.written.at[n] *= other;
      runs.kept.at[n] *= other;
    }
  }

  // With a kHalf of 0, each token with itself.
  template <int kHalf>
  NYBBLE_DEVICE void add_own(const Tile& keys, const Tile& queries, const Tile& written) {
    Overlaps all = {};
    all.add(keys, queries, written.pairs<Native>());
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const int i = lane_ / 4, j = lane_ % 4 * 2 + n % 2, down = n / 2 % 2, across = n / 4;  // within 8 x 8, and which
      const bool is_here = kHalf == 0 ? i == j : i > j && (i ^ j) >= kHalf && (i ^ j) < 2 * kHalf;
      if (!(kHalf == 8 ? down > across : down == across && is_here)) continue;
      if (kHalf) own_.keys[n / 4][n % 4] += all.keys[n / 4][n % 4];
      own_.queries[n / 4][n % 4] += all.queries[n / 4][n % 4];
    }
  }

  // Sixteen channels.
  NYBBLE_DEVICE void advance(int step, const Tile& k, const Tile& q, const Tile& decay) {
    const int buffer = step % 2;
    add_own<0>(k, q, k);
    Runs runs = {k * decay, q * decay, k, decay};
    join<1>(runs), join<2>(runs), join<4>(runs), join<8>(runs);
    auto& [keys, queries, written, kept] = runs;
    memory_.earlier_keys[buffer][warp_][lane_] = written.pairs<Native>();
    if (lane_ < 4) memory_.totals[buffer][warp_][lane_] = {kept.at[0], kept.at[1], kept.at[4], kept.at[5]};
    __syncthreads();

#pragma unroll
    for (int back = 1; back < kTiles; ++back) {
      const int other = (warp_ - back) & (kTiles - 1);
      const Tile total = tile_of(memory_.totals[buffer][other][lane_ % 4]);
      if (back <= warp_) {
        earlier_[back - 1].add(keys, queries, memory_.earlier_keys[buffer][other][lane_]);
        keys = keys * total, queries = queries * total;
      } else {
        written = written * total;
      }
      kept = kept * total;
    }
    prepared_.keys[warp_][step][lane_] = keys.pairs<Native>();
    prepared_.queries[warp_][step][lane_] = queries.pairs<Native>();
    prepared_.written[step][warp_][lane_] = transposed(written);
    if (threadIdx.x < 4) prepared_.kept[step][lane_] = {kept.at[0], kept.at[1], kept.at[4], kept.at[5]};
  }

  NYBBLE_DEVICE Words<4> transposed(const Tile& tile) const {
    const SharedMatrix<16> matrix = {memory_.transposing[warp_], lane_};
    Words<4> b;
    matrix.store({{tile.at[0], tile.at[1], tile.at[2], tile.at[3]}, {tile.at[4], tile.at[5], tile.at[6], tile.at[7]}},
                 0, 0);
    __syncwarp();
    matrix.load_b_transposed(b.at, 0, 0);
    return b;
  }

  // One tile of A into shared memory, and of P into `prepared`.
  NYBBLE_DEVICE void store(const Overlaps& overlaps, int across) const {
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const int i = token(n / 2), j = 16 * across + column_in_tile(lane_, n / 2) + n % 2;
      memory_.solving.lower[j][i] = overlaps.keys[n / 4][n % 4] * memory_.beta[i];
    }
    prepared_.reads(warp_, across, lane_) = tile_of(overlaps.queries).pairs<Native>();
  }

  const DeltaRuleParams& p_;
  const Head& head_;
  Chunk chunk_;
  PrepareMemory& memory_;
  Prepared& prepared_;
  int warp_, lane_;
  Overlaps own_ = {}, earlier_[kTiles - 1] = {};  // the nearest first
};

}  // namespace nybble::kda

namespace nybble::NYBBLE_TIER {

__global__ void __launch_bounds__(kda::kWarpThreads, Arch::kVersion == 90 ? 3 : 1)
    kda_prepare_kernel(const __grid_constant__ DeltaRuleParams p) {
  using namespace kda;
  const int tile = blockIdx.x / p.value_heads;
  ptx::follow_previous_kernel();
  const Head head(p, p.chunks().locate(tile), blockIdx.x % p.value_heads);
  const Chunk chunk = head.chunk(head.span.tile);
  delta::clear_skipped(head, chunk, tile);
  if (head.slot < 0 || chunk.count <= 0) return;
  Preparer(head, chunk, *reinterpret_cast<PrepareMemory*>(ptx::dynamic_shared_memory()), own_warp(), threadIdx.x % 32)
      .run();
}

}  // namespace nybble::NYBBLE_TIER
