// A token's heads on their way to attention: normalized, rotated, and put in their place in a cache.
//
// A block has one token. A team of lanes takes one head after another, so that it reads the token's angles only once.
#include <algorithm>
#include <bit>

#include "rows/rounding.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

constexpr int kMostHeadThreads = 512;

struct RotaryLaunch : RotaryParams {
  int shift;  // log2 of the lanes for a head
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
    if constexpr (kRegular) {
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

  NYBBLE_DEVICE Eight operator()(Eight x) const {
    const int lane = threadIdx.x % 32;
    if (kRegular) {
      const int other = lane + (column_ < half_ ? half_ : -half_) / 8 & 31;
      const Eight partner = x.map([other](float own) { return __shfl_sync(kAllLanes, own, other); });
      return column_ < 2 * half_ ? (x * cosine_).plus(partner * sine_) : x;
    }
    float* all = reinterpret_cast<float*>(ptx::dynamic_shared_memory()) + threadIdx.x * 8;
    __syncwarp();
    x.store(all);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (column_ + i < 2 * half_)
        x.at[i] = x.at[i] * cosine_.at[i] + all[column_ + i < half_ ? i + half_ : i - half_] * sine_.at[i];
    return x;
  }

 private:
  int half_, column_;
  Eight cosine_ = {}, sine_ = {};
};

// Heads count through the queries, the keys and the values. With kRegular all of them `have_pairs`.
template <class T, bool kRegular>
__global__ void __launch_bounds__(kMostHeadThreads) rotary_kernel(const __grid_constant__ RotaryLaunch p) {
  constexpr int kBatch = kRegular ? 4 : 1;  // loads in flight
  const int token = blockIdx.x, lanes = 1 << p.shift, column = (threadIdx.x & (lanes - 1)) * 8,
            teams = blockDim.x >> p.shift;
  const int first_value = p.heads + p.kv_heads, heads = first_value + p.kv_heads;
  auto row_of = [&](int head) {
    const int part = (head >= p.heads) + (head >= first_value);
    const int row = part ? (token - part + 1) * p.kv_heads + head - p.heads : token * p.heads + head;
    return Row<kRegular>(p.sources[part], row, head < heads ? p.dim : 0);
  };
  ptx::follow_previous_kernel();
  auto load = [&](Words<4>(&pairs)[kBatch], int first) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) pairs[i] = row_of(first + i * teams).pairs(column);
  };
  Words<4> pairs[kBatch];
  int head = threadIdx.x >> p.shift;
  const int64_t raw_position = p.positions.raw(0, token), raw_slot = p.slots.raw(0, token);
  load(pairs, head);
  auto weight_of = [&](const Strided& norm) {
    return norm.data ? Row(norm, 0, p.dim)[column].map([&](float w) { return p.offset + w; }) : Eight{};
  };
  const Eight q_weight = weight_of(p.q_weight), k_weight = weight_of(p.k_weight);
  const int position = raw_position >= 0 && raw_position < p.positions.limit ? raw_position : -1;
  const bool is_cached = position >= 0 && raw_slot >= 0 && raw_slot < p.slots.limit;
  const int page = uint32_t(raw_slot) / p.by_page, within = raw_slot - page * p.page_size;
  const Rotation<kRegular> rotate(p, position, column);

  for (const int behind = threadIdx.x % 32 >> p.shift;; load(pairs, head)) {  // whole warps stay together
#pragma unroll
    for (int i = 0; i < kBatch; ++i, head += teams) {
      if (head - behind >= heads) return;
      const bool is_query = head < p.heads;
      if (head - behind < first_value) {
        Eight x = Eight::of<T>(pairs[i]);
        if (p.q_weight.data || p.k_weight.data) {
          const float scale = ptx::rsqrt(warp_sum_of(x.squares(), lanes) * p.inverse_dim + p.eps);
          if (is_query && p.q_weight.data) x = Eight::of<T>((x * scale * q_weight).template pairs<T>());
          if (!is_query && p.k_weight.data) x = Eight::of<T>((x * scale * k_weight).template pairs<T>());
        }
        x = rotate(x);
        if (head < first_value) pairs[i] = position < 0 ? Words<4>{} : x.template pairs<T>();
      }
      uint16_t* to =
          is_query
              ? reinterpret_cast<uint16_t*>(static_cast<uint8_t*>(p.y.data) + (token * p.heads + head) * p.y.stride)
          : head < first_value ? p.keys(page, within, head - p.heads)
                               : p.values(page, within, head - first_value);
      if (is_query || (is_cached && head < heads)) store_pairs(to + column, p.dim - column, pairs[i]);
    }
  }
}

// Here adjacent pairs turn, among the last dimensions.
class PairRotation {
 public:
  NYBBLE_DEVICE PairRotation(const LatentParams& p, int position, int column) {
    const int first = (column - p.dim + p.rotated) / 2;
    if (!(turns_ = first >= 0 && column < p.dim && position >= 0)) return;
    auto load = [&](auto value) {
#pragma unroll
      for (int i = 0; i < 4; ++i) cosine_[i] = value(first + i), sine_[i] = value(p.rotated / 2 + first + i);
    };
    if (p.table.dtype != Dtype::kFloat32) {
      load([&](int i) { return p.table(position, i); });
    } else {  // with no branch between the loads
      const float* row = static_cast<const float*>(p.table.data) + p.table.offset(position);
      load([&](int i) { return row[i * p.table.column_stride]; });
    }
  }

  NYBBLE_DEVICE Eight operator()(Eight x) const {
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

NYBBLE_DEVICE void cache_latent(const LatentParams& p, int token, int position, int lane) {
  const int slot = position >= 0 && token < p.slots.columns ? p.slots(0, token) : -1, plain = p.dim - p.rotated;
  if (slot < 0) return;
  uint8_t *page = p.cache + slot / p.page_size * p.page_stride, *data = page + slot % p.page_size * p.data_bytes();
  uint8_t* scales = page + p.page_size * p.data_bytes() + slot % p.page_size * p.scale_bytes();
  const Row kv(p.kv, token, p.dim);
  auto put = [](uint8_t* to, Words<2> words) {
    if (reinterpret_cast<uintptr_t>(to) % 8 == 0) return void(*reinterpret_cast<Words<2>*>(to) = words);
#pragma unroll
    for (int i = 0; i < 8; ++i) to[i] = words.at[i / 4] >> i % 4 * 8;
  };
  for (int column = lane * 8; column - lane * 8 < p.dim; column += 32 * 8) {
    const Eight x = kv[column];
    const uint32_t exponent = exponent_above(ptx::max_or_nan(x.peak(8), 1e-4f) / kLargestE4M3);
    if (column < plain) {
      put(data + column, e4m3_codes(x * E8M0::value(254 - exponent)));
      if (column % 64 == 0) scales[column / 64] = exponent;
    } else if (column < p.dim) {
      const Words<4> pairs = PairRotation(p, position, column)(x).pairs(p.y.dtype);
      put(data + 2 * column - plain, {pairs.at[0], pairs.at[1]}),
          put(data + 2 * column - plain + 8, {pairs.at[2], pairs.at[3]});
    }
  }
  if (lane >= plain / 64 && lane < p.scale_bytes()) scales[lane] = 0;
}

constexpr int kLatentWarps = 4, kLatentLoads = 8;

// A warp has the token's latent, or some of its heads, for which it reads the angles once. A lane has up to kPieces
// eights of each.
template <class T, int kPieces, bool kPairs>
__global__ void __launch_bounds__(kLatentWarps * 32) latent_kernel(const __grid_constant__ LatentParams p) {
  constexpr int kHeads = kLatentLoads / kPieces;
  ptx::follow_previous_kernel();
  const int units = ceil_div(p.padded_heads, kHeads) + 1, lane = threadIdx.x % 32;
  const unsigned index = blockIdx.x * kLatentWarps + own_warp(), token = index / units, unit = index % units;
  if (token >= p.tokens) return;
  Words<4> pairs[kHeads][kPieces];
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    const int head = unit * kHeads + i;
    const Row<kPairs> q(p.q, token * p.heads + head, head < p.heads ? p.dim : 0);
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
    for (int j = 0; j < kPieces; ++j) squares += Eight::of<T>(pairs[i][j]).squares();
    scales[i] = rsqrtf(warp_sum(squares) / p.dim + p.eps);
  }
#pragma unroll
  for (int j = 0; j < kPieces; ++j) {
    const int column = (32 * j + lane) * 8;
    const PairRotation rotate(p, position, column);
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      const int head = unit * kHeads + i;
      const Words<4> y = head < p.heads && position >= 0
                             ? rotate(Eight::of<T>(pairs[i][j]) * scales[i]).template pairs<T>()
                             : Words<4>{};
      auto* to =
          reinterpret_cast<uint16_t*>(static_cast<uint8_t*>(p.y.data) + (token * p.padded_heads + head) * p.y.stride);
      if (head < p.padded_heads) store_pairs(to + column, p.dim - column, y);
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
  const int shift = std::bit_width<unsigned>(ceil_div(p.dim, 8) - 1);
  const int most = p.tokens > 4 * multiprocessors(stream.device) ? 32 : kMostHeadThreads;
  const int threads = least(round_up((p.heads + 2 * p.kv_heads) << shift, 32), most);
  const bool is_regular =
      p.rotated % 16 == 0 && std::ranges::all_of(p.sources, [&](auto& x) { return x.has_pairs(p.dim); });
  const Grid grid = {p.tokens, threads, /*shared_bytes=*/is_regular ? 0 : threads * 32, 1, false, Arch::kClusters};
  const RotaryLaunch launch = {p, shift, Divisor(p.page_size), 1.0f / p.dim};
  visit_half(p.y.dtype, [&]<class T>(T) {
    if (is_regular) return launch_kernel<rotary_kernel<T, true>>("qk_norm_rope_cache", launch, grid, stream);
    launch_kernel<rotary_kernel<T, false>>("qk_norm_rope_cache", launch, grid, stream);
  });
}

void cache_latents(const LatentParams& p, Stream stream) {
  visit_half(p.y.dtype, [&]<class T>(T) {
    if (p.dim <= 512 && p.q.has_pairs(p.dim)) return launch_latents<T, 2, true>(p, stream);
    launch_latents<T, kMaxLatentDim / 256, false>(p, stream);
  });
}

}  // namespace nybble::NYBBLE_TIER
