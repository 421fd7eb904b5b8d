// How ranks hand each other packets of a few words.
//
// A sender stores straight into the receiver's inbox, and the receiver polls its own memory, so a message crosses the
// link once and nothing crosses back. There is no flag and no fence: an empty word is all ones, no packet has such a
// word, and the receiver empties what it has read.
//
// Calls take the two inboxes in turn. Every call hears from every peer, so a rank that starts call n + 2 knows that its
// peers have started call n + 1, and hence have emptied the inbox of call n.
#pragma once

#include "arch.cuh"
#include "collectives/collectives.h"
#include "formats/codes.h"
#include "ptx/address.cuh"
#include "ptx/cluster.cuh"
#include "ptx/memory.cuh"
#include "runtime.cuh"

namespace nybble::collectives {

constexpr uint32_t kEmpty = ~0u;

// Makes any words fit to send. The last word says which of the others were all ones.
template <int N>
NYBBLE_DEVICE Words<N + 1> escape(const Words<N>& words) {
  Words<N + 1> packet = {};
#pragma unroll
  for (int i = 0; i < N; ++i) words.at[i] == kEmpty ? packet.at[N] |= 1 << i : packet.at[i] = words.at[i];
  return packet;
}

template <int N>
NYBBLE_DEVICE Words<N - 1> unescape(const Words<N>& packet) {
  Words<N - 1> words;
#pragma unroll
  for (int i = 0; i < N - 1; ++i) words.at[i] = packet.at[N - 1] >> i & 1 ? kEmpty : packet.at[i];
  return words;
}

// All threads of a kernel make one. Block 0 only compares the ranks' signatures, so that a mismatch is noticed even
// while the others wait for packets that will never come.
class PeerBuffers {
 public:
  // The next kernel is not let in early: where ranks share a GPU, it would take the room that a peer needs.
  NYBBLE_DEVICE explicit PeerBuffers(const Collective& p) : peers_(p.peers), header_(p.peers.buffers[p.peers.rank]) {
    ptx::wait_for_previous_kernel();
    // The blocks of a call add 2^16 between them, so the upper half is the same for all, in whatever order they come.
    auto& epoch = *reinterpret_cast<uint32_t*>(ptx::dynamic_shared_memory() + kEpochAt);
    if (threadIdx.x == 0) epoch = (atomicAdd(header_, blockIdx.x ? 1 : 0x10001 - gridDim.x) + 1) >> 16;
    is_lost_ = has_failed();
    __syncthreads();
    inbox_ = (Peers::kHeaderBytes + epoch % 2 * peers_.inbox_bytes()) / 4;
    if (!works()) compare(p.signature, epoch % 2);
  }

  static constexpr int kEpochAt = 128, kSharedBytes = kEpochAt + 4;  // after what block_sum takes

  // The blocks after the first, which do the work.
  NYBBLE_DEVICE static bool works() { return blockIdx.x != 0; }
  NYBBLE_DEVICE static int worker() { return blockIdx.x - 1; }
  NYBBLE_DEVICE static int workers() { return gridDim.x - 1; }

  // Places count packets of N words.
  template <int N>
  NYBBLE_DEVICE void send(int peer, int place, const Words<N>& packet) const {
    if (!is_lost_) write(peers_.buffers[peer], place, packet);
  }

  // It starts with the next rank, so that the links are all busy at once.
  template <int N>
  NYBBLE_DEVICE void send_to_all(int place, const Words<N>& packet) const {
#pragma unroll 1
    for (int peer = peers_.rank + 1; peer <= peers_.rank + peers_.ranks; ++peer)
      send(peer < peers_.ranks ? peer : peer - peers_.ranks, place, packet);
  }

  // What never comes stays all ones, which as floats are NaN.
  template <int N>
  NYBBLE_DEVICE Words<N> receive(int peer, int place) {
    return complete(peer, place, read<N>(place));
  }

  // Calls visit(peer, packet) in the order of the ranks, whose packets lie `stride` apart.
  template <int N>
  NYBBLE_DEVICE void receive_from_all(int place, int stride, auto visit) {
    constexpr int kBatch = N <= 5 ? 4 : 2;  // loads in flight
#pragma unroll 1
    for (int first = 0; first < peers_.ranks; first += kBatch) {
      Words<N> packets[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) packets[i] = read<N>(least(first + i, peers_.ranks - 1) * stride + place);
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        if (first + i < peers_.ranks) visit(first + i, complete(first + i, (first + i) * stride + place, packets[i]));
    }
  }

 private:
  static constexpr int kHealthAt = 32, kSignaturesAt = 128;  // words of the header, whose first counts the calls

  NYBBLE_DEVICE void compare(const Signature& signature, int parity) {
    const int peer = threadIdx.x;
    if (peer >= peers_.ranks) return;
    inbox_ = kSignaturesAt + parity * 4 * kMaxRanks;
    const auto own = bit_cast<Words<4>>(signature);
    send(peer, peers_.rank, own);
    const Words<4> other = receive<4>(peer, peer);
    for (int i = 0; i < 4; ++i)
      if (other.at[i] != own.at[i] && !is_lost_) fail(Peers::kMismatch, peer);
  }

  // The packets of 32 places are interleaved, so that each store of a warp fills whole lines.
  template <int N>
  NYBBLE_DEVICE void for_each_part(uint32_t* buffer, unsigned place, Words<N>& packet, auto visit) const {
    uint32_t* group = buffer + inbox_ + place / 32 * 32 * N;
#pragma unroll
    for (int i = 0; i < N / 4 * 4; i += 4)
      visit(group + 32 * i + place % 32 * 4, reinterpret_cast<uint32_t (&)[4]>(packet.at[i]));
#pragma unroll
    for (int i = N / 4 * 4; i < N; ++i)
      visit(group + 32 * i + place % 32, reinterpret_cast<uint32_t (&)[1]>(packet.at[i]));
  }

  template <int N>
  NYBBLE_DEVICE void write(uint32_t* buffer, int place, Words<N> packet) const {
    for_each_part(buffer, place, packet, [](uint32_t* to, auto& words) { ptx::store_to_peer(to, words); });
  }

  template <int N>
  NYBBLE_DEVICE Words<N> read(int place) const {
    Words<N> packet;
    for_each_part(header_, place, packet, [](uint32_t* from, auto& words) { ptx::load_from_peer(words, from); });
    return packet;
  }

  template <int N>
  NYBBLE_DEVICE Words<N> complete(int peer, int place, Words<N> packet) {
    uint64_t start = 0;
    for (unsigned tries = 1;; ++tries, packet = read<N>(place)) {
      uint32_t highest = 0;
#pragma unroll
      for (const uint32_t word : packet.at) highest = max(highest, word);
      if (highest != kEmpty || is_lost_) break;
      if (tries % 256) continue;
      const uint64_t now = ptx::global_time();
      start = start ? start : now;
      if ((is_lost_ = has_failed())) break;
      // A worker may be waiting for a peer that only waits for another, so block 0 gets to name the silent one first.
      if (now - start > peers_.timeout_ms * (works() ? 1'125'000ull : 1'000'000ull)) fail(Peers::kSilence, peer);
    }
    Words<N> empty;
#pragma unroll
    for (uint32_t& word : empty.at) word = kEmpty;
    write(header_, place, empty);
    return packet;
  }

  NYBBLE_DEVICE bool has_failed() const {
    uint32_t health[1];
    ptx::load_relaxed(health, header_ + kHealthAt);
    return health[0] != kEmpty;
  }

  // The first failure is the one to report. It ends every wait of this rank, in this call and in all later ones.
  NYBBLE_DEVICE void fail(Peers::Failure failure, int peer) {
    is_lost_ = true;
    if (atomicExch(header_ + kHealthAt, 0u) == kEmpty) ptx::store_to_host(peers_.status, failure | peer << 8);
  }

  const Peers& peers_;
  uint32_t* header_;
  int inbox_;  // in words from the start of a buffer
  bool is_lost_;
};

// Few blocks are enough to fill the links, and those of eight ranks then fit one H100 together, which is how they are
// tested. A thread waits only for threads of the same index, so ranks with a GPU each need no more than one at a time.
constexpr int kMostWorkers = 31;

template <auto kKernel>
void launch_collective(const char* name, const auto& p, int workers, int threads, Stream stream) {
  const Grid grid = {.blocks = 1 + least(workers, kMostWorkers),
                     .threads = threads,
                     .shared_bytes = PeerBuffers::kSharedBytes,
                     .overlaps = Arch::kClusters};
  NYBBLE_TIER::launch_kernel<kKernel>(name, p, grid, stream);
}

}  // namespace nybble::collectives
