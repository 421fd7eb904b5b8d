// (x, page table, lengths, then if any gates, position bias, norm weight, frequencies, offsets, slots and checkpoints,
//  then the cache and the state; ratio, page size, overlap, adjacent pairs, eps, rotary scale, has each of those seven)
// -> the slots that were written
#include "ops/pools.h"

namespace nybble {
namespace {

class Compress : public Checks {
 public:
  explicit Compress(Arguments a) : Checks("compress_kv") {
    const View &x = a.array(), &table = a.array(), &lengths = a.array();
    const int64_t ratio = a.integer(), page_size = a.integer();
    if (least(ratio, page_size) < 1 || greatest(ratio, page_size) > 1 << 20 || (ratio % page_size && page_size % ratio))
      fail("ratio is ", ratio, ", but must divide page_size, ", page_size, ", or be a multiple of it");
    p_.ratio = ratio, p_.page_size = page_size, p_.rows = greatest<int>(page_size / ratio, 1);
    p_.overlap = a.integer() != 0, p_.adjacent_pairs = a.integer(), p_.eps = a.real(), p_.rotary_scale = a.real();
    read_tokens(x, a);

    const View *offsets = a.optional(), *slots = a.optional(), *checkpoints = a.optional();
    const View &cache = a.array(), &state = a.array();
    read_cache(cache);
    shape("page_table", table, "[sequences, pages]", {-1, -1});
    const int count = table.shape[0];
    p_.pages = indices("page_table", table, cache.shape[0]);
    p_.lengths = index_list("lengths", lengths, "[sequences]", count, 1 << 30);
    if (offsets) shape("offsets", *offsets, "[sequences + 1]", {count + 1});
    p_.sequences = Division(*this, std::nullopt, tokens_, offsets, nullptr, count).sequences;
    p_.state = read_pool(*this, "state", state, "[slots, 1 + overlap, 3, dim]", {-1, 1 + p_.overlap, 3, p_.dim});
    p_.checkpoints = read_checkpoints(*this, checkpoints, count, p_.state.size);
    if (slots) read_slots(*slots, count);
  }

  std::vector<Result> plan() const { return {{kInt32, {tokens_}}}; }

  void run(std::span<const View> results, Target target) {
    p_.written = results[0].as<int32_t>();
    if (tokens_) tier(target).compress_kv(p_, target.stream);
  }

 private:
  void read_tokens(const View& x, Arguments& a) {
    shape("x", x, "[tokens, dim]", {-1, -1});
    p_.x = floats("x", x), tokens_ = x.shape[0], p_.dim = x.shape[1] >> p_.overlap;
    if (!p_.dim || p_.dim << p_.overlap != x.shape[1])
      fail("x has shape ", x.shape, ", but needs columns, and with overlap an even number of them");
    if (x.on_gpu() && p_.dim > kMaxCompressedDim)
      fail("a row has ", p_.dim, " dimensions, but on a GPU at most ", kMaxCompressedDim);
    if (const View* gates = a.optional()) p_.gates = rows_like("gates", *gates, x);
    if (const View* bias = a.optional()) {
      shape("position_bias", *bias, "[ratio, the columns of x]", {p_.ratio, x.shape[1]});
      p_.bias = floats("position_bias", *bias);
    }
    if (const View* weight = a.optional()) p_.norm_weight = vector("norm_weight", *weight, "[dim]", p_.dim);
    if (const View* rotary = a.optional()) {
      p_.frequencies = vector("rotary", *rotary, "[frequencies]", -1), p_.rotated = 2 * rotary->shape[0];
      if (p_.rotated > p_.dim) fail("rotary has shape ", rotary->shape, ", but a row has only ", p_.dim / 2, " pairs");
    }
  }

  void read_cache(const View& cache) {
    shape("cache", cache, "[pages, max(page_size / ratio, 1), dim]", {-1, p_.rows, p_.dim});
    count_rows(cache);
    if (p_.dim > 1 && cache.size() && cache.strides[2] != 1)
      fail("cache has strides ", cache.strides, ", but its last axis must be contiguous");
    p_.cache = cache.data, p_.cache_dtype = float_dtype("cache", cache);
    p_.page_stride = cache.strides[0], p_.row_stride = cache.strides[1];
  }

  void read_slots(const View& slots, int count) {
    p_.snapshots = slots.shape.size() == 2 && slots.shape[1];
    shape("slots", slots, "[sequences] or [sequences, tokens]", p_.snapshots ? Shape{count, -1} : Shape{count});
    p_.state.slots = indices("slots", slots, p_.state.size);
  }

  CompressParams p_ = {};
  int tokens_;
};

const Declaration declaration = declare<Compress>("compress_kv", 1, 2);

}  // namespace
}  // namespace nybble
