// A thread block's queries in attention for many queries: which keys they see, and where their results go.
//
// The rows of a tile are the query heads of one group for a run of tokens. They share every key that the block reads,
// and with few tokens to a block little work falls above the diagonal.
#pragma once

#include "attention/attention.h"
#include "attention/softmax.cuh"
#include "ptx/cluster.cuh"
#include "ptx/copy.cuh"

namespace nybble::flash {

// C has kRows in all, of which a warp has kBands times 16.
template <class C>
class QueryTile {
  using T = typename C::T;
  static constexpr int kOwnRows = 16 * C::kBands;

 public:
  // The last rows see the most keys, so they start first.
  NYBBLE_DEVICE static int own_tile(const AttentionParams& p) { return (gridDim.x - 1 - blockIdx.x) / p.kv_heads; }

  NYBBLE_DEVICE QueryTile(const AttentionParams& p, const Span& span)
      : p_(p),
        lane_(threadIdx.x % 32),
        own_row_(own_warp() * kOwnRows),
        sequence_(span.sequence),
        kv_head_(blockIdx.x % p.kv_heads),
        first_row_(uniform(span.first * p.group + span.tile * C::kRows)),
        rows_(uniform(span.count * p.group - span.tile * C::kRows)) {
    if (C::kPaged && rows_ > 0)
      length_ = uniform(p.lengths.clamped(sequence_)), end_token_ = uniform(span.first + span.count);
    if (C::kOptions && rows_ > 0) oldest_ = oldest(0);
  }

  NYBBLE_DEVICE int rows() const { return rows_; }  // from the tile's first to the sequence's last
  NYBBLE_DEVICE int sequence() const { return sequence_; }
  NYBBLE_DEVICE int kv_head() const { return kv_head_; }
  NYBBLE_DEVICE int own_row() const { return own_row_; }  // the warp's first

  // How many keys a row sees.
  NYBBLE_DEVICE int visible(int row) const {
    const int keys = C::kPaged ? length_ : p_.keys, end_token = C::kPaged ? end_token_ : p_.sequences.tokens;
    return p_.causal ? least(keys, keys - end_token + (first_row_ + row) / p_.group + 1) : keys;
  }

  NYBBLE_DEVICE int first_key() const { return C::kOptions ? oldest_ / C::kKeys * C::kKeys : 0; }

  // So many keys need no causal mask in this warp.
  NYBBLE_DEVICE int unmasked_keys(int end) const { return C::kPaged && has_missing_pages(end) ? 0 : visible(own_row_); }

  template <int kThreads>
  NYBBLE_DEVICE void request_queries(const auto& queries) const {
    queries.template request<C::kRows, kThreads>(threadIdx.x, rows_, p_.head_dim,
                                                 [&](int row, int column) { return head(p_.q, row) + column; });
  }

  // Without pages: the keys or values from `first` on.
  template <int kThreads>
  NYBBLE_DEVICE void request_tile(const auto& to, const Heads<const uint16_t>& array, unsigned thread, int first,
                                  int end) const {
    auto source = [start = array(sequence_, first, kv_head_), stride = array.token_stride](int row, int column) {
      return start + row * stride + column;
    };
    to.template request<C::kKeys, kThreads>(thread, end - first, p_.head_dim, source);
  }

  // The page of a run of `count` keys, or -1 if it is out of range or no row sees them.
  NYBBLE_DEVICE int page_of(int key, int count, int end) const {
    const bool is_seen = key < end && (!C::kOptions || key + count > oldest_);
    return is_seen ? p_.page_table(sequence_, key / p_.by_page) : -1;
  }

  // For a warp: that run, into the rows from `row` on.
  template <int kCount>
  NYBBLE_DEVICE void request_run(const auto& to, const Heads<const uint16_t>& array, unsigned lane, int row, int key,
                                 int end) const {
    static_assert(kPagedKeys % kCount == 0);
    if constexpr (C::kPaged) {
      const int page = page_of(key, kCount, end);
      const uint16_t* start = array(page, key - key / p_.by_page * p_.page_size, kv_head_);
      to.template request_run<kCount>(lane, row, page < 0 ? 0 : end - key, p_.head_dim, start, int(array.token_stride));
    } else {
      to.template request_run<kCount>(lane, row, end - key, p_.head_dim,
                                      array(ptx::opaque(sequence_), key, ptx::opaque(kv_head_)), array.token_stride);
    }
  }

  NYBBLE_DEVICE void add_sinks(Softmax<C>& softmax) const {
    auto sink = [&](int row) {
      return p_.options.sinks(0, kv_head_ * p_.group + (first_row_ + own_row_ + row) % p_.group);
    };
    if (C::kOptions && p_.options.sinks.data) softmax.start_from(sink, p_.scale);
  }

  // For the scores of the keys from `first` on.
  NYBBLE_DEVICE void cap_and_mask(typename Softmax<C>::Scores& scores, int first, int unmasked, int end) const {
    if (C::kOptions && p_.options.tanh_scale) Softmax<C>::cap(scores, p_.options.tanh_scale);
    if (C::kOptions && first < oldest(own_row_ + kOwnRows - 1)) {
      Softmax<C>::mask(scores, [&](int row) {
        return [limit = oldest(own_row_ + row) - first - lane_ % 4 * 2](int key) { return key >= limit; };
      });
    }
    if (first + C::kKeys <= unmasked) return;
    // A bit for each kPagedKeys keys.
    const int looked_up = first + lane_ * kPagedKeys;
    const uint32_t missing =
        C::kPaged ? __ballot_sync(kAllLanes, is_missing(looked_up, least(first + C::kKeys, end))) : 0;
    Softmax<C>::mask(scores, [&](int row) {
      const int limit = visible(own_row_ + row) - first - lane_ % 4 * 2;
      return [=](int key) { return key < limit && !(missing >> key / kPagedKeys & 1); };
    });
  }

  NYBBLE_DEVICE void write(const Softmax<C>& softmax) const {
    constexpr int kPairs = C::kDim / 8;
#pragma unroll
    for (int i = 0; i < 2 * C::kBands; ++i) {
      const int row = own_row_ + 8 * i + lane_ / 4, left = p_.head_dim - lane_ % 4 * 2;
      const float total = warp_sum(softmax.totals[i / 2][i % 2], 4), scale = total == 0.0f ? 0.0f : 1.0f / total;
      if (row >= rows_) continue;
      uint32_t gates[kPairs];
      if (p_.gate.data) {
        const uint16_t* gate = head(p_.gate, row) + lane_ % 4 * 2;
#pragma unroll
        for (int j = 0; j < kPairs; ++j) gates[j] = load_pair(gate + 8 * j, left - 8 * j);
      }
      uint16_t* y = head(p_.y, row) + lane_ % 4 * 2;
#pragma unroll
      for (int j = 0; j < kPairs; ++j) {
        auto output = [&](int half) {
          const float y = softmax.out[i / 2][j / 2][j % 2][i % 2 * 2 + half] * scale;
          if (!p_.gate.data) return y;
          // Both kernels of paged_attention round before the gate.
          return (C::kPaged ? T::value(T::pack(y, 0) & 0xffff) : y) * sigmoid(T::value(gates[j] >> 16 * half & 0xffff));
        };
        store_pair(y + 8 * j, left - 8 * j, T::pack(output(0), output(1)));
      }
    }
  }

 private:
  // What was loaded is the same in all lanes. Once ptxas knows that, it guards no shuffle against divergence.
  NYBBLE_DEVICE static int uniform(int x) { return C::kPaged ? __shfl_sync(kAllLanes, x, 0) : x; }

  NYBBLE_DEVICE auto* head(const auto& array, int row) const {
    const unsigned index = first_row_ + row, token = index / p_.group;
    return array(sequence_, token, kv_head_ * p_.group + (index - token * p_.group));
  }

  NYBBLE_DEVICE int oldest(int row) const { return p_.options.oldest(visible(row)); }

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

  const AttentionParams& p_;
  int lane_, own_row_, sequence_, kv_head_, first_row_, rows_;
  int length_ = 0, end_token_ = 0;
  int oldest_ = 0;  // of the keys that any row sees
};

// Queries of no sequence give zeros.
template <int kRows, int kThreads>
NYBBLE_DEVICE void clear_padding(const AttentionParams& p, int tile) {
#pragma unroll 1
  for (int row = tile * kRows + threadIdx.x / 2; row < (tile + 1) * kRows; row += kThreads / 2) {
    if (!p.sequences.is_padding(row / p.group)) continue;
    uint16_t* y = p.y(0, row / p.group, blockIdx.x % p.kv_heads * p.group + row % p.group);
    for (int column = threadIdx.x % 2 * 2; column < p.head_dim; column += 4) store_pair(y + column, 2, 0);
  }
}

}  // namespace nybble::flash
