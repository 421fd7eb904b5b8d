// Reductions over the whole grid. Every block publishes its part and reduces all parts in the same order, so all reach
// the same bits in one hand-off.
#pragma once

#include "megakernel/consumer.cuh"
#include "warp.cuh"

namespace nybble::megakernel {

constexpr int32_t kNoToken = INT32_MAX;
constexpr int32_t kCancelled = 1, kFailed = 2;  // for PartialResult::halt, where the larger wins

NYBBLE_DEVICE PartialResult blank_result() { return {-INFINITY, kNoToken, 0.0f, -INFINITY, 0.0f, 0.0f, 0}; }

NYBBLE_DEVICE void offer(PartialResult& partial, float score, int32_t id, float logit) {
  if (score > partial.score || (score == partial.score && id < partial.id))
    partial.score = score, partial.id = id, partial.logit = logit;
}

NYBBLE_DEVICE void combine(PartialResult& partial, const PartialResult& other) {
  offer(partial, other.score, other.id, other.logit);
  partial.peak = fmaxf(partial.peak, other.peak);
  partial.above += other.above, partial.total += other.total;
  partial.halt = max(partial.halt, other.halt);
}

class GridReduction {
 public:
  // Combines the partial results of all threads of the grid. It is also a barrier for them.
  NYBBLE_DEVICE static PartialResult reduce(const Consumer& self, const Sample& p, PartialResult partial) {
    const Exchange exchange = self.exchange();
    const Buffer buffer = exchange.round_of(p.partials, next_round(self, 0));
    partial = block_combine(self, partial);
    if (self.thread < exchange.copies() * 4) {
      // A field crosses as two halves, since ties and thresholds need all 32 bits.
      const int part = self.thread % 4;
      auto by_part = [part](uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
        return part < 2 ? (part == 0 ? a : b) : (part == 2 ? c : d);
      };
      auto bits = [](float x) { return __float_as_uint(x); };
      const uint32_t x = by_part(bits(partial.score), bits(partial.logit), bits(partial.above), partial.halt);
      const uint32_t y = by_part(partial.id, bits(partial.peak), bits(partial.total), 0);
      exchange.publish_copy(buffer, self.thread / 4, blockIdx.x * kPartialResultWords + part * 4, x >> 16, x & 0xffff,
                            y >> 16, y & 0xffff);
    }
    partial = blank_result();
    for (int first = self.warp * 32; first < gridDim.x; first += kConsumers) {
      const int block = first + self.lane;
      TaggedLoad<4> parts[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        parts[i] = exchange.expect<4>(buffer, block * kPartialResultWords + i * 4, block < gridDim.x);
      exchange.await(parts);
      auto integer = [&](int i) -> int32_t {
        return parts[i / 2].integer(i % 2 * 2) << 16 | parts[i / 2].integer(i % 2 * 2 + 1);
      };
      auto real = [&](int i) { return __uint_as_float(integer(i)); };
      if (block < gridDim.x) combine(partial, {real(0), integer(1), real(2), real(3), real(4), real(5), integer(6)});
      if (missing(parts)) partial.halt = kFailed;
    }
    return block_combine(self, partial);
  }

  // A histogram of the grid. `fill(count)` calls count(bin) for each of a thread's items. Lane i gets bin i's total.
  template <class Fill>
  NYBBLE_DEVICE static uint32_t tally(const Consumer& self, const Sample& p, Fill fill) {
    static_assert(kBins == 32);
    constexpr int kDepth = 3, kWords = kDepth * kConsumers * 4;
    const Exchange exchange = self.exchange();
    const Buffer buffer = exchange.round_of(p.counts, next_round(self, 1));
    auto& counts = control().counts;
    self.sync();
    if (self.warp == 0) counts.own[self.lane] = counts.all[self.lane] = 0;
    self.sync();
    fill([&](uint32_t bin) { atomicAdd(&counts.own[bin], 1u); });
    self.sync();
    if (self.warp < exchange.copies())
      exchange.publish_copy(buffer, self.warp, blockIdx.x * kBins + self.lane, counts.own[self.lane]);

    uint32_t sums[4] = {};
    for (int base = self.warp * 128; base < gridDim.x * kBins; base += kWords) {
      TaggedLoad<4> parts[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const int at = base + self.lane * 4 + i * kConsumers * 4;
        parts[i] = exchange.expect<4>(buffer, at, at < gridDim.x * kBins);
      }
      exchange.await(parts);
#pragma unroll
      for (int i = 0; i < kDepth * 4; ++i) sums[i % 4] += parts[i / 4].integer(i % 4);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i] += __shfl_xor_sync(kAllLanes, sums[i], 8);
      sums[i] += __shfl_xor_sync(kAllLanes, sums[i], 16);
      if (self.lane < 8) atomicAdd(&counts.all[self.lane * 4 + i], sums[i]);
    }
    self.sync();
    return counts.all[self.lane];
  }

  // Of the block alone.
  NYBBLE_DEVICE static PartialResult block_combine(const Consumer& self, PartialResult partial) {
    partial = warp_combine(partial, 32);
    self.sync();
    if (self.lane == 0) control().partials[self.warp] = partial;
    self.sync();
    return warp_combine(control().partials[self.lane % kWarps], kWarps);
  }

 private:
  // The lanes repeat after `lanes`.
  NYBBLE_DEVICE static PartialResult warp_combine(const PartialResult& b, int lanes) {
    const uint64_t key = uint64_t{ordered_bits(b.score)} << 32 | ~uint32_t(b.id), best = warp_max_key(key);
    return {from_ordered_bits(best >> 32),
            ~int32_t(best),
            __uint_as_float(warp_max_integer(key == best ? __float_as_uint(b.logit) : 0)),
            from_ordered_bits(warp_max_integer(ordered_bits(b.peak))),
            warp_sum(b.above, lanes),
            warp_sum(b.total, lanes),
            int32_t(warp_max_integer(b.halt))};
  }

  NYBBLE_DEVICE static int next_round(const Consumer& self, int buffer) {
    const int round = control().rounds[self.warp][buffer];
    __syncwarp();
    if (self.lane == 0) control().rounds[self.warp][buffer] = round + 1;
    return round;
  }
};

}  // namespace nybble::megakernel
