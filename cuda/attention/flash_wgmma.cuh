// Attention for many queries, on Hopper, pipelined as in FlashAttention-3.
//
// A producer warpgroup copies keys and values into a ring. Each consumer warpgroup has 64 queries. It issues the GEMMs
// for this turn's scores and the last turn's output together, and works out the softmax while the second one runs.
#pragma once

#include "attention/query_tile.cuh"

namespace nybble::flash {

// A box is kPagedKeys keys by 64 columns, which is the width of a swizzled panel.
struct Launch : AttentionParams {
  bool has_maps;
  ptx::TensorMap maps[2];  // of keys and of values

  // TMA cannot leave out what follows the last key, and that need not be finite.
  NYBBLE_DEVICE bool takes_tma(int tile_end, int end) const { return has_maps && tile_end <= end; }
};

template <class Number, int kHeadDim, bool kFromPages, bool kHasOptions>
struct WgmmaConfig {
  static constexpr bool kPaged = kFromPages, kOptions = kHasOptions;
  using T = Number;
  static constexpr int kDim = kHeadDim, kBands = 1, kKeys = kDim == 256 ? 64 : 128;
  // With narrow heads the exponentials take as long as the GEMMs, and a third warpgroup helps to overlap them.
  static constexpr int kWarpgroups = kDim == 64 ? 3 : 2, kRows = 64 * kWarpgroups;
  static constexpr int kConsumers = 128 * kWarpgroups, kProducers = 128, kThreads = kConsumers + kProducers;
  static constexpr int kConsumerRegisters = kWarpgroups == 2 ? 224 : 160,
                       kProducerRegisters = kWarpgroups == 2 ? 56 : 32;
  // Shared memory's bandwidth is nearly the limit, so the queries stay in registers where there are enough.
  static constexpr bool kKeepsQueries = kDim == 128;

  // The queries, the ring, and the barriers.
  static constexpr int kQueryBytes = kRows * kDim * 2, kSlotBytes = kKeys * kDim * 2, kBarrierBytes = 256;
  static constexpr int kSlots = least((Arch::kSharedBytes - kQueryBytes - kBarrierBytes) / kSlotBytes, 6);
  static constexpr int kBarriersAt = kQueryBytes + kSlots * kSlotBytes, kBytes = kBarriersAt + kBarrierBytes;
};

// Its slots hold the first keys, then in turn the next keys and the values before them, and then the last values.
template <class C>
struct Ring {
  struct Barriers {
    ptx::Mbarrier full[C::kSlots], empty[C::kSlots];
  };
  static_assert(sizeof(Barriers) <= C::kBarrierBytes);

  struct Slot {
    int index, parity;

    NYBBLE_DEVICE ptx::Mbarrier& full() const { return barriers().full[index]; }
    NYBBLE_DEVICE ptx::Mbarrier& empty() const { return barriers().empty[index]; }
    NYBBLE_DEVICE SharedMatrix<C::kDim, C::kKeys> matrix() const {
      return {ptx::dynamic_shared_memory() + C::kQueryBytes + index * C::kSlotBytes};
    }
  };

  NYBBLE_DEVICE static Barriers& barriers() {
    return *reinterpret_cast<Barriers*>(ptx::dynamic_shared_memory() + C::kBarriersAt);
  }

  NYBBLE_DEVICE static void init() {
    if (const int i = threadIdx.x; i < C::kSlots) {
      barriers().full[i].init(C::kProducers), barriers().empty[i].init(C::kConsumers);
      ptx::fence_shared_for_copies();
    }
    __syncthreads();
  }

  NYBBLE_DEVICE Slot take_full() {
    const Slot slot = next;
    if (++next.index == C::kSlots) next = {0, next.parity ^ 1};
    slot.full().wait(slot.parity);
    return slot;
  }

  Slot next = {};
};

// Each of the first threads has a box, and the boxes are spread over the warps.
template <class C>
NYBBLE_DEVICE void request_boxes(auto slot, const Launch& p, const QueryTile<C>& tile, bool values, int first,
                                 int end) {
  constexpr int kRuns = C::kKeys / kPagedKeys;
  const unsigned thread = ptx::own_thread() % C::kProducers, box = thread % 32 * 4 + thread / 32;
  const int row = box % kRuns * kPagedKeys, column = box / kRuns * 64, key = first + row;
  const int outer = C::kPaged ? tile.page_of(key, kPagedKeys, end) : tile.sequence();  // -1 gives zeros
  const int token = C::kPaged ? key - key / p.by_page * p.page_size : key;
  slot.empty().wait(slot.parity ^ 1);
  if (column >= C::kDim) return slot.full().arrive();
  ptx::expect_bytes(slot.full(), kPagedKeys * 128);
  ptx::copy_box(slot.matrix().at(row, column), p.maps[values], {token, tile.kv_head(), outer}, slot.full(), column / 4);
}

template <class C>
NYBBLE_DEVICE void request_pieces(auto slot, const QueryTile<C>& tile, const auto& array, int first, int end) {
  constexpr int kRun = C::kProducerRegisters > 32 ? kPagedKeys : 4;
  slot.empty().wait(slot.parity ^ 1);
#pragma unroll 1
  for (int row = 0; row < C::kKeys; row += 4 * kRun) {
    const unsigned thread = ptx::own_thread() % C::kProducers, own = ptx::opaque(row) + thread / 32 * kRun;
    tile.template request_run<kRun>(slot.matrix(), array, thread % 32, own, first + own, end);
  }
  ptx::arrive_after_pieces(slot.full());
}

template <class C>
NYBBLE_DEVICE void produce(const Launch& p, const QueryTile<C>& tile, int end) {
  const int slots = 2 * ceil_div(greatest(end - tile.first_key(), 0), C::kKeys);
#pragma unroll 1
  for (int i = 0; i < slots; i = ptx::opaque(i + 1)) {
    const bool values = i + 1 == slots || (i && i % 2 == 0);
    const int first = tile.first_key() + (values ? (i - 1) / 2 : (i + 1) / 2) * C::kKeys;
    const typename Ring<C>::Slot slot = {i % C::kSlots, i / C::kSlots % 2};
    if (p.takes_tma(first + C::kKeys, end)) {
      request_boxes(slot, p, tile, values, first, end);
    } else {
      request_pieces(slot, tile, values ? p.v : p.k, first, end);
    }
  }
  ptx::wait_for_all_pieces();
}

template <class C>
class Consumer {
  using T = typename C::T;
  using Slot = typename Ring<C>::Slot;

 public:
  NYBBLE_DEVICE Consumer(const Launch& p, const QueryTile<C>& tile, int end) : p_(p), tile_(tile), end_(end) {}

  NYBBLE_DEVICE void run() {
    tile_.template request_queries<C::kConsumers>(queries());
    tile_.add_sinks(softmax_);
    unmasked_ = tile_.unmasked_keys(end_);
    ptx::wait_for_all_pieces();
    ptx::fence_shared_for_copies();
    ptx::named_sync<1, C::kConsumers>();
#pragma unroll
    for (int i = 0; i < C::kDim / 16 * C::kKeepsQueries; ++i)
      queries().load_a(kept_[i], tile_.own_row(), 16 * i), ptx::pin(kept_[i]);
    if (tile_.first_key() < end_) attend();
    tile_.write(softmax_);
  }

 private:
  NYBBLE_DEVICE void attend() {
    int first = tile_.first_key();
    Slot keys = ring_.take_full(), values;
    ptx::fence_shared_for_copies();  // threads may have made the copies, and wgmma reads through the other proxy
    issue_scores(keys);
    ptx::wgmma_wait<0>(), keys.empty().arrive();
    weigh(first), take_next(first, keys, values), round_weights();

#pragma unroll 1
    while ((first += C::kKeys) < end_) {
      ptx::pin(output());
      issue_scores(keys), issue_output(values);
      ptx::wgmma_wait<1>(), keys.empty().arrive();
      weigh(first);
      // No total is ever negative. That test makes the vote depend on the exponentials, which ptxas would otherwise put
      // off until after the wait for the output. It moves no vote across the waits for the ring.
      const bool shrinks = __any_sync(kAllLanes, factors_[0] != 1.0f || factors_[1] != 1.0f || total(0) + total(1) < 0);
      const Slot used = values;
      take_next(first, keys, values);
      await_output(), used.empty().arrive();
      round_weights();
      if (shrinks) softmax_.shrink_row(0, factors_[0]), softmax_.shrink_row(1, factors_[1]);
    }
    ptx::pin(output()), issue_output(values), await_output();
  }

  // The values from `first` on, and any keys after those.
  NYBBLE_DEVICE void take_next(int first, Slot& keys, Slot& values) {
    if (first + C::kKeys < end_) keys = ring_.take_full();
    values = ring_.take_full();
    if (!p_.takes_tma(first + 2 * C::kKeys, end_)) ptx::fence_shared_for_copies();
  }

  NYBBLE_DEVICE int warpgroup() const { return tile_.own_row() / 64; }
  NYBBLE_DEVICE static SharedMatrix<C::kDim, C::kRows> queries() {
    return {ptx::dynamic_shared_memory(), int(threadIdx.x % 32)};
  }
  NYBBLE_DEVICE float total(int row) const { return softmax_.totals[0][row]; }
  NYBBLE_DEVICE auto& scores() { return reinterpret_cast<float (&)[C::kKeys / 8][4]>(scores_); }
  NYBBLE_DEVICE auto& output() { return reinterpret_cast<float (&)[C::kDim / 8][4]>(softmax_.out); }

  NYBBLE_DEVICE void issue_scores(Slot keys) {
    constexpr auto kOperands = T::kType == Dtype::kFloat16 ? ptx::Operands::kFp16 : ptx::Operands::kBf16;
    ptx::pin(scores()), ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < C::kDim / 16; ++i) {
      const uint64_t b = keys.matrix().along_rows(0, 16 * i);
      if constexpr (C::kKeepsQueries) {
        ptx::wgmma<kOperands>(scores(), kept_[i], b, i > 0);
      } else {
        ptx::wgmma_shared<T::kType>(scores(), queries().along_rows(64 * warpgroup(), 16 * i), b, i > 0);
      }
    }
    ptx::wgmma_commit();
  }

  NYBBLE_DEVICE void issue_output(Slot values) {
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < C::kKeys / 16; ++i)
      ptx::wgmma_transposed<T::kType>(output(), weights_[i], values.matrix().down_columns(16 * i));
    ptx::wgmma_commit();
  }

  NYBBLE_DEVICE void await_output() { ptx::wgmma_wait<0>(), ptx::pin(output()), ptx::pin(weights_); }

  // The output is still being added to, so it shrinks later.
  NYBBLE_DEVICE void weigh(int first) {
    ptx::pin(scores());
    tile_.cap_and_mask(scores_, first, unmasked_, end_);
#pragma unroll
    for (int row = 0; row < 2; ++row)
      softmax_.weigh_row(scores_, row, p_.scale, [&](float factor) { factors_[row] = factor; });
    ptx::pin(scores());
  }

  NYBBLE_DEVICE void round_weights() {
#pragma unroll
    for (int i = 0; i < C::kKeys / 16; ++i) round_tile<T>(weights_[i], scores_[0][i]);
    ptx::pin(weights_);
  }

  const Launch& p_;
  const QueryTile<C>& tile_;
  int end_, unmasked_;
  Ring<C> ring_;
  Softmax<C> softmax_;
  typename Softmax<C>::Scores scores_;
  Operand kept_[C::kDim / 16], weights_[C::kKeys / 16];
  float factors_[2];  // by which the output of each row must shrink
};

template <class C>
NYBBLE_DEVICE void attend_by_wgmma(const Launch& p, const QueryTile<C>& tile) {
  const int end = __shfl_sync(kAllLanes, tile.visible(C::kRows - 1), 0);
  if (p.has_maps && threadIdx.x == C::kConsumers) ptx::prefetch_map(p.maps[0]), ptx::prefetch_map(p.maps[1]);
  Ring<C>::init();
  ptx::wait_for_previous_kernel();
  if (tile.own_row() < C::kRows) {
    ptx::take_registers<C::kConsumerRegisters>();
    Consumer<C>(p, tile, end).run();
  } else {
    ptx::give_up_registers<C::kProducerRegisters>();
    produce(p, tile, end);
  }
}

}  // namespace nybble::flash
