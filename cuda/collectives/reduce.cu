// Sums over the ranks, in fp32 and in the order of the ranks.
//
// A small message goes to every rank, and each adds it up. That is one hop, but `ranks` times the bytes. A larger one
// is dealt out to the ranks, which add up their shares and send the sums to all: two hops, and twice the bytes.
#include "collectives/payloads.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

using namespace collectives;

// Up to here the bytes take less time on NVLink than a second hop would, by its published speed and latency.
constexpr int kMostOneHopBytes = 512 << 10;

// A thread offers all its pieces, then reduces them all, and then collects them, so that it waits once for each hop.
template <class Payload>
class Summation {
 public:
  using Values = Vec8[Payload::kEights];
  static constexpr int kWords = Payload::kWords;

  NYBBLE_DEVICE Summation(PeerBuffers& peer_buffers, const Peers& peers, int pieces, Dtype dtype)
      : peer_buffers_(peer_buffers),
        rank_(peers.rank),
        ranks_(peers.ranks),
        dtype_(dtype),
        stride_(round_up(pieces, 32)) {
    is_dealt_ =
        ranks_ > 2 && int64_t{4 * kWords} * ranks_ * stride_ > least<int64_t>(kMostOneHopBytes, peers.inbox_bytes());
    if (is_dealt_) stride_ = ceil_div(pieces, 32 * ranks_) * 32;
  }

  NYBBLE_DEVICE bool is_dealt() const { return is_dealt_; }

  NYBBLE_DEVICE void offer(int piece, const Values& x) const {
    const Words<kWords> packet = Payload::encode(x, dtype_);
    if (is_dealt_) return peer_buffers_.send(owner(piece), rank_ * stride_ + place_in_share(piece), packet);
    peer_buffers_.send_to_all(rank_ * stride_ + piece, packet);
  }

  // Only if the message is dealt. The owner too takes the sum as it was sent, so that all get the same bits.
  NYBBLE_DEVICE void reduce(int piece) const {
    if (owner(piece) != rank_) return;
    Values sum = {};
    add_all(sum, place_in_share(piece));
    peer_buffers_.send_to_all(ranks_ * stride_ + piece, Payload::encode(sum, dtype_));
  }

  // Adds to zeros.
  NYBBLE_DEVICE void collect(Values& sum, int piece) const {
    if (!is_dealt_) return add_all(sum, piece);
    Payload::add(sum, peer_buffers_.receive<kWords>(owner(piece), ranks_ * stride_ + piece), dtype_);
  }

 private:
  // The ranks get 32 pieces each in a round. Later rounds start elsewhere, so that a warp's pieces differ in owner.
  NYBBLE_DEVICE int round(unsigned piece) const { return piece / 32 / ranks_; }
  NYBBLE_DEVICE int owner(unsigned piece) const { return (piece / 32 + round(piece)) % ranks_; }
  NYBBLE_DEVICE int place_in_share(unsigned piece) const { return round(piece) * 32 + piece % 32; }

  NYBBLE_DEVICE void add_all(Values& sum, int place) const {
    peer_buffers_.receive_from_all<kWords>(place, stride_,
                                           [&](int, const auto& packet) { Payload::add(sum, packet, dtype_); });
  }

  PeerBuffers& peer_buffers_;
  int rank_, ranks_;
  Dtype dtype_;
  int stride_;  // between the ranks' packets in an inbox
  bool is_dealt_;
};

template <class Payload>
__global__ void __launch_bounds__(Payload::kThreads, 2) all_reduce_kernel(const __grid_constant__ AllReduceParams p) {
  PeerBuffers peer_buffers(p);
  if (!peer_buffers.works()) return;
  constexpr int kEights = Payload::kEights;
  const int pieces = ceil_div(p.y.columns, 8 * kEights);
  const Summation<Payload> summation(peer_buffers, p.peers, pieces, p.y.dtype);
  auto for_each = [&](auto visit) {
#pragma unroll 1
    for (int piece = peer_buffers.worker() * blockDim.x + threadIdx.x; piece < pieces;
         piece += peer_buffers.workers() * blockDim.x)
      visit(piece);
  };
  const Row x(p.x, 0, p.y.columns), addend(p.addend, 0, p.y.columns);
  for_each([&](int piece) {
    Vec8 values[kEights];
#pragma unroll
    for (int i = 0; i < kEights; ++i) {
      values[i] = x[(piece * kEights + i) * 8];
      if (p.addend.data) values[i] = values[i].plus(addend[(piece * kEights + i) * 8]);
    }
    summation.offer(piece, values);
  });
  if (summation.is_dealt()) for_each([&](int piece) { summation.reduce(piece); });
  for_each([&](int piece) {
    Vec8 sum[kEights] = {};
    summation.collect(sum, piece);
#pragma unroll
    for (int i = 0; i < kEights; ++i) sum[i].store(p.y, 0, (piece * kEights + i) * 8);
  });
}

struct NormLaunch : AllReduceNormParams {
  Strided stored_sum;
};

// A block has whole rows. With residual streams each is a row, and has its own copy of the message.
template <class Payload>
__global__ void __launch_bounds__(Payload::kThreads, 2)
    all_reduce_norm_kernel(const __grid_constant__ NormLaunch params) {
  PeerBuffers peer_buffers(params);
  if (!peer_buffers.works()) return;
  const NormParams& p = params.norm;
  const int across = ceil_div(p.columns, 8);
  const Summation<Payload> summation(peer_buffers, params.peers, p.rows * across, p.x.dtype);
  auto for_each_row = [&](auto visit) {
#pragma unroll 1
    for (int row = peer_buffers.worker(); row < p.rows; row += peer_buffers.workers()) visit(row);
  };
  auto along = [&](int row, auto visit) {
#pragma unroll 1
    for (int i = threadIdx.x; i < across; i += blockDim.x) visit(row * across + i, 8 * i);
  };
  for_each_row([&](int row) {
    along(row, [&](int piece, int column) { summation.offer(piece, {Row(p.x, row, p.columns)[column]}); });
  });
  if (summation.is_dealt())
    for_each_row([&](int row) { along(row, [&](int piece, int) { summation.reduce(piece); }); });
  for_each_row([&](int row) {
    const Row residual(p.residual, row, p.columns);
    const float share = p.logits.data ? 2 * sigmoid(p.logits(row, 0) * ptx::reciprocal(p.streams)) : 1.0f;
    float squares = 0;
    along(row, [&](int piece, int column) {
      const Vec8 before = residual[column];
      Vec8 sum[1] = {};
      summation.collect(sum, piece);
      const Vec8 after = before.plus(sum[0].rounded_to(p.x.dtype), share).rounded_to(p.sum.dtype);
      after.store(p.sum, row, column);
      squares += after.squares();
    });
    const float scale = rsqrtf(block_sum(squares) / p.columns + p.eps);
    const Row summed(params.stored_sum, row, p.columns), weight(p.weight, row, p.columns);
    along(row, [&](int, int column) {
      Vec8 y = summed[column] * scale;
      if (p.weight.data) y = y.map([&](float y, float w) { return y * (p.offset + w); }, weight[column]);
      y.store(p.y, row, column);
    });
    __syncthreads();  // block_sum's memory is free again
  });
}

}  // namespace

void all_reduce(const AllReduceParams& p, Stream stream) {
  auto launch = [&]<class Payload>(Payload) {
    // A small message is spread over more multiprocessors.
    const int pieces = ceil_div(p.y.columns, 8 * Payload::kEights);
    const int threads = pieces > 128 * kMostWorkers ? Payload::kThreads : 128;
    launch_collective<all_reduce_kernel<Payload>>("all_reduce", p, ceil_div(pieces, threads), threads, stream);
  };
  if (p.codec_bits == 8) return launch(CodedPayload<8>{});
  if (p.codec_bits == 6) return launch(CodedPayload<6>{});
  if (p.codec_bits == 4) return launch(CodedPayload<4>{});
  p.y.dtype == Dtype::kFloat32 ? launch(PlainPayload<32>{}) : launch(PlainPayload<16>{});
}

void all_reduce_norm(const AllReduceNormParams& p, Stream stream) {
  auto launch = [&]<class Payload>(Payload) {
    const int threads = least(round_up(p.norm.columns / 8 + 1, 32), Payload::kThreads);
    launch_collective<all_reduce_norm_kernel<Payload>>("all_reduce_norm", NormLaunch{p, strided(p.norm.sum)},
                                                       p.norm.rows, threads, stream);
  };
  p.norm.x.dtype == Dtype::kFloat32 ? launch(PlainPayload<32>{}) : launch(PlainPayload<16>{});
}

}  // namespace nybble::NYBBLE_TIER
