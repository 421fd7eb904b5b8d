// A token's heads on their way to attention: normalized, rotated, and put in their place in a cache.
//
// A block has one token. A team of lanes takes one head after another, so that it reads the token's angles only once.
#include <bit>

#include "rows/rounding.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

constexpr int kMostHeadThreads = 512;

struct RotaryLaunch : RotaryParams {
  int shift;  // log2 of the lanes for a head
};

// Dimension i turns with i + rotated / 2, which is in the same place of another lane if that is a multiple of 8.
class Rotation {
 public:
  NYBBLE_DEVICE Rotation(const RotaryParams& p, int position, int column) : half_(p.rotated / 2), column_(column) {
    const Row table(p.table, greatest(position, 0), position < 0 ? 0 : p.rotated);
    if (half_ % 8 == 0) {
      const int angle = column < half_ ? column : column - half_;
      if (column < p.rotated) cosine_ = table[angle], sine_ = table[half_ + angle] * (column < half_ ? -1.0f : 1.0f);
      return;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int own = column + i, angle = own < half_ ? own : own - half_;
      if (own < p.rotated && position >= 0)
        cosine_.at[i] = p.table(position, angle),
        sine_.at[i] = p.table(position, half_ + angle) * (own < half_ ? -1 : 1);
    }
  }

  NYBBLE_DEVICE Eight operator()(Eight x) const {
    const int lane = threadIdx.x % 32;
    if (half_ % 8 == 0) {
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

__global__ void __launch_bounds__(kMostHeadThreads) rotary_kernel(const __grid_constant__ RotaryLaunch p) {
  ptx::follow_previous_kernel();
  const int token = blockIdx.x, lanes = 1 << p.shift, rank = threadIdx.x & (lanes - 1), column = rank * 8;
  const int team = threadIdx.x >> p.shift, teams = blockDim.x >> p.shift;
  auto each = [&](int heads, auto visit) {  // whole warps stay together
#pragma unroll 1
    for (int head = team; head - (threadIdx.x % 32 >> p.shift) < heads; head += teams)
      visit(least(head, heads - 1), head < heads);
  };
  auto prefetch = [&](const Strided& x, int heads) {
    const int lines = ceil_div(p.dim, 64);
    for (int i = threadIdx.x; i < 4 * heads; i += blockDim.x)
      if (i % 4 < lines) Row(x, token * heads + i / 4, p.dim).prefetch(i % 4, 4);
  };
  prefetch(p.q, p.heads), prefetch(p.k, p.kv_heads), prefetch(p.v, p.kv_heads);
  const int position = p.positions(0, token), slot = position < 0 ? -1 : p.slots(0, token);
  const int page = slot / p.page_size, within = slot % p.page_size;
  const Rotation rotate(p, position, column);

#pragma unroll 1
  for (int part = 0; part < (slot < 0 ? 1 : 3); ++part) {  // queries, keys, values
    const Strided &source = part == 0 ? p.q : part == 1 ? p.k : p.v, &norm = part ? p.k_weight : p.q_weight;
    const Cache& cache = part == 1 ? p.keys : p.values;
    const int heads = part ? p.kv_heads : p.heads;
    const bool is_normed = part < 2 && norm.data;
    const Eight weight = is_normed ? Row(norm, 0, p.dim)[column].map([&](float w) { return p.offset + w; }) : Eight{};
    const Destination to = part ? Destination{cache(page, within, 0), p.y.dtype, 2 * cache.head_stride, p.dim} : p.y;
    each(heads, [&](int head, bool live) {
      Eight x = Row(source, token * heads + head, position < 0 ? 0 : p.dim)[column];
      if (is_normed) x = (x * rsqrtf(warp_sum(x.squares(), lanes) / p.dim + p.eps) * weight).rounded_to(to.dtype);
      if (part < 2) x = rotate(x);
      if (live) (position < 0 ? Eight{} : x).store(to, part ? head : token * heads + head, column);
    });
  }
}

// Here adjacent pairs turn, among the last dimensions.
NYBBLE_DEVICE Eight turned(const LatentParams& p, Eight x, int position, int column) {
  const int first = (column - p.dim + p.rotated) / 2;
  if (first < 0 || column >= p.dim) return x;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float cosine = p.table(position, first + i), sine = p.table(position, p.rotated / 2 + first + i);
    const float a = x.at[2 * i], b = x.at[2 * i + 1];
    x.at[2 * i] = a * cosine - b * sine, x.at[2 * i + 1] = a * sine + b * cosine;
  }
  return x;
}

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
      const Words<4> pairs = turned(p, x, position, column).pairs(p.y.dtype);
      put(data + 2 * column - plain, {pairs.at[0], pairs.at[1]}),
          put(data + 2 * column - plain + 8, {pairs.at[2], pairs.at[3]});
    }
  }
  if (lane >= plain / 64 && lane < p.scale_bytes()) scales[lane] = 0;
}

constexpr int kLatentWarps = 8;

// Eight lanes have a head, so that those which turn pairs do it together.
__global__ void __launch_bounds__(kLatentWarps * 32) latent_kernel(const __grid_constant__ LatentParams p) {
  ptx::follow_previous_kernel();
  const int units = ceil_div(p.padded_heads, 4) + 1, lane = threadIdx.x % 32;
  const unsigned index = blockIdx.x * kLatentWarps + own_warp(), token = index / units, unit = index % units;
  if (token >= p.tokens) return;
  const int head = unit * 4 + lane / 8;
  const Row q(p.q, token * p.heads + least(head, p.heads - 1), head < p.heads ? p.dim : 0);
  q.prefetch(lane % 8, 8);
  const int position = p.positions(0, token);
  if (unit + 1 == units) return cache_latent(p, token, position, lane);

  float squares = 0;
#pragma unroll 1
  for (int column = lane % 8 * 8; column < p.dim; column += 64) squares += q[column].squares();
  const float scale = rsqrtf(warp_sum(squares, 8) / p.dim + p.eps);
#pragma unroll 1
  for (int column = lane % 8 * 8; column < p.dim && head < p.padded_heads; column += 64) {
    const Eight y = head < p.heads && position >= 0 ? turned(p, q[column] * scale, position, column) : Eight{};
    y.store(p.y, token * p.padded_heads + head, column);
  }
}

}  // namespace

void rotate_and_cache(const RotaryParams& p, Stream stream) {
  const int shift = std::bit_width<unsigned>(ceil_div(p.dim, 8) - 1);
  const int most = p.tokens > 4 * multiprocessors(stream.device) ? TUNE("ROPE", 64) : kMostHeadThreads;
  const int threads = least(round_up(p.heads << shift, 32), most);
  const Grid grid = {p.tokens, threads, /*shared_bytes=*/p.rotated % 16 ? threads * 32 : 0, 1, false, Arch::kClusters};
  launch_kernel<rotary_kernel>("qk_norm_rope_cache", RotaryLaunch{p, shift}, grid, stream);
}

void cache_latents(const LatentParams& p, Stream stream) {
  const int64_t warps = int64_t{p.tokens} * (ceil_div(p.padded_heads, 4) + 1);
  const Grid grid = {
      .blocks = ceil_div<int64_t>(warps, kLatentWarps), .threads = kLatentWarps * 32, .overlaps = Arch::kClusters};
  launch_kernel<latent_kernel>("mla_cache_insert", p, grid, stream);
}

}  // namespace nybble::NYBBLE_TIER
