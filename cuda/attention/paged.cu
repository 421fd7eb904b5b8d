// Attention for a few queries over a long cache, where memory is the limit.
//
// A block is one warp, which streams one split of one head's keys through two stages of its own, so nothing ever waits
// at a barrier. A second kernel joins the splits, unless the batch is large enough to need only one.
//
// The sums of more than 256 columns would not fit a warp's registers. So a wider head takes a launch for each half of
// its values, and both score the whole keys, in two parts.
#include "attention/softmax.cuh"
#include "rows/vec8.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

struct PagedLaunch : PagedParams {
  int split_count, tile_count;
  Divisor by_page, by_group;
  int key_dim;  // of a wide head, whose `dim` is that of this launch's values

  NYBBLE_DEVICE int first_token(int request) const {
    return offsets.data ? offsets.clamped(request) : request * (tokens / requests);
  }
  NYBBLE_HOST_DEVICE bool is_split() const { return split_count > 1 || !requests; }
  NYBBLE_DEVICE bool has_request(int token) const {
    return requests && token >= first_token(0) && token < first_token(requests);
  }
  NYBBLE_DEVICE float* partial(int64_t row, int split) const {
    return partials + (row * split_count + split) * (dim + kPartialExtra);
  }
};

NYBBLE_DEVICE Vec8 gated(const Vec8& y, const Vec8& gate) {
  return y * gate.map([](float g) { return sigmoid(g); });
}

template <class Number, int kHeadDim, bool kHasOptions>
struct PagedConfig {
  using T = Number;
  static constexpr bool kOptions = kHasOptions;
  static constexpr int kLeastBlocks = kOptions;  // 0 leaves ptxas to choose, which with the options would spill
  static constexpr int kDim = least(kHeadDim, kMaxAttentionDim), kKeyParts = kHeadDim / kDim, kBands = 1,
                       kKeys = kDim == 256 ? 16 : 32;
  static constexpr int kQueryBytes = PagedParams::kRows * kDim * 2, kKeyBytes = kKeys * kDim * 2;
  static constexpr int kBytes = kKeyParts * kQueryBytes + 2 * (kKeyParts + 1) * kKeyBytes;
};

template <class C>
class Split {
  using Matrix = SharedMatrix<C::kDim>;
  static constexpr int kRows = PagedParams::kRows, kPieces = C::kDim / 8;
  // Where copies pass through registers, the widest heads have too few left for all of a stage's.
  static constexpr int kCopiesAtOnce = !Arch::kAsyncCopy && C::kDim == 256 ? 8 : C::kKeys * kPieces / 32;
  static constexpr int kValues = C::kKeyParts;  // the last part of a stage

 public:
  // Heads and tiles that share pages run together.
  NYBBLE_DEVICE explicit Split(const PagedLaunch& p)
      : p_(p), lane_(threadIdx.x), kv_head_(blockIdx.x % p.kv_heads), split_(blockIdx.x / p.kv_heads / p.tile_count) {
    const int tile = blockIdx.x / p.kv_heads % p.tile_count;
    auto first_tile = [&](int request) {
      return p.offsets.data ? int(int64_t{p.first_token(request)} * p.group / kRows) + request
                            : request * (p.tile_count / p.requests);
    };
    request_ = p.offsets.data ? 0 : tile / (p.tile_count / p.requests);
    for (int first = 1; first < p.requests && p.offsets.data; first += 32)
      request_ += __popc(__ballot_sync(kAllLanes, first + lane_ < p.requests && first_tile(first + lane_) <= tile));
    first_token_ = p.first_token(request_), queries_ = p.first_token(request_ + 1) - first_token_;
    first_row_ = (tile - first_tile(request_)) * kRows, length_ = p.lengths.clamped(request_);
    rows_ = first_row_ < 0 ? 0 : least(queries_ * p.group - first_row_, kRows);
  }

  NYBBLE_DEVICE void run() {
    if (rows_ <= 0) return;
    const int all = greatest(visible(rows_ - 1), 0),
              each = greatest(round_up(ceil_div(all - oldest(0), p_.split_count), C::kKeys), 64);
    const int begin = least<int64_t>(oldest(0) + int64_t{split_} * each, all);
    end_ = least(begin + each, all);
    const bool has_sinks = C::kOptions && p_.options.sinks.data && split_ == 0;
    auto sink = [&](int row) { return p_.options.sinks(0, kv_head_ * p_.group + (first_row_ + row) % p_.group); };
    if (has_sinks) softmax_.start_from(sink, p_.scale);
    if (begin < end_) attend(begin);
    p_.is_split() ? write_partials(begin < end_ || has_sinks) : write_results();
  }

 private:
  NYBBLE_DEVICE Matrix queries(int part = 0) const {
    return {ptx::dynamic_shared_memory() + part * C::kQueryBytes, lane_};
  }
  NYBBLE_DEVICE Matrix staged(unsigned first, int part) const {
    return {queries(C::kKeyParts).data + (first / C::kKeys % 2 * (kValues + 1) + part) * C::kKeyBytes, lane_};
  }
  NYBBLE_DEVICE int key_dim() const { return C::kKeyParts > 1 ? p_.key_dim : p_.dim; }
  NYBBLE_DEVICE int oldest(int row) const { return C::kOptions ? p_.options.oldest(visible(row)) : 0; }
  NYBBLE_DEVICE int visible(int row) const { return length_ - queries_ + int((first_row_ + row) / p_.by_group) + 1; }
  NYBBLE_DEVICE int query_row(int row) const {
    const int token = (first_row_ + row) / p_.by_group;
    return ((first_token_ + token) * p_.kv_heads + kv_head_ - token) * p_.group + first_row_ + row;
  }

  // Lane i looks up key first + i, a stage before it is needed.
  NYBBLE_DEVICE int64_t page_of(int first) const {
    return lane_ < C::kKeys && first + lane_ < end_ ? p_.pages.raw(request_, (first + lane_) / p_.by_page) : -1;
  }

  // Returns a bit for each key that exists. The others arrive as zeros.
  NYBBLE_DEVICE uint32_t request(int first, int64_t page) const {
    const uint32_t exists = __ballot_sync(kAllLanes, page >= 0 && page < p_.pages.limit);
    const int within = first + lane_ - (first + lane_) / p_.by_page * p_.page_size, column = lane_ % kPieces * 8;
    auto own_keys = [&](int columns) { return column < columns ? exists >> lane_ / kPieces : 0; };
    uint32_t own = own_keys(p_.dim);
#pragma unroll 1
    for (int part = 0; part <= kValues && first < end_; ++part) {
      const bool is_value = C::kKeyParts > 1 ? part == kValues : part;
      const int before = C::kKeyParts > 1 && !is_value ? part * C::kDim : 0;
      if (C::kKeyParts > 1) own = own_keys((is_value ? p_.dim : p_.key_dim) - before);
      const Cache& cache = is_value ? p_.values : p_.keys;
      const auto row = reinterpret_cast<uintptr_t>(cache(exists >> lane_ & 1 ? page : 0, within, kv_head_) + before);
#pragma unroll(kCopiesAtOnce)
      for (int key = 0; key < C::kKeys; key += 32 / kPieces) {
        const auto* from = reinterpret_cast<const uint16_t*>(__shfl_sync(kAllLanes, row, key + lane_ / kPieces));
        ptx::copy_piece(staged(first, part).at(key + lane_ / kPieces, column), from + column, own >> key & 1);
      }
    }
    ptx::commit_pieces();
    return exists;
  }

  NYBBLE_DEVICE void attend(int begin) {
    int64_t page = page_of(begin + C::kKeys);
    uint32_t exists = request(begin, page_of(begin)), next_exists = request(begin + C::kKeys, page);
#pragma unroll 1
    for (int row = lane_ / kPieces; row < kRows; row += 32 / kPieces) {
#pragma unroll
      for (int part = 0, column = lane_ % kPieces * 8; part < C::kKeyParts; ++part) {
        const Vec8 q = row < rows_ ? Row(p_.q, query_row(row), key_dim())[part * C::kDim + column] : Vec8{};
        *reinterpret_cast<Words<4>*>(queries(part).at(row, column)) = q.pairs<typename C::T>();
      }
    }
#pragma unroll 1
    for (int first = begin; first < end_; first += C::kKeys) {
      page = page_of(first + 2 * C::kKeys);
      ptx::wait_for_pieces<1>();
      __syncwarp();
      typename flash::Softmax<C>::Scores scores = {};
#pragma unroll 1
      for (int part = 0; part < C::kKeyParts; ++part)
        softmax_.score(scores, queries(part), 0, staged(first, part), key_dim() - part * C::kDim);
      if (C::kOptions && p_.options.tanh_scale) softmax_.cap(scores, p_.options.tanh_scale);
      softmax_.mask(scores, [&](int row) {
        auto before = [&](int key) { return uint32_t((1ull << least(greatest(key - first, 0), 32)) - 1); };
        const uint32_t seen = exists & before(visible(row)) & (C::kOptions ? ~before(oldest(row)) : ~0u);
        return [own = seen >> lane_ % 4 * 2](int key) { return own >> key & 1; };
      });
      softmax_.weigh(scores, p_.scale);
      softmax_.gather(scores, staged(first, kValues), p_.dim);
      __syncwarp();
      exists = next_exists, next_exists = request(first + 2 * C::kKeys, page);
    }
  }

  NYBBLE_DEVICE void write_partials(bool has_keys) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int row = lane_ / 4 + 8 * lower;
      const float total = warp_sum(softmax_.totals[0][lower], 4);
      if (row >= rows_) continue;
      float* partial = p_.partial(query_row(row), split_);
      if (lane_ % 4 == 0) *reinterpret_cast<float2*>(partial + p_.dim) = {softmax_.peaks[0][lower], total};
#pragma unroll
      for (int j = 0; j < kPieces; ++j) {
        const float* sums = softmax_.out[0][j / 2][j % 2] + 2 * lower;
        if (has_keys && 8 * j < p_.dim)
          *reinterpret_cast<float2*>(partial + 8 * j + lane_ % 4 * 2) = {sums[0], sums[1]};
      }
    }
  }

  // They pass through the queries' place, so that each lane stores 16 bytes.
  NYBBLE_DEVICE void write_results() const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const float total = warp_sum(softmax_.totals[0][lower], 4), factor = total == 0 ? 0.0f : 1 / total;
#pragma unroll
      for (int j = 0; j < kPieces; ++j) {
        const float* sums = softmax_.out[0][j / 2][j % 2] + 2 * lower;
        reinterpret_cast<uint32_t*>(queries().at(lane_ / 4 + 8 * lower, 8 * j))[lane_ % 4] =
            C::T::pack(sums[0] * factor, sums[1] * factor);
      }
    }
    __syncwarp();
    const int column = lane_ % kPieces * 8;
#pragma unroll 1
    for (int row = lane_ / kPieces; row < rows_ && column < p_.dim; row += 32 / kPieces) {
      Vec8 y = Vec8::of<typename C::T>(queries().at(row, column));
      if (p_.gate.data) y = gated(y, Row(p_.gate, query_row(row), p_.dim)[column]);
      y.store(p_.y, query_row(row), column);
    }
  }

  const PagedLaunch& p_;
  int lane_, kv_head_, split_, request_, first_token_, queries_, length_, first_row_, rows_, end_;
  flash::Softmax<C> softmax_;
};

// Where no second kernel does it, the blocks share out the tokens that no request has, which get zeros.
NYBBLE_DEVICE void clear_padding(const PagedLaunch& p) {
  const int heads = p.kv_heads * p.group, column = threadIdx.x * 8;
#pragma unroll 1
  for (int token = blockIdx.x; token < p.tokens && column < p.dim; token += gridDim.x) {
#pragma unroll 1
    for (int head = p.has_request(token) ? heads : 0; head < heads; ++head)
      Vec8{}.store(p.y, int64_t{token} * heads + head, column);
  }
}

template <class C>
__global__ void __launch_bounds__(32, C::kLeastBlocks) paged_kernel(const __grid_constant__ PagedLaunch p) {
  ptx::follow_previous_kernel();
  Split<C>(p).run();
  if (!p.is_split()) clear_padding(p);
}

constexpr int kJoinedColumns = 32, kMostJoiners = 512;

// A block has 32 columns of one row, and each four of its threads have some of the splits.
__global__ void __launch_bounds__(kMostJoiners) join_kernel(const __grid_constant__ PagedLaunch p) {
  ptx::follow_previous_kernel();
  const int parts = ceil_div(p.dim, kJoinedColumns), row = blockIdx.x / parts, token = row / (p.kv_heads * p.group);
  const int column = blockIdx.x % parts * kJoinedColumns + threadIdx.x % 4 * 8, lane = threadIdx.x % 32;
  const int splits = p.has_request(token) ? p.split_count : 0;
  const Vec8 gate = p.gate.data && threadIdx.x < 4 ? Row(p.gate, row, p.dim)[column] : Vec8{};

  float peak = -INFINITY, total = 0;
  for (int split = threadIdx.x; split < splits; split += blockDim.x) peak = fmaxf(peak, p.partial(row, split)[p.dim]);
  peak = across_block(peak, [](float x) { return warp_max(x); }, -INFINITY);
  Vec8 sum = {};
#pragma unroll 4
  for (int split = threadIdx.x / 4; split < splits && column < p.dim; split += blockDim.x / 4) {
    const float* partial = p.partial(row, split);
    const Vec8 part = Vec8::of(partial + column);  // never written, if the split had no keys
    const float2 stats = *reinterpret_cast<const float2*>(partial + p.dim);
    const float weight = fast_exp((stats.x - peak) * p.scale);
    if (stats.y != 0) total += weight * stats.y, sum = sum.plus(part, weight);
  }

  auto across_quads = [](float x) {
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
    return x;
  };
  struct Part {
    Vec8 sum;
    float total;
  }* shared = reinterpret_cast<Part*>(ptx::dynamic_shared_memory() + 128);
  sum = sum.map(across_quads), total = across_quads(total);
  if (lane < 4) shared[threadIdx.x / 32 * 4 + lane] = {sum, total};
  __syncthreads();
  if (threadIdx.x >= 4) return;
  for (int i = 4 + lane; i < blockDim.x / 8; i += 4) sum = sum.plus(shared[i].sum), total += shared[i].total;
  sum = sum * (total == 0 ? 0.0f : 1 / total);
  if (p.gate.data) sum = gated(sum.rounded_to(p.y.dtype), gate);
  sum.store(p.y, row, column);
}

template <class C>
void launch_splits(const PagedLaunch& p, Stream stream) {
  const int64_t blocks = int64_t{p.tile_count} * p.kv_heads * p.split_count;
  const Grid grid = {.blocks = blocks, .threads = 32, .shared_bytes = C::kBytes, .overlaps = Arch::kClusters};
  if (blocks) launch_kernel<paged_kernel<C>>("paged_attention", p, grid, stream);
}

template <class T, bool kOptions>
void pad_head_dim(const PagedLaunch& p, Stream stream) {
  if (p.dim <= 64) return launch_splits<PagedConfig<T, 64, kOptions>>(p, stream);
  if (p.dim <= 128) return launch_splits<PagedConfig<T, 128, kOptions>>(p, stream);
  launch_splits<PagedConfig<T, kMaxAttentionDim, kOptions>>(p, stream);
}

void split_and_join(const PagedLaunch& p, Stream stream) {
  visit_operands("paged_attention", p.y.dtype, [&]<class T>(T) {
    if (p.key_dim > kMaxAttentionDim) return launch_splits<PagedConfig<T, kMaxPagedDim, true>>(p, stream);
    p.options.any() ? pad_head_dim<T, true>(p, stream) : pad_head_dim<T, false>(p, stream);
  });
  if (!p.is_split()) return;
  const int threads = least(round_up(p.split_count, 32), kMostJoiners);
  const Grid grid = {.blocks = int64_t{p.tokens} * p.kv_heads * p.group * ceil_div(p.dim, kJoinedColumns),
                     .threads = threads,
                     .shared_bytes = 128 + threads / 8 * 36,
                     .overlaps = Arch::kClusters};
  launch_kernel<join_kernel>("paged_attention", p, grid, stream);
}

}  // namespace

void paged_attention(const PagedParams& whole, Stream stream) {
  for (int first = 0; first < whole.dim; first += kMaxAttentionDim) {
    PagedLaunch p = {
        whole,    whole.splits(), int(whole.tiles(whole.offsets.data)), Divisor(whole.page_size), Divisor(whole.group),
        whole.dim};
    p.dim = p.y.columns = least(whole.dim - first, kMaxAttentionDim);
    p.values.data += first, p.y.data = static_cast<uint16_t*>(p.y.data) + first;
    if (p.gate.data) p.gate = p.gate.from(0, first);
    split_and_join(p, stream);
  }
}

}  // namespace nybble::NYBBLE_TIER
