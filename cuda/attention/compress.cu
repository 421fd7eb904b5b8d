// A block has a tile of a sequence's tokens, and pools the groups that end in it. A thread has one column.
//
// The softmax runs online, token by token, so a row has the same bits however its tokens were divided among calls.
// Only a sequence's first block reads its state, and so also replaces it: no other could know when that is safe.
#include "attention/angles.cuh"
#include "attention/compress.h"
#include "ptx/cluster.cuh"
#include "runtime.cuh"
#include "warp.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

constexpr int kTile = 8, kBatch = 4;  // tokens of a block, and tokens whose loads are in flight together

struct RunningSoftmax {
  float peak = -kLargestFloat, total = 0, sum = 0;

  NYBBLE_DEVICE void add(float score, float x) {
    const float higher = fmaxf(peak, score), kept = fast_exp(peak - higher), weight = fast_exp(score - higher);
    peak = higher, total = fmaf(total, kept, weight), sum = fmaf(sum, kept, weight * x);
  }
};

// One column of one sequence. Tokens are named by their positions in it.
class Column {
 public:
  NYBBLE_DEVICE Column(const CompressParams& p, const Span& span)
      : p_(p),
        span_(span),
        column_(least<int>(threadIdx.x, p.dim - 1)),
        end_(p.lengths.clamped(span.sequence)),
        start_(end_ - span.count),
        first_row_(p.sequences.is_ragged() ? span.first : span.sequence * span.count),
        slot_(start_ < 0    ? -1
              : p.snapshots ? p.state.slots(span.sequence, 0)
                            : p.state.slot(span.sequence)) {}

  NYBBLE_DEVICE void run() {
    const int first = start_ + span_.tile * kTile, last = least(first + kTile, end_);
    if (const int own = first + threadIdx.x; own < last)
      p_.written[first_row_ + own - start_] = slot_ >= 0 && (own + 1) % p_.ratio == 0 ? place_of(own / p_.ratio) : -1;
    if (slot_ < 0) return;

    int begin = first / p_.ratio, end = last / p_.ratio;
    const int after_resumed = start_ / p_.ratio + 1 + p_.overlap;
    if (span_.tile) {
      begin = greatest(begin, after_resumed);
    } else {
      end = greatest(end, least(after_resumed, end_ / p_.ratio));
      current_ = load(0), next_ = load(p_.overlap);
    }
#pragma unroll 1
    for (int group = begin; group < end; ++group) finish(group);
    if (!span_.tile) save_states();
  }

 private:
  NYBBLE_DEVICE bool is_real() const { return threadIdx.x < p_.dim; }

  NYBBLE_DEVICE float* state(int slot, int ahead) const {
    return p_.state.data + slot * p_.state.stride + ahead * 3 * p_.dim + column_;
  }

  NYBBLE_DEVICE RunningSoftmax load(int ahead) const {
    const float* at = state(slot_, ahead);
    return is_real() ? RunningSoftmax{at[0], at[p_.dim], at[2 * p_.dim]} : RunningSoftmax{};
  }

  // The page is that of the group's last token, which only sequences that agree on the whole group can share.
  NYBBLE_DEVICE int place_of(int group) const {
    const int index = ((group + 1) * p_.ratio - 1) / p_.page_size;
    const int page = index < p_.pages.columns ? p_.pages(span_.sequence, index) : -1;
    return page < 0 ? -1 : page * p_.rows + group % p_.rows;
  }

  // Over the group's tokens before `end`.
  NYBBLE_DEVICE RunningSoftmax pooled(int group, int end) const {
    const int own = group * p_.ratio, begin = greatest(own - p_.overlap * p_.ratio, 0);
    RunningSoftmax softmax = begin >= start_ ? RunningSoftmax{} : own <= start_ ? current_ : next_;
#pragma unroll 1
    for (int first = greatest(begin, start_); first < end; first += kBatch) {
      float scores[kBatch], x[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int position = least(first + i, end - 1), row = first_row_ + position - start_;
        const int column = column_ + (position >= own ? p_.overlap * p_.dim : 0);
        const float bias = p_.bias.data ? p_.bias(position - own + (position < own ? p_.ratio : 0), column) : 0.0f;
        x[i] = p_.x(row, column), scores[i] = (p_.gates.data ? p_.gates(row, column) : 0.0f) + bias;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        if (first + i < end) softmax.add(scores[i], x[i]);
    }
    return softmax;
  }

  NYBBLE_DEVICE void finish(int group) const {
    const RunningSoftmax softmax = pooled(group, (group + 1) * p_.ratio);
    float y = is_real() ? softmax.sum * ptx::reciprocal(softmax.total) : 0.0f;
    if (p_.norm_weight.data) y *= rsqrtf(block_sum(y * y) / p_.dim + p_.eps) * p_.norm_weight(0, column_);
    y = rotated(y, group * p_.ratio);
    if (const int place = place_of(group); place >= 0 && is_real())
      store_float(p_.cache, p_.cache_dtype,
                  place / p_.rows * p_.page_stride + place % p_.rows * p_.row_stride + column_, y);
  }

  NYBBLE_DEVICE float rotated(float y, int position) const {
    float* row = reinterpret_cast<float*>(ptx::dynamic_shared_memory() + 128);
    row[threadIdx.x] = y;
    __syncthreads();
    const int half = p_.rotated / 2, i = p_.adjacent_pairs ? column_ - (p_.dim - p_.rotated) : column_;
    if (i >= 0 && i < p_.rotated) {
      const bool is_second = p_.adjacent_pairs ? i % 2 : i >= half;
      const int distance = p_.adjacent_pairs ? 1 : half, pair = p_.adjacent_pairs ? i / 2 : i - is_second * half;
      float sine, cosine;
      rotation_at(p_.frequencies(0, pair) * kTurnsPerRadian, position, sine, cosine);
      y = fmaf(y, cosine, is_second ? row[column_ - distance] * sine : -row[column_ + distance] * sine);
      y *= p_.rotary_scale;
    }
    __syncthreads();
    return y;
  }

  NYBBLE_DEVICE void save_states() const {
    const Checkpoint marked = Checkpoint::of(p_.checkpoints, span_);
    const int count = p_.snapshots ? least(span_.count, p_.state.slots.columns) : 1;
#pragma unroll 1
    for (int i = -1; i < count && is_real(); ++i) {
      const int slot = i < 0 ? marked.slot : p_.snapshots ? p_.state.slots(span_.sequence, i) : slot_;
      const int end = start_ + (i < 0 ? marked.tokens : p_.snapshots ? i + 1 : span_.count);
#pragma unroll 1
      for (int ahead = 0; ahead <= p_.overlap && slot >= 0; ++ahead) {
        const RunningSoftmax softmax = pooled(end / p_.ratio + ahead, end);
        float* at = state(slot, ahead);
        at[0] = softmax.peak, at[p_.dim] = softmax.total, at[2 * p_.dim] = softmax.sum;
      }
    }
  }

  const CompressParams& p_;
  Span span_;
  int column_, end_, start_, first_row_, slot_;
  RunningSoftmax current_, next_;
};

__global__ void __launch_bounds__(kMaxCompressedDim) compress_kernel(const __grid_constant__ CompressParams p) {
  ptx::follow_previous_kernel();
  const Span span = Tiling<kTile>{p.sequences}.locate(blockIdx.x);
  if (const int token = blockIdx.x * kTile + threadIdx.x; threadIdx.x < kTile && p.sequences.is_padding(token))
    p.written[token] = -1;
  if (span.tile * kTile < span.count) Column(p, span).run();
}

}  // namespace

void compress_kv(const CompressParams& p, Stream stream) {
  const int threads = round_up(p.dim, 32);
  const Grid grid = {.blocks = Tiling<kTile>{p.sequences}.tiles(p.sequences.is_ragged()),
                     .threads = threads,
                     .shared_bytes = 128 + 4 * threads,
                     .overlaps = Arch::kClusters};
  launch_kernel<compress_kernel>("compress_kv", p, grid, stream);
}

}  // namespace nybble::NYBBLE_TIER
