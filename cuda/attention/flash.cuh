// Attention for many queries.
//
// The rows of a block are the query heads of one group for a run of tokens. They share every key that the block reads,
// and with few tokens to a block little work falls above the diagonal.
#pragma once

#include <bit>

#include "attention/attention.h"
#include "attention/softmax.cuh"
#include "ptx/cluster.cuh"
#include "ptx/copy.cuh"

namespace nybble::flash {

// With mma shared memory is the limit, so a warp uses each tile of keys for as many rows as its registers hold. With
// wgmma there are two warpgroups, or four in two blocks, so that one's softmax runs beside another's MMA.
template <class Number, int kHeadDim, bool kFromPages, bool kHasOptions>
struct Config {
  static constexpr bool kPaged = kFromPages, kOptions = kHasOptions;
  using T = Number;
  static constexpr int kDim = kHeadDim, kBands = kDim <= 128 && Arch::kAsyncCopy && !Arch::kWgmma ? 2 : 1;
  static constexpr int kWarps = Arch::kWgmma ? 8 : 4, kThreads = 32 * kWarps, kRows = 16 * kBands * kWarps;
  static constexpr int kResident = Arch::kWgmma && kDim == 64 ? 2 : 1;
  static constexpr unsigned kMostKeys = Arch::kVolta ? 4096 / kDim : kDim != 128 ? 64 : Arch::kWgmma ? 128 : 32;

  // The queries, then two stages of keys and values.
  static constexpr int kQueryBytes = kRows * kDim * 2;
  static constexpr int kKeys =
      least(std::bit_floor<unsigned>((Arch::kSharedBytes - kQueryBytes) / (8 * kDim)), kMostKeys);
  static constexpr int kKeyBytes = kKeys * kDim * 2;
  static constexpr int kBytes = kQueryBytes + 4 * kKeyBytes;
};

template <class C>
class Block {
  using T = typename C::T;
  using Queries = SharedMatrix<C::kDim, Arch::kWgmma * C::kRows>;
  using Matrix = SharedMatrix<C::kDim, Arch::kWgmma * C::kKeys>;
  static constexpr int kDimTiles = C::kDim / 16, kRun = C::kKeys / C::kWarps;

 public:
  // The last rows see the most keys, so they start first.
  NYBBLE_DEVICE static int own_tile(const AttentionParams& p) { return (gridDim.x - 1 - blockIdx.x) / p.kv_heads; }

  NYBBLE_DEVICE Block(const AttentionParams& p, const Span& span)
      : p_(p),
        lane_(threadIdx.x % 32),
        own_row_(own_warp() * 16 * C::kBands),
        sequence_(span.sequence),
        kv_head_(blockIdx.x % p.kv_heads),
        first_row_(uniform(span.first * p.group + span.tile * C::kRows)),
        rows_(uniform(span.count * p.group - span.tile * C::kRows)) {
    if (C::kPaged && rows_ > 0)
      length_ = uniform(p.lengths.clamped(sequence_)), end_token_ = uniform(span.first + span.count);
  }

  NYBBLE_DEVICE void run() {
    if (rows_ <= 0) return;
    const int end = visible(C::kRows - 1), own_end = own_row_ < rows_ ? visible(own_row_ + 16 * C::kBands - 1) : 0;
    ptx::wait_for_previous_kernel();
    queries().template request<C::kRows, C::kThreads>(threadIdx.x, rows_, p_.head_dim,
                                                      [&](int row, int column) { return head(p_.q, row) + column; });
    if constexpr (C::kOptions) begin_with_options();
    request(first_key(), end);
    const int unmasked = C::kPaged && has_missing_pages(end) ? 0 : visible(own_row_);
#pragma unroll 1
    for (int first = first_key(); first < end; first += C::kKeys) {
      ptx::wait_for_pieces<0>();
      ptx::fence_shared_for_copies();  // wgmma reads through the other proxy
      __syncthreads();
      typename Softmax<C>::Scores scores = {};
      if constexpr (Arch::kWgmma) {
        // The second warpgroup makes its requests first, which sets the two apart for the rest of the turn.
        if (own_row_ >= 64) request(first + C::kKeys, end);
        softmax_.score_together(scores, queries(), own_row_ / 64 * 64, staged(first, false), [&] {
          if (own_row_ < 64) request(first + C::kKeys, end);
        });
      } else {
        request(first + C::kKeys, end);
        if (first >= own_end) continue;
        softmax_.score(scores, queries(), own_row_, staged(first, false), p_.head_dim);
      }
      if (C::kOptions && p_.options.tanh_scale) softmax_.cap(scores, p_.options.tanh_scale);
      if (C::kOptions && first < oldest(own_row_ + 16 * C::kBands - 1)) {
        softmax_.mask(scores, [&](int row) {
          return [limit = oldest(own_row_ + row) - first - lane_ % 4 * 2](int key) { return key >= limit; };
        });
      }
      if (first + C::kKeys > unmasked) {
        // A bit for each kPagedKeys keys.
        const int looked_up = first + lane_ * kPagedKeys;
        const uint32_t missing =
            C::kPaged ? __ballot_sync(kAllLanes, is_missing(looked_up, least(first + C::kKeys, end))) : 0;
        softmax_.mask(scores, [&](int row) {
          const int limit = visible(own_row_ + row) - first - lane_ % 4 * 2;
          return [=](int key) { return key < limit && !(missing >> key / kPagedKeys & 1); };
        });
      }
      softmax_.weigh(scores, p_.scale);
      if constexpr (Arch::kWgmma) {
        softmax_.gather_together(scores, staged(first, true));
      } else {
        softmax_.gather(scores, staged(first, true), p_.head_dim);
      }
    }
    ptx::wait_for_pieces<0>();
    write();
  }

 private:
  // What was loaded is the same in all lanes. Once ptxas knows that, it guards no shuffle against divergence.
  NYBBLE_DEVICE static int uniform(int x) { return C::kPaged ? __shfl_sync(kAllLanes, x, 0) : x; }

  NYBBLE_DEVICE Queries queries() const { return {ptx::dynamic_shared_memory(), lane_}; }
  NYBBLE_DEVICE Matrix staged(unsigned first, bool values) const {
    return {ptx::dynamic_shared_memory() + C::kQueryBytes + (first / C::kKeys % 2 * 2 + values) * C::kKeyBytes, lane_};
  }

  NYBBLE_DEVICE auto* head(const auto& array, int row) const {
    const unsigned index = first_row_ + row, token = index / p_.group;
    return array(sequence_, token, kv_head_ * p_.group + (index - token * p_.group));
  }

  // How many keys a row sees.
  NYBBLE_DEVICE int visible(int row) const {
    const int keys = C::kPaged ? length_ : p_.keys, end_token = C::kPaged ? end_token_ : p_.sequences.tokens;
    return p_.causal ? least(keys, keys - end_token + (first_row_ + row) / p_.group + 1) : keys;
  }

  NYBBLE_DEVICE int oldest(int row) const { return p_.options.oldest(visible(row)); }
  NYBBLE_DEVICE int first_key() const { return C::kOptions ? oldest_ / C::kKeys * C::kKeys : 0; }

  NYBBLE_DEVICE void begin_with_options() {
    oldest_ = oldest(0);
    auto sink = [&](int row) {
      return p_.options.sinks(0, kv_head_ * p_.group + (first_row_ + own_row_ + row) % p_.group);
    };
    if (p_.options.sinks.data) softmax_.start_from(sink, p_.scale);
  }

  // Whether a key before `end` lies in a page that is out of range.
  NYBBLE_DEVICE bool is_missing(int key, int end) const {
    return key < end && p_.page_table(sequence_, key / p_.by_page) < 0;
  }

  NYBBLE_DEVICE bool has_missing_pages(int end) const {
    bool any = false;
#pragma unroll 2
    for (int page = (C::kOptions ? oldest_ / p_.by_page : 0) + lane_; page <= (end - 1) / p_.by_page && end > 0;
         page += 32)
      any |= p_.page_table(sequence_, page) < 0;
    return __any_sync(kAllLanes, any);
  }

  NYBBLE_DEVICE void request(int first, int end) {
    const unsigned thread = Arch::kWgmma ? threadIdx.x : ptx::own_thread();  // with two bands, no address can be kept
    if constexpr (C::kPaged) {
      if (first < end) request_from_pages(thread, first, end);
    } else {
#pragma unroll 1
      for (int values = 0; values < 2 && first < end; ++values) {
        const Heads<const uint16_t>& array = values ? p_.v : p_.k;
        auto source = [start = array(sequence_, first, kv_head_), stride = array.token_stride](int row, int column) {
          return start + row * stride + column;
        };
        staged(first, values).template request<C::kKeys, C::kThreads>(thread, end - first, p_.head_dim, source);
      }
    }
    ptx::commit_pieces();
  }

  // Each warp copies a run of keys that lies within one page. Where there are registers to spare, its lanes look up the
  // runs of 32 turns at once, which takes the page table and the 64-bit arithmetic out of the loop.
  NYBBLE_DEVICE void request_from_pages(unsigned thread, unsigned first, int end) {
    static_assert(kPagedKeys % kRun == 0);
    const int row = thread / 32 * kRun, turn = (first - first_key()) / C::kKeys % 32;
    if (!Arch::kWgmma || turn == 0) look_up(first + row + (Arch::kWgmma ? lane_ * C::kKeys : 0), end);
#pragma unroll
    for (int values = 0; values < 2; ++values) {
      const uintptr_t run = Arch::kWgmma ? __shfl_sync(kAllLanes, runs_[values], turn) : runs_[values];
      staged(first, values)
          .template request_run<kRun>(thread % 32, row, run ? end - int(first) - row : 0, p_.head_dim,
                                      reinterpret_cast<const uint16_t*>(run), (values ? p_.v : p_.k).token_stride);
    }
  }

  NYBBLE_DEVICE void look_up(int key, int end) {
    const bool is_seen = key < end && (!C::kOptions || key + kRun > oldest_);
    const int index = key / p_.by_page, page = is_seen ? p_.page_table(sequence_, index) : -1;
#pragma unroll
    for (int values = 0; values < 2; ++values) {
      const uint16_t* start = (values ? p_.v : p_.k)(page, key - index * p_.page_size, kv_head_);
      runs_[values] = page < 0 ? 0 : reinterpret_cast<uintptr_t>(start);
    }
  }

  NYBBLE_DEVICE void write() const {
#pragma unroll
    for (int i = 0; i < 2 * C::kBands; ++i) {
      const int row = own_row_ + 8 * i + lane_ / 4, left = p_.head_dim - lane_ % 4 * 2;
      const float total = warp_sum(softmax_.totals[i / 2][i % 2], 4), scale = total == 0.0f ? 0.0f : 1.0f / total;
      if (row >= rows_) continue;
      uint32_t gates[2 * kDimTiles];
      if (p_.gate.data) {
        const uint16_t* gate = head(p_.gate, row) + lane_ % 4 * 2;
#pragma unroll
        for (int j = 0; j < 2 * kDimTiles; ++j) gates[j] = load_pair(gate + 8 * j, left - 8 * j);
      }
      uint16_t* y = head(p_.y, row) + lane_ % 4 * 2;
#pragma unroll
      for (int j = 0; j < 2 * kDimTiles; ++j) {
        auto output = [&](int half) {
          const float y = softmax_.out[i / 2][j / 2][j % 2][i % 2 * 2 + half] * scale;
          if (!p_.gate.data) return y;
          // Both kernels of paged_attention round before the gate.
          return (C::kPaged ? T::value(T::pack(y, 0) & 0xffff) : y) * sigmoid(T::value(gates[j] >> 16 * half & 0xffff));
        };
        store_pair(y + 8 * j, left - 8 * j, T::pack(output(0), output(1)));
      }
    }
  }

  const AttentionParams& p_;
  int lane_, own_row_, sequence_, kv_head_, first_row_, rows_;
  int length_ = 0, end_token_ = 0;
  int oldest_ = 0;     // of the keys that any row sees
  uintptr_t runs_[2];  // the addresses of a run of keys and of its values, or zeros
  Softmax<C> softmax_;
};

// Queries of no sequence give zeros.
template <class C>
NYBBLE_DEVICE void clear_padding(const AttentionParams& p, int tile) {
#pragma unroll 1
  for (int row = tile * C::kRows + threadIdx.x / 2; row < (tile + 1) * C::kRows; row += C::kThreads / 2) {
    if (!p.sequences.is_padding(row / p.group)) continue;
    uint16_t* y = p.y(0, row / p.group, blockIdx.x % p.kv_heads * p.group + row % p.group);
    for (int column = threadIdx.x % 2 * 2; column < p.head_dim; column += 4) store_pair(y + column, 2, 0);
  }
}

}  // namespace nybble::flash

namespace nybble::NYBBLE_TIER {

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kResident)
    attention_kernel(const __grid_constant__ AttentionParams p) {
  ptx::let_next_kernel_start();
  if constexpr (C::kPaged) ptx::wait_for_previous_kernel();  // for the offsets and the lengths
  const int tile = flash::Block<C>::own_tile(p);
  flash::Block<C>(p, Tiling<C::kRows>{p.sequences, p.group}.locate(tile)).run();
  if constexpr (C::kPaged) flash::clear_padding<C>(p, flash::Block<C>::own_tile(p));
}

}  // namespace nybble::NYBBLE_TIER
