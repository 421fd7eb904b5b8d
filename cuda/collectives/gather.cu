// Collectives in which every rank sends its part to all: bytes, candidates, or sums of squares.
#include "collectives/payloads.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

using namespace collectives;

constexpr int kGatherThreads = 256;

// Calls visit(i) for this thread's share of `count` items, or with `lanes` of 32 for its warp's.
NYBBLE_DEVICE void for_own_items(int count, int lanes, auto visit) {
#pragma unroll 1
  for (int i = (PeerBuffers::worker() * kGatherThreads + threadIdx.x) / lanes; i < count;
       i += PeerBuffers::workers() * kGatherThreads / lanes)
    visit(i);
}

__global__ void __launch_bounds__(kGatherThreads, 2) all_gather_kernel(const __grid_constant__ AllGatherParams p) {
  PeerBuffers peer_buffers(p);
  if (!peer_buffers.works()) return;
  const int bytes = p.rows * p.row_bytes, pieces = ceil_div(bytes, 16), stride = round_up(pieces, 32);
  const bool is_aligned = (reinterpret_cast<uintptr_t>(p.x) | reinterpret_cast<uintptr_t>(p.y) | p.row_bytes) % 16 == 0;
  for_own_items(pieces, 1, [&](int piece) {
    Words<4> words = {};
    if (is_aligned) words = reinterpret_cast<const Words<4>*>(p.x)[piece];
#pragma unroll
    for (int i = 0; i < 16 && !is_aligned; ++i)
      if (16 * piece + i < bytes) words.at[i / 4] |= uint32_t{p.x[16 * piece + i]} << i % 4 * 8;
    peer_buffers.send_to_all(p.peers.rank * stride + piece, escape(words));
  });
  for_own_items(pieces, 1, [&](int piece) {
    peer_buffers.receive_from_all<5>(piece, stride, [&](int peer, const Words<5>& packet) {
      auto place = [&](unsigned at) {
        return p.y + at + (at / p.row_bytes * (p.peers.ranks - 1) + peer) * p.row_bytes;
      };
      const Words<4> words = unescape(packet);
      if (is_aligned) return void(*reinterpret_cast<Words<4>*>(place(16 * piece)) = words);
#pragma unroll 1
      for (int i = 0; i < least(16, bytes - 16 * piece); ++i) {
        const uint32_t word = i < 8 ? (i < 4 ? words.at[0] : words.at[1]) : (i < 12 ? words.at[2] : words.at[3]);
        *place(16 * piece + i) = word >> i % 4 * 8;
      }
    });
  });
}

__global__ void __launch_bounds__(kGatherThreads, 2) all_argmax_kernel(const __grid_constant__ AllArgmaxParams p) {
  PeerBuffers peer_buffers(p);
  if (!peer_buffers.works()) return;
  const int rows = p.ids.columns, stride = round_up(rows, 32);
  for_own_items(rows, 1, [&](int row) {
    const int64_t id = p.ids.raw(0, row);
    const Words<3> candidate = {id < 0 ? 0 : ordered_bits(p.values(0, row)), uint32_t(id), uint32_t(id >> 32)};
    peer_buffers.send_to_all(p.peers.rank * stride + row, escape(candidate));
  });
  for_own_items(rows, 1, [&](int row) {
    uint32_t best = 0;
    int64_t winner = -1;
    peer_buffers.receive_from_all<4>(row, stride, [&](int, const Words<4>& packet) {
      const Words<3> candidate = unescape(packet);
      const int64_t id = uint64_t{candidate.at[2]} << 32 | candidate.at[1];
      if (candidate.at[0] > best || (best && candidate.at[0] == best && id < winner))
        best = candidate.at[0], winner = id;
    });
    p.ids.is_wide ? static_cast<int64_t*>(p.winners)[row] = winner : static_cast<int32_t*>(p.winners)[row] = winner;
  });
}

// A warp has a row of one part, and its first lanes a peer each.
__global__ void __launch_bounds__(kGatherThreads, 2) sharded_norm_kernel(const __grid_constant__ ShardedNormParams p) {
  PeerBuffers peer_buffers(p);
  if (!peer_buffers.works()) return;
  const int items = p.rows * p.part_count, stride = round_up(items, 32), lane = threadIdx.x % 32;
  for_own_items(items, 32, [&](int item) {
    const auto& part = p.parts[item % p.part_count];
    const Row x(part.x, item / p.part_count, part.y.columns);
    float squares = 0;
#pragma unroll 2
    for (int column = lane * 8; column < part.y.columns; column += 32 * 8) squares += x[column].squares();
    const Words<2> packet = {sendable(bit_cast<uint32_t>(warp_sum(squares))), uint32_t(part.y.columns)};
    if (lane < p.peers.ranks) peer_buffers.send(lane, p.peers.rank * stride + item, packet);
  });
  for_own_items(items, 32, [&](int item) {
    const auto& part = p.parts[item % p.part_count];
    const Words<2> packet = lane < p.peers.ranks ? peer_buffers.receive<2>(lane, lane * stride + item) : Words<2>{};
    const float scale = rsqrtf(warp_sum(bit_cast<float>(packet.at[0])) / warp_sum(packet.at[1]) + p.eps);
    const Row x(part.x, item / p.part_count, part.y.columns), weight(part.weight, 0, part.y.columns);
#pragma unroll 2
    for (int column = lane * 8; column < part.y.columns; column += 32 * 8) {
      Vec8 y = x[column] * scale;
      if (part.weight.data) y = y.map([&](float y, float w) { return y * (p.offset + w); }, weight[column]);
      y.store(part.y, item / p.part_count, column);
    }
  });
}

}  // namespace

void all_gather(const AllGatherParams& p, Stream stream) {
  const int workers = ceil_div(p.rows * p.row_bytes, 16 * kGatherThreads);
  launch_collective<all_gather_kernel>("all_gather", p, workers, kGatherThreads, stream);
}

void all_argmax(const AllArgmaxParams& p, Stream stream) {
  launch_collective<all_argmax_kernel>("all_argmax", p, ceil_div(p.ids.columns, kGatherThreads), kGatherThreads,
                                       stream);
}

void sharded_rms_norm(const ShardedNormParams& p, Stream stream) {
  const int workers = ceil_div(p.rows * p.part_count, kGatherThreads / 32);
  launch_collective<sharded_norm_kernel>("sharded_rms_norm", p, workers, kGatherThreads, stream);
}

}  // namespace nybble::NYBBLE_TIER
