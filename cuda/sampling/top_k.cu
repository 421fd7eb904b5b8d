// The best k of each row.
//
// A block holds a chunk in registers. The k-th best among the maxima of 2k groups of threads is a floor that only a few
// more than k candidates reach, and those few find their places by counting each other.
#include <bit>

#include "arch.cuh"
#include "ptx/cluster.cuh"
#include "runtime.cuh"
#include "warp.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

// If all candidates are equal, all reach the floor, and each takes a key and a column in shared memory.
constexpr int shared_bytes(int candidates) { return 16 + 10 * candidates; }
constexpr int kChunk = shared_bytes(kRankedChunk) <= Arch::kSharedBytes ? kRankedChunk : kLeastRankedChunk;
static_assert(shared_bytes(kChunk) <= Arch::kSharedBytes);

constexpr int kOwnKeys = 8, kMostRankers = kChunk / kOwnKeys;

// The value's order over the id's complement. 0 is no candidate.
using Key = uint64_t;

// The usual sources have kernels of their own, with no branch between their loads. These kernels are short and run
// cold, so their time goes with the length of their code.
enum class Source { kFloats, kHalves, kAny };

struct TopKLaunch : TopKParams {
  int parts, capacity, group_lanes;
  bool is_final;

  NYBBLE_DEVICE const Candidates& part(int& column) const {
    if (column < candidates.count) return candidates;
    column -= candidates.count;
    return more;
  }

  NYBBLE_DEVICE int place(int row, int column) const {
    const Candidates& c = part(column);
    return c.map.data ? c.ids(row, column) : c.places.data ? c.places.raw(row, column) : c.first_place + column;
  }

  NYBBLE_DEVICE Key key(float value, int id) const {
    return id < 0 ? 0 : Key{ordered_bits(nan_first && value != value ? INFINITY : value)} << 32 | ~unsigned(id);
  }

  NYBBLE_DEVICE Key key_at(int row, int column) const {
    const Candidates& c = part(column);
    if (column >= c.count) return 0;
    const int id = c.ids.data ? c.ids(row, column) : column;
    return key(c.values(row, column), c.map.data && id >= 0 ? c.map(0, id) : id);
  }

  template <Source kSource>
  NYBBLE_DEVICE void load(Key (&keys)[kOwnKeys], int row, int first) const {
    const Candidates& c = candidates;
    auto plain = [&](const auto* data, auto value_of) {
      float values[kOwnKeys];
      int ids[kOwnKeys];
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i) {
        const int column = least<int>(first + i * blockDim.x, c.count - 1);
        values[i] = value_of(data[c.values.offset(row) + column * c.values.column_stride]);
        ids[i] = c.ids.data
                     ? static_cast<const int32_t*>(c.ids.data)[row * c.ids.row_stride + column * c.ids.column_stride]
                     : column;
      }
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i)
        keys[i] = first + i * blockDim.x < c.count && ids[i] < INT32_MAX ? key(values[i], ids[i]) : 0;
    };
    if constexpr (kSource == Source::kFloats) {
      plain(static_cast<const float*>(c.values.data), [](float x) { return x; });
    } else if constexpr (kSource == Source::kHalves) {
      plain(static_cast<const uint16_t*>(c.values.data),
            [&](uint32_t bits) { return c.values.dtype == Dtype::kFloat16 ? Fp16::value(bits) : Bf16::value(bits); });
    } else {
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i)
        keys[i] = first + i * blockDim.x < c.count + more.count ? key_at(row, first + i * blockDim.x) : 0;
    }
  }
};

template <Source kSource>
__global__ void __launch_bounds__(kMostRankers) top_k_kernel(const __grid_constant__ TopKLaunch p) {
  struct Shared {
    Key floor;
    uint32_t count;
  }& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared_memory());
  Key* list = reinterpret_cast<Key*>(&shared + 1);
  auto* columns = reinterpret_cast<uint16_t*>(list + p.capacity);
  const int row = blockIdx.x / p.parts, first = blockIdx.x % p.parts * kChunk, groups = blockDim.x / p.group_lanes;
  if (threadIdx.x == 0) shared = {1, 0};
  ptx::follow_previous_kernel();
  Key keys[kOwnKeys], best = 0;
  p.template load<kSource>(keys, row, first + threadIdx.x);
#pragma unroll
  for (const Key key : keys) best = greatest(best, key);
  for (int distance = p.group_lanes / 2; distance; distance /= 2)
    best = greatest(best, __shfl_xor_sync(kAllLanes, best, distance));
  if (threadIdx.x % p.group_lanes == 0) list[threadIdx.x / p.group_lanes] = best;
  __syncthreads();

  // A group's lanes share the counting. Ties go by the groups' order, so one group at most is the k-th.
  const int group = threadIdx.x / p.group_lanes;
  int above = 0;
  for (int i = threadIdx.x % p.group_lanes; i < groups; i += p.group_lanes)
    above += (list[i] > best) | (list[i] == best) & (i < group);
  for (int distance = p.group_lanes / 2; distance; distance /= 2) above += __shfl_xor_sync(kAllLanes, above, distance);
  if (above == p.k - 1 && best && threadIdx.x % p.group_lanes == 0) shared.floor = best;
  __syncthreads();
  const Key floor = shared.floor;
  uint32_t at = 0;
#pragma unroll
  for (const Key key : keys) at += key >= floor;
  if (at) at = atomicAdd(&shared.count, at);
#pragma unroll
  for (int i = 0; i < kOwnKeys; ++i)
    if (keys[i] >= floor) list[at] = keys[i], columns[at++] = threadIdx.x + i * blockDim.x;
  __syncthreads();

  // Likewise, a group finds the place of one of those.
  const int count = shared.count, member = threadIdx.x % p.group_lanes;
  for (int own = group; own - int(threadIdx.x % 32) / p.group_lanes < greatest(count, p.k); own += groups) {
    const Key key = own < count ? list[own] : 0;
    const int column = own < count ? columns[own] : 0;
    int rank = 0;
#pragma unroll 2
    for (int i = member; i < count; i += p.group_lanes)
      rank += (list[i] > key) | (list[i] == key) & (columns[i] < column);
    for (int distance = p.group_lanes / 2; distance; distance /= 2) rank += __shfl_xor_sync(kAllLanes, rank, distance);
    if (!key) rank = own;
    if (rank >= p.k || member) continue;
    const uint32_t order = key >> 32;
    const int64_t to = int64_t{blockIdx.x} * p.k + rank;
    p.best.values[to] = order <= 1 && p.is_final ? -INFINITY : from_ordered_bits(order);
    p.best.ids[to] = ~uint32_t(key);
    if (p.best.places) p.best.places[to] = key ? p.place(row, first + column) : -1;
  }
}

}  // namespace

void top_k(const TopKParams& params, Stream stream) {
  TopKLaunch p = {params, params.chunks(kChunk)};
  const int64_t size = int64_t{p.rows} * p.parts * p.k;
  auto* winners = reinterpret_cast<int32_t*>(p.scratch);
  p.is_final = p.parts == 1;
  if (!p.is_final)
    p.best = {reinterpret_cast<float*>(winners), winners + size, params.best.places ? winners + 2 * size : nullptr};

  const Candidates& c = p.candidates;
  const int own = least(c.count + p.more.count, kChunk), enough = least(4 * own, greatest(256, 4 * p.k));
  const int threads = least(round_up(greatest(greatest(ceil_div(own, kOwnKeys), enough), 1), 32), kMostRankers);
  p.capacity = greatest(own, threads);
  p.group_lanes = std::bit_floor<unsigned>(least(greatest(threads / (2 * p.k), 1), 32));
  const Grid grid = {int64_t{p.rows} * p.parts, threads, shared_bytes(p.capacity), 1, false, Arch::kClusters};
  if (!c.count || p.more.count || c.map.data || c.ids.is_wide) {
    launch_kernel<top_k_kernel<Source::kAny>>("topk", p, grid, stream);
  } else if (c.values.dtype == Dtype::kFloat32) {
    launch_kernel<top_k_kernel<Source::kFloats>>("topk", p, grid, stream);
  } else {
    launch_kernel<top_k_kernel<Source::kHalves>>("topk", p, grid, stream);
  }
  if (p.is_final) return;

  const int count = p.parts * p.k;
  auto list = [&](const int32_t* data) { return Indices{data, false, count, 1, count, INT32_MAX}; };
  const Candidates finalists = {{winners, Dtype::kFloat32, count, 1}, count, list(p.best.ids), {}, list(p.best.places)};
  top_k({finalists, {}, p.rows, p.k, p.nan_first, params.best, p.scratch + 12 * size}, stream);
}

}  // namespace nybble::NYBBLE_TIER
