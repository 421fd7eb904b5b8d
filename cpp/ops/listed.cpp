// mla_attention and sparse_attention, which share a kernel.
#include "ops/pools.h"
#include "ops/sequences.h"

namespace nybble {
namespace {

constexpr int64_t kMostSlots = 1 << 24;  // of a query; the kernel counts them in a float

class Listed : protected Checks {
 public:
  std::vector<Result> plan() const {
    return {{q_.element, {p_.tokens, heads_, p_.value_dim}, /*strided_rows=*/true},
            {kUint8, {staged_bytes_}},
            {kUint8, {p_.partial_bytes()}}};
  }

  void run(std::span<const View> results, Target target) {
    if (!p_.tokens) return;
    const Tier& kernels = tier(target);
    p_.q = queries_[0].provide(results[1].as<uint8_t>(), target);
    if (queries_.size() > 1) p_.q_rope = queries_[1].provide(results[1].as<uint8_t>(), target);
    p_.y = destination_of(results[0]), p_.partials = results[2].as<float>();
    kernels.listed_attention(p_, target.stream);
  }

 protected:
  Listed(const char* op, Arguments& a) : Checks(op), q_(a.array()) {
    shape("q", q_, "[tokens, heads, dim]", {-1, -1, -1});
    activation_dtype("q", q_), count_rows(q_);
    p_.tokens = q_.shape[0], heads_ = q_.shape[1], p_.q_dim = q_.shape[2];
    if (!heads_ || !p_.q_dim) fail("q has shape ", q_.shape, ", but needs at least one head and one dimension");
    add_queries("q", q_);
  }

  void add_queries(const char* name, const View& view) {
    if (view.on_gpu() && view.shape[2] % 8)
      fail(name, " has shape ", view.shape, ", but on a GPU a head needs a multiple of 8 dimensions");
    queries_.emplace_back(with_axis(view, 0), Rows::kAligned, staged_bytes_), p_.dim += view.shape[2];
  }

  // `view` is [pages, page size, heads, dim].
  Heads<const uint8_t> rows_of(const char* name, const View& view) const {
    same_dtype(name, view, "q", q_);
    if (!view.shape[1] || !view.shape[2]) fail(name, " has shape ", view.shape, ", but its pages must not be empty");
    if (view.shape[3] > 1 && view.size() && view.strides[3] != 1)
      fail(name, " has strides ", view.strides, ", but its last axis must be contiguous");
    int64_t all = reinterpret_cast<uintptr_t>(view.data) | 2 * view.shape[3];
    for (int i = 0; i < 3; ++i) all |= view.shape[i] > 1 ? 2 * view.strides[i] : 0;
    if (view.on_gpu() && all % 16)
      fail(name, " has rows of ", view.shape[3], " and strides ", view.strides,
           ", but on a GPU each row must be whole, aligned pieces of 16 bytes");
    return {view.as<uint8_t>(), 2 * view.strides[0], 2 * view.strides[1], 2 * view.strides[2]};
  }

  void read_slots(const char* name, const View& slots, int64_t limit) {
    shape(name, slots, "[tokens, keys]", {p_.tokens, -1});
    if (slots.shape[1] > kMostSlots) fail(name, " has shape ", slots.shape, ", but takes at most 2^24 keys a token");
    p_.slots = indices(name, slots, limit);
  }

  void check_sizes(int most_dim, int most_values) const {
    if (q_.on_gpu() && (p_.dim > most_dim || p_.value_dim > most_values || p_.value_dim % 8))
      fail("keys have ", p_.dim, " dimensions and values ", p_.value_dim, ", but a GPU takes multiples of 8 up to ",
           most_dim, " and ", most_values);
  }

  const View& q_;
  ListedParams p_ = {};
  int heads_;

 private:
  std::vector<Input> queries_;
  int64_t staged_bytes_ = 0;
};

// (q, cache, page table, lengths, and if any q_rope, offsets, sinks, the extra cache and its slots;
//  has each of those four, scale, value_dim or 0, window or 0, page size or 0, rotary_dim) -> y
class Mla : public Listed {
 public:
  explicit Mla(Arguments a) : Listed("mla_attention", a) {
    const View &cache = a.array(), &table = a.array(), &lengths = a.array();
    const View *rope = a.optional(), *offsets = a.optional(), *sinks = a.optional(), *extra = a.optional();
    if (rope) {
      same_dtype("q_rope", *rope, "q", q_), shape("q_rope", *rope, "[tokens, heads, dim]", {p_.tokens, heads_, -1});
      if (rope->shape[2]) add_queries("q_rope", *rope);
    }
    p_.scale = a.real();
    const int64_t value_dim = a.integer(), window = a.integer();
    page_size_ = a.integer(), rotated_ = a.integer();
    if (value_dim < 0 || value_dim > p_.dim) fail("value_dim is ", value_dim, ", but a key has only ", p_.dim);
    p_.value_dim = value_dim ? value_dim : p_.q_dim, p_.kv_heads = 1, p_.group = heads_, p_.is_paged = true;
    check_sizes(kMaxMlaDim, kMaxMlaValueDim);

    p_.paged = latents("cache", cache);
    shape("page_table", table, "[requests, pages]", {-1, -1});
    const int64_t requests = table.shape[0];
    p_.page_table = indices("page_table", table, cache.shape[0]);
    p_.lengths = index_list("lengths", lengths, "[requests]", requests, table.shape[1] * p_.paged.page_size);
    if (offsets) shape("offsets", *offsets, "[requests + 1]", {requests + 1});
    p_.requests = Division(*this, std::nullopt, p_.tokens, offsets, nullptr, requests).sequences;
    if (extra) {
      p_.slotted = latents("extra_cache", *extra);
      read_slots("extra_slots", a.array(), extra->shape[0] * p_.slotted.page_size);
    }
    if (window > 0) p_.options.window = least<int64_t>(window, p_.options.kNoWindow);
    if (sinks) p_.options.sinks = vector("sinks", *sinks, "[heads]", heads_);
    if (sinks && p_.scale < 1e-12) fail("scale is ", p_.scale, ", but with sinks it must be at least 1e-12");
  }

 private:
  ListedCache latents(const char* name, const View& view) const {
    if (view.element == kUint8) return fp8_latents(name, view);
    shape(name, view, "[pages, page size, dim]", {-1, -1, p_.dim});
    return {
        .keys = rows_of(name, with_axis(view, 2)), .page_size = int(view.shape[1]), .by_page = Divisor(view.shape[1])};
  }

  ListedCache fp8_latents(const char* name, const View& view) const {
    const int64_t codes = p_.dim - rotated_, row_bytes = codes + 2 * rotated_,
                  scale_bytes = round_up<int64_t>(codes / 64, 8);
    if (page_size_ < 1) fail(name, " is uint8, so it needs page_size and rotary_dim");
    if (q_.element == kFloat32) fail<TypeError>("q is float32, but ", name, " holds 16-bit values; cast it first");
    if (rotated_ < 0 || rotated_ % 8 || codes < 64 || codes % 64)
      fail("a key has ", p_.dim, " dimensions and rotary_dim is ", rotated_,
           ", but FP8 needs a multiple of 64, and a multiple of 8 that turn");
    if (view.on_gpu() && (codes > 512 || rotated_ > 64))
      fail("a key has ", codes, " codes and rotary_dim is ", rotated_, ", but a GPU takes at most 512 and 64");
    shape(name, view, "[pages, bytes]", {-1, -1});
    if (page_size_ > view.shape[1] / (row_bytes + scale_bytes))
      fail("page_size is ", page_size_, ", but a token takes ", row_bytes + scale_bytes, " bytes and ", name,
           " has shape ", view.shape);
    const bool is_aligned =
        (reinterpret_cast<uintptr_t>(view.data) | (view.shape[0] > 1 ? view.strides[0] : 0)) % 8 == 0;
    if ((view.size() && view.strides[1] != 1) || (view.on_gpu() && !is_aligned))
      fail(name, " has strides ", view.strides, ", but its pages must be contiguous, and on a GPU aligned to 8 bytes");
    return {.keys = {view.as<uint8_t>(), view.strides[0], row_bytes, 0},
            .page_size = int(page_size_),
            .by_page = Divisor(page_size_),
            .fp8_columns = int(codes),
            .scales_at = page_size_ * row_bytes};
  }

  int64_t page_size_, rotated_;
};

// (q, key cache, slots, and if any the value cache and the gate; has each of those two, scale) -> y
class Sparse : public Listed {
 public:
  explicit Sparse(Arguments a) : Listed("sparse_attention", a) {
    const View &keys = a.array(), &slots = a.array(), *values = a.optional(), *gate = a.optional();
    shape("key_cache", keys, "[pages, page size, kv_heads, dim]", {-1, -1, -1, p_.dim});
    p_.slotted = {
        .keys = rows_of("key_cache", keys), .page_size = int(keys.shape[1]), .by_page = Divisor(keys.shape[1])};
    if (heads_ % keys.shape[2]) fail("q has ", heads_, " heads, but needs a multiple of the caches' ", keys.shape[2]);
    p_.kv_heads = keys.shape[2], p_.group = heads_ / p_.kv_heads, p_.value_dim = p_.dim, p_.has_values = values;
    if (values) {
      shape("value_cache", *values, "like key_cache", keys.shape);
      p_.slotted.values = rows_of("value_cache", *values);
    }
    values ? check_sizes(kMaxAttentionDim, kMaxAttentionDim) : check_sizes(kMaxMlaValueDim, kMaxMlaValueDim);
    read_slots("slots", slots, keys.shape[0] * keys.shape[1]);
    if (gate)
      same_dtype("gate", *gate, "q", q_), shape("gate", *gate, "like q", q_.shape), p_.gate = rows("gate", *gate);
    p_.scale = scale_from(a.integer(), p_.dim);
  }
};

const Declaration declarations[] = {declare<Mla>("mla_attention", 1), declare<Sparse>("sparse_attention", 1)};

}  // namespace
}  // namespace nybble
