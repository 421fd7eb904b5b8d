// A token's heads on their way to attention: normalized, rotated, and put in their place in a cache.
//
// A block has one token. A group of lanes takes one head after another, so that it reads the token's angles only once.
#include <algorithm>
#include <bit>

#include "attention/angles.cuh"
#include "rows/rounding.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

constexpr int kMostHeadThreads = 512;
// 0 leaves ptxas to choose. On all tiers but Hopper's it would spill to fit one more block.
constexpr int kLeastBlocks = Arch::kWgmma ? 0 : 1;
constexpr int kMostRounds = 12;  // for a warp among many: enough to pay for its setup

struct RotaryLaunch : RotaryParams {
  int shift;   // log2 of the lanes for a head
  int rounds;  // for a warp, each with a head for every thread group
  Divisor by_page;
  float inverse_dim;
};

// Dimension i turns with i + rotated / 2, which is in the same place of another lane if that is a multiple of 8, as
// kRegular promises.
template <bool kRegular>
class Rotation {
 public:
  NYBBLE_DEVICE Rotation(const RotaryParams& p, int position, int column) : half_(p.rotated / 2), column_(column) {
    if (position < 0 || column >= p.rotated) return;
    if (p.has_frequencies) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int own = least(column + i, p.rotated - 1);
        const double turns_per_position = p.table(0, own < half_ ? own : own - half_) * kTurnsPerRadian;
        rotation_at(turns_per_position, position, sine_.at[i], cosine_.at[i]);
        sine_.at[i] *= own < half_ ? -1.0f : 1.0f;
      }
    } else if constexpr (kRegular) {
      const Row table(p.table, position, p.rotated);
      const int angle = column < half_ ? column : column - half_;
      table.prefetch(half_ + angle);
      cosine_ = table[angle], sine_ = table[half_ + angle] * (column < half_ ? -1.0f : 1.0f);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int own = column + i, angle = own < half_ ? own : own - half_;
        if (own >= p.rotated) continue;
        cosine_.at[i] = p.table(position, angle),
        sine_.at[i] = p.table(position, half_ + angle) * (own < half_ ? -1 : 1);
      }
    }
  }

  template <class T>
  NYBBLE_DEVICE Words<4> turn(const Words<4>& pairs) const {
    Vec8 x = Vec8::of<T>(pairs);
    if (kRegular) {
      const int other = threadIdx.x + (column_ < half_ ? half_ : -half_) / 8 & 31;
      auto from_other = [&](int i) { return __shfl_sync(kAllLanes, pairs.at[i], other); };
      const Vec8 partner = Vec8::of<T>({from_other(0), from_other(1), from_other(2), from_other(3)});
      return column_ < 2 * half_ ? (x * cosine_).plus(partner * sine_).template pairs<T>() : pairs;
    }
    float* all = reinterpret_cast<float*>(ptx::dynamic_shared_memory()) + threadIdx.x * 8;
    __syncwarp();
    x.store(all);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (column_ + i < 2 * half_)
        x.at[i] = x.at[i] * cosine_.at[i] + all[column_ + i < half_ ? i + half_ : i - half_] * sine_.at[i];
    return x.pairs<T>();
  }

 private:
  int half_, column_;
  Vec8 cosine_ = {}, sine_ = {};
};

// With kRegular all sources `have_pairs`.
template <class T, bool kRegular, int kBatch>
__global__ void __launch_bounds__(kMostHeadThreads, kLeastBlocks)
    rotary_kernel(const __grid_constant__ RotaryLaunch p) {
  const int token = blockIdx.x, lanes = 1 << p.shift, thread_groups = 32 >> p.shift,
            thread_group = threadIdx.x % 32 >> p.shift;
  const int column = (threadIdx.x & (lanes - 1)) * 8, first_round = own_warp() * p.rounds;
  // Calls visit(part, its heads, this thread group's first head, the warp's end) for the warp's share of q, k and v.
  auto for_each_part = [&](auto visit) {
#pragma unroll 1
    for (int part = 0, first = first_round * thread_groups; part < 3; ++part) {
      const int heads = part ? p.kv_heads : p.heads, end = least(first + p.rounds * thread_groups, heads);
      if (greatest(first, 0) < end) visit(part, heads, greatest(first, 0) + thread_group, end);
      first -= (heads + thread_groups - 1) & -thread_groups;
    }
  };
  ptx::let_next_kernel_start();
  for_each_part([&](int part, int heads, int head, int end) {
    if (part < 2 && p.weights[part].data && p.rounds == 1) Row(p.weights[part], 0, p.dim).prefetch(column);
    // A lane for each line.
#pragma unroll 1
    for (head += column % 64 / 8 * thread_groups; head < end; head += 8 * thread_groups)
      Row<kRegular>(p.sources[part], token * heads + head, p.dim).prefetch(column / 64 * 64);
  });
  ptx::wait_for_previous_kernel();
  const int position = p.positions(0, token), slot = p.slots(0, token);
  const int page = uint32_t(slot) / p.by_page, within = slot - page * p.page_size;
  const Rotation<kRegular> rotate(p, position, column);

  for_each_part([&](int part, int heads, int head, int end) {
    if (part && (position < 0 || slot < 0)) return;
    const bool is_normed = part < 2 && p.weights[part].data;
    const Vec8 weight =
        is_normed ? Row(p.weights[part], 0, p.dim)[column].map([&](float w) { return p.offset + w; }) : Vec8{};
    const Cache& cache = p.caches[part == 2];
    const int64_t stride = part ? cache.head_stride : p.y.stride / 2;
    uint16_t* to = column + (part ? cache(page, within, head)
                                  : static_cast<uint16_t*>(p.y.data) + (token * heads + head) * stride);
#pragma unroll 1
    for (; head - thread_group < end; head += kBatch * thread_groups) {  // whole warps stay together
      Words<4> pairs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int own = head + i * thread_groups;
        pairs[i] =
            Row<kRegular>(p.sources[part], token * heads + own, own < end && position >= 0 ? p.dim : 0).pairs(column);
      }
      if (is_normed) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const Vec8 x = Vec8::of<T>(pairs[i]);
          const float scale = ptx::rsqrt(warp_sum_of(x.squares(), lanes) * p.inverse_dim + p.eps);
          pairs[i] = (x * scale * weight).template pairs<T>();
        }
      }
      if (part < 2) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) pairs[i] = rotate.template turn<T>(pairs[i]);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i, to += thread_groups * stride) {
        if (head + i * thread_groups >= end) continue;
        if (position < 0) pairs[i] = {};
        if (!kRegular) store_pairs(to, p.dim - column, pairs[i]);
        if (kRegular && column < p.dim) *reinterpret_cast<Words<4>*>(to) = pairs[i];
      }
    }
  });
}

constexpr int kGeneralWarps = 8;

// For wide heads, and the options that few models have. A warp takes one head at a time, through shared memory.
__global__ void __launch_bounds__(kGeneralWarps * 32, kLeastBlocks)
    general_rotary_kernel(const __grid_constant__ RotaryLaunch p) {
  const int token = blockIdx.x, warp = own_warp(), first_column = threadIdx.x % 32 * 8, half = p.rotated / 2;
  auto* angles = reinterpret_cast<float*>(ptx::dynamic_shared_memory());  // cosines, and then sines
  float* values = angles + (1 + warp) * kMaxPagedDim;
  ptx::follow_previous_kernel();
  const int position = p.positions(0, token), slot = position >= 0 && token < p.slots.columns ? p.slots(0, token) : -1;
  if (const int i = threadIdx.x; i < half) {
    static_assert(kMaxPagedDim / 2 <= kGeneralWarps * 32);
    float cosine = 0, sine = 0;
    if (p.has_frequencies) rotation_at(p.table(0, i) * kTurnsPerRadian, position, sine, cosine);
    if (!p.has_frequencies && position >= 0) cosine = p.table(position, i), sine = p.table(position, half + i);
    angles[i] = cosine * p.rotary_scale, angles[half + i] = sine * p.rotary_scale;
  }
  __syncthreads();

#pragma unroll 1
  for (int item = warp; item < p.heads + (slot < 0 ? 0 : 2 * p.kv_heads); item += kGeneralWarps) {
    const int part = (item >= p.heads) + (item >= p.heads + p.kv_heads), turning = part < 2 ? p.rotated : 0;
    const int head = part ? item - p.heads - (part - 1) * p.kv_heads : item;
    const int row = token * (part ? p.kv_heads : p.heads) + head;
    auto for_each_vec8 = [&](auto visit) {
#pragma unroll 1
      for (int column = first_column; column < p.dim; column += 32 * 8) visit(column);
    };
    float squares = 0;
    __syncwarp();
    for_each_vec8([&](int column) {
      const Vec8 x = Row(p.sources[part], row, position < 0 ? 0 : p.dim)[column];
      squares += x.squares(), x.store(values + column);
    });
    if (part < 2 && p.weights[part].data && position >= 0) {
      const float scale = ptx::rsqrt(warp_sum(squares) * p.inverse_dim + p.eps);
      for_each_vec8([&](int column) {
        const Vec8 weight = Row(p.weights[part], 0, p.dim)[column].map([&](float w) { return p.offset + w; });
        (Vec8::of(values + column) * scale * weight).rounded_to(p.y.dtype).store(values + column);
      });
    }
    __syncwarp();

    const float factor = part ? 1.0f : query_factor(p.temperature, p.temperature_period, greatest(position, 0));
    const int page = greatest(slot, 0) / p.by_page;
    uint16_t* to = part ? p.caches[part - 1](page, slot - page * p.page_size, head)
                        : static_cast<uint16_t*>(p.y.data) + row * (p.y.stride / 2);
    for_each_vec8([&](int column) {
      Vec8 x = Vec8::of(values + column);
#pragma unroll
      for (int i = 0, own = column; i < 8; ++i, ++own) {
        if (own >= turning) break;
        x.at[i] = own < half ? x.at[i] * angles[own] - values[own + half] * angles[half + own]
                             : x.at[i] * angles[own - half] + values[own - half] * angles[own];
      }
      store_pairs(to + column, p.dim - column, (x * factor).pairs(p.y.dtype));
    });
  }
}

// Here adjacent pairs turn, among the last dimensions.
class PairRotation {
 public:
  NYBBLE_DEVICE PairRotation(const LatentParams& p, int position, int column, int dim) {
    const int first = (column - dim + p.rotated) / 2;
    if (!(turns_ = first >= 0 && column < dim && position >= 0)) return;
    auto load = [&](auto value) {
#pragma unroll
      for (int i = 0; i < 4; ++i) cosine_[i] = value(first + i), sine_[i] = value(p.rotated / 2 + first + i);
    };
    if (p.has_frequencies) {
#pragma unroll
      for (int i = 0; i < 4; ++i) rotation_at(p.table(0, first + i) * kTurnsPerRadian, position, sine_[i], cosine_[i]);
    } else if (p.table.dtype != Dtype::kFloat32) {
      load([&](int i) { return p.table(position, i); });
    } else {  // with no branch between the loads
      const float* row = static_cast<const float*>(p.table.data) + p.table.offset(position);
      load([&](int i) { return row[i * p.table.column_stride]; });
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) cosine_[i] *= p.rotary_scale, sine_[i] *= p.rotary_scale;
  }

  NYBBLE_DEVICE Vec8 operator()(Vec8 x) const {
#pragma unroll
    for (int i = 0; i < 4 && turns_; ++i) {
      const float a = x.at[2 * i], b = x.at[2 * i + 1];
      x.at[2 * i] = a * cosine_[i] - b * sine_[i], x.at[2 * i + 1] = a * sine_[i] + b * cosine_[i];
    }
    return x;
  }

 private:
  bool turns_;
  float cosine_[4], sine_[4];
};

// A token's latent on its way to the cache, after its norm if it has one.
class NormedLatent {
 public:
  NYBBLE_DEVICE NormedLatent(const LatentParams& p, int token, int lane) : p_(p), kv_(p.kv, token, p.dim) {
    if (!p.normed) return;
    float squares = 0;
#pragma unroll 2
    for (int column = lane * 8; column < p.normed; column += 32 * 8) squares += kv_[column].squares();
    scale_ = rsqrtf(warp_sum(squares) / p.normed + p.kv_eps);
  }

  NYBBLE_DEVICE Vec8 operator[](int column) const {
    const Vec8 x = kv_[column];
    return column < p_.normed ? (x * scale_ * Row(p_.weight, 0, p_.normed)[column]).rounded_to(p_.y.dtype) : x;
  }

 private:
  const LatentParams& p_;
  Row<> kv_;
  float scale_;
};

NYBBLE_DEVICE void cache_latent(const LatentParams& p, int token, int position, int lane) {
  const int slot = position >= 0 && token < p.slots.columns ? p.slots(0, token) : -1;
  if (slot < 0) return;
  const int coded = p.is_fp8 ? p.dim - p.rotated : 0;
  uint8_t *page = p.cache + slot / p.page_size * p.page_stride, *data = page + slot % p.page_size * p.row_stride;
  uint8_t* scales = page + p.page_size * p.data_bytes() + slot % p.page_size * p.scale_bytes();
  const NormedLatent kv(p, token, lane);
  auto put = [](uint8_t* to, Words<2> words) {
    if (reinterpret_cast<uintptr_t>(to) % 8 == 0) return void(*reinterpret_cast<Words<2>*>(to) = words);
#pragma unroll
    for (int i = 0; i < 8; ++i) to[i] = words.at[i / 4] >> i % 4 * 8;
  };
#pragma unroll 1
  for (int column = lane * 8; column - lane * 8 < p.dim; column += 32 * 8) {
    const Vec8 x = kv[column];
    const uint32_t exponent = p.is_fp8 ? exponent_above(ptx::max_or_nan(x.peak(8), 1e-4f) / kLargestE4M3) : 0;
    if (column < coded) {
      put(data + column, e4m3_codes(x * E8M0::value(254 - exponent)));
      if (column % 64 == 0) scales[column / 64] = exponent;
    } else if (column < p.dim) {
      const Words<4> pairs = PairRotation(p, position, column, p.dim)(x).pairs(p.y.dtype);
      put(data + 2 * column - coded, {pairs.at[0], pairs.at[1]}),
          put(data + 2 * column - coded + 8, {pairs.at[2], pairs.at[3]});
    }
  }
  if (p.is_fp8 && lane >= coded / 64 && lane < p.scale_bytes()) scales[lane] = 0;
}

constexpr int kLatentWarps = 4, kLatentLoads = 8;

// A warp has the token's latent, or some of its heads, for which it reads the angles once. A lane has up to kPieces
// eights of each.
template <class T, int kPieces, bool kPairs>
__global__ void __launch_bounds__(kLatentWarps * 32, Arch::kWgmma ? 5 : 1)
    latent_kernel(const __grid_constant__ LatentParams p) {
  constexpr int kHeads = kLatentLoads / kPieces;
  ptx::follow_previous_kernel();
  const int units = ceil_div(p.padded_heads, kHeads) + 1, lane = threadIdx.x % 32;
  const unsigned index = blockIdx.x * kLatentWarps + own_warp(), token = index / units, unit = index % units;
  if (token >= p.tokens) return;
  Words<4> pairs[kHeads][kPieces];
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    const int head = unit * kHeads + i;
    const Row<kPairs> q(p.q, token * p.heads + head, head < p.heads ? p.query_dim : 0);
#pragma unroll
    for (int j = 0; j < kPieces; ++j) pairs[i][j] = q.pairs((32 * j + lane) * 8);
  }
  const int position = p.positions(0, token);
  if (unit + 1 == units) return cache_latent(p, token, position, lane);

  float scales[kHeads];
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    float squares = 0;
#pragma unroll
    for (int j = 0; j < kPieces; ++j) squares += Vec8::of<T>(pairs[i][j]).squares();
    scales[i] = p.norms_queries ? rsqrtf(warp_sum(squares) / p.query_dim + p.eps) : 1.0f;
  }
#pragma unroll
  for (int j = 0; j < kPieces; ++j) {
    const int column = (32 * j + lane) * 8;
    const PairRotation rotate(p, position, column, p.query_dim);
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      const int head = unit * kHeads + i;
      const Words<4> y = head < p.heads && position >= 0
                             ? rotate(Vec8::of<T>(pairs[i][j]) * scales[i]).template pairs<T>()
                             : Words<4>{};
      auto* to =
          reinterpret_cast<uint16_t*>(static_cast<uint8_t*>(p.y.data) + (token * p.padded_heads + head) * p.y.stride);
      if (head < p.padded_heads) store_pairs(to + column, p.query_dim - column, y);
    }
  }
}

template <class T, int kPieces, bool kPairs>
void launch_latents(const LatentParams& p, Stream stream) {
  const int64_t warps = int64_t{p.tokens} * (ceil_div(p.padded_heads, kLatentLoads / kPieces) + 1);
  const Grid grid = {
      .blocks = ceil_div<int64_t>(warps, kLatentWarps), .threads = kLatentWarps * 32, .overlaps = Arch::kClusters};
  launch_kernel<latent_kernel<T, kPieces, kPairs>>("mla_cache_insert", p, grid, stream);
}

}  // namespace

void rotate_and_cache(const RotaryParams& p, Stream stream) {
  if (p.dim > kMaxAttentionDim || p.rotary_scale != 1 || p.temperature || p.slots.columns < p.tokens) {
    const Grid grid = {.blocks = p.tokens,
                       .threads = kGeneralWarps * 32,
                       .shared_bytes = (1 + kGeneralWarps) * kMaxPagedDim * 4,
                       .overlaps = Arch::kClusters};
    const RotaryLaunch launch = {p, 0, 0, Divisor(p.page_size), 1.0f / p.dim};
    return launch_kernel<general_rotary_kernel>("qk_norm_rope_cache", launch, grid, stream);
  }
  const int shift = std::bit_width<unsigned>(ceil_div(p.dim, 8) - 1);
  const int rounds = ceil_div(p.heads, 32 >> shift) + 2 * ceil_div(p.kv_heads, 32 >> shift);
  const int each = ceil_div(rounds, p.tokens > 4 * multiprocessors(stream.device)
                                        ? least(ceil_div(rounds, kMostRounds), kMostHeadThreads / 32)
                                        : kMostHeadThreads / 32);
  const int threads = 32 * ceil_div(rounds, each);
  auto is_aligned = [](const Cache& c) {
    return (reinterpret_cast<uintptr_t>(c.data) | 2 * (c.sequence_stride | c.token_stride | c.head_stride)) % 16 == 0;
  };
  const bool is_regular = p.rotated % 16 == 0 && strided(p.y).has_pairs(p.dim) &&
                          std::ranges::all_of(p.caches, is_aligned) &&
                          std::ranges::all_of(p.sources, [&](auto& x) { return x.has_pairs(p.dim); });
  const Grid grid = {p.tokens, threads, /*shared_bytes=*/is_regular ? 0 : threads * 32, 1, false, Arch::kClusters};
  const RotaryLaunch launch = {p, shift, each, Divisor(p.page_size), 1.0f / p.dim};
  visit_half(p.y.dtype, [&]<class T>(T) {
    if (!is_regular) return launch_kernel<rotary_kernel<T, false, 1>>("qk_norm_rope_cache", launch, grid, stream);
    if (each > 1) return launch_kernel<rotary_kernel<T, true, 2>>("qk_norm_rope_cache", launch, grid, stream);
    launch_kernel<rotary_kernel<T, true, 1>>("qk_norm_rope_cache", launch, grid, stream);
  });
}

void cache_latents(const LatentParams& p, Stream stream) {
  visit_half(p.y.dtype, [&]<class T>(T) {
    if (p.query_dim <= 512 && p.q.has_pairs(p.query_dim)) return launch_latents<T, 2, true>(p, stream);
    launch_latents<T, kMaxLatentDim / 256, false>(p, stream);
  });
}

}  // namespace nybble::NYBBLE_TIER
