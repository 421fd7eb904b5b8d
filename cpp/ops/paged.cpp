// Paged caches.
#include <tuple>

#include "ops/pools.h"
#include "ops/sequences.h"

namespace nybble {
namespace {

struct OverHeads : Checks {
  const View& q;
  int tokens, heads, dim;

  OverHeads(const char* op, Arguments& a) : Checks(op), q(a.array()) {
    shape("q", q, "[tokens, heads, dim]", {-1, -1, -1});
    activation_dtype("q", q), count_rows(q);
    tokens = q.shape[0], heads = q.shape[1], dim = q.shape[2];
    if (!heads || !dim) fail("q has shape ", q.shape, ", but needs at least one head and one dimension");
  }

  Strided like_q(const char* name, const View& view, const char* meaning, const Shape& sizes) const {
    same_dtype(name, view, "q", q), shape(name, view, meaning, sizes);
    return rows(name, view);
  }

  Indices slots_of(const View& view, int64_t limit) const {
    const Indices slots = index_list("slots", view, "a list", -1, limit);
    if (slots.columns > tokens) fail("slots has shape ", view.shape, ", but there are only ", tokens, " tokens");
    return slots;
  }

  std::pair<Cache, Cache> caches(const View& keys, const View& values) const {
    same_dtype("key_cache", keys, "q", q),
        shape("key_cache", keys, "[pages, page size, kv_heads, dim]", {-1, -1, -1, dim});
    same_dtype("value_cache", values, "q", q), shape("value_cache", values, "like key_cache", keys.shape);
    if (!keys.shape[1] || !keys.shape[2]) fail("key_cache has shape ", keys.shape, ", but its pages must not be empty");
    for (const View* cache : {&keys, &values})
      if (dim > 1 && cache->size() && cache->strides[3] != 1)
        fail("a cache has strides ", cache->strides, ", but its last axis must be contiguous");
    if (q.on_gpu() && dim > kMaxPagedDim) fail("a head has ", dim, " dimensions, but on a GPU at most ", kMaxPagedDim);
    return {heads_of<uint16_t>(keys), heads_of<uint16_t>(values)};
  }
};

// (q, k, v, positions, rotary, slots, q's and k's weights if any, the caches;
//  eps, offset, has each weight, rotary scale, temperature, its period) -> q
struct Rotary : OverHeads {
  RotaryParams p = {};

  explicit Rotary(Arguments a) : OverHeads("qk_norm_rope_cache", a) {
    const View &k = a.array(), &v = a.array(), &positions = a.array(), &table = a.array(), &slots = a.array();
    p.eps = a.real(), p.offset = a.real();
    if (a.integer()) p.weights[0] = vector("q_weight", a.array(), "[dim]", dim);
    if (a.integer()) p.weights[1] = vector("k_weight", a.array(), "[dim]", dim);
    p.rotary_scale = a.real(), p.temperature = a.real();
    p.temperature_period = least<int64_t>(greatest<int64_t>(a.integer(), 1), INT32_MAX);
    const View &keys = a.array(), &values = a.array();
    std::tie(p.caches[0], p.caches[1]) = caches(keys, values);
    p.sources[0] = rows("q", q), p.sources[1] = like_q("k", k, "[tokens, kv_heads, dim]", {tokens, keys.shape[2], dim});
    p.sources[2] = like_q("v", v, "like k", k.shape);
    p.has_frequencies = table.shape.size() == 1;
    if (!p.has_frequencies) shape("rotary", table, "[positions, rotated dimensions] or [frequencies]", {-1, -1});
    const int64_t rotated = p.has_frequencies ? 2 * table.shape[0] : table.shape[1];
    if (rotated % 2 || rotated > dim)
      fail("rotary has shape ", table.shape, ", but needs an even number of columns, up to ", dim,
           ", or half as many frequencies");
    p.table = floats("rotary", table), p.rotated = rotated;
    p.positions =
        index_list("positions", positions, "[tokens]", tokens, p.has_frequencies ? INT32_MAX : table.shape[0]);
    p.slots = slots_of(slots, keys.shape[0] * keys.shape[1]);
    p.tokens = tokens, p.heads = heads, p.kv_heads = keys.shape[2], p.dim = dim, p.page_size = keys.shape[1];
  }

  std::vector<Result> plan() const { return {{q.element, q.shape, /*strided_rows=*/true}}; }

  void run(std::span<const View> results, Target target) {
    p.y = destination_of(results[0]);
    if (tokens) tier(target).rotate_and_cache(p, target.stream);
  }
};

// (q, the caches, page table, lengths, offsets, gate and sinks if any;
//  scale, has each of those three, window or 0, soft cap or 0) -> y
struct Paged : OverHeads {
  PagedParams p = {};
  const View *gate = nullptr, *offsets = nullptr;
  bool is_tiled;

  explicit Paged(Arguments a) : OverHeads("paged_attention", a) {
    const View &keys = a.array(), &values = a.array(), &table = a.array(), &lengths = a.array();
    std::tie(p.keys, p.values) = caches(keys, values);
    if (heads % keys.shape[2]) fail("q has ", heads, " heads, but needs a multiple of the caches' ", keys.shape[2]);
    for (const View* cache : {&keys, &values}) {
      int64_t all = reinterpret_cast<uintptr_t>(cache->data) | 2 * dim;
      for (int i = 0; i < 3; ++i) all |= cache->shape[i] > 1 ? 2 * cache->strides[i] : 0;
      if (q.on_gpu() && all % 16)
        fail("a cache has heads of ", dim, " and strides ", cache->strides,
             ", but on a GPU each head must be whole, aligned pieces of 16 bytes");
    }
    shape("page_table", table, "[requests, pages]", {-1, -1});
    p.q = rows("q", q), p.pages = indices("page_table", table, keys.shape[0]), p.requests = table.shape[0];
    p.lengths = index_list("lengths", lengths, "[requests]", p.requests, table.shape[1] * keys.shape[1]);
    p.scale = scale_from(a.integer(), dim);
    if ((offsets = a.optional())) {
      p.offsets = index_list("offsets", *offsets, "[requests + 1]", p.requests + 1, tokens);
    } else if (p.requests ? tokens % p.requests : tokens) {
      fail("q has ", tokens, " tokens, which ", p.requests, " requests cannot share equally; pass offsets");
    }
    if ((gate = a.optional())) p.gate = like_q("gate", *gate, "like q", q.shape);
    read_options(a);
    p.tokens = tokens, p.kv_heads = keys.shape[2], p.group = heads / p.kv_heads, p.dim = dim,
    p.page_size = keys.shape[1];
    is_tiled = p.has_long_queries() && dim <= kMaxAttentionDim && p.page_size % kPagedKeys == 0 && p.q.has_pairs(dim) &&
               (!gate || gate->strides[2] == 1) && fits_32_bits(p.keys) && fits_32_bits(p.values);
  }

  void read_options(Arguments& a) {
    const View* sinks = a.optional();
    if (sinks) p.options.sinks = vector("sinks", *sinks, "[heads]", heads);
    if (const int64_t window = a.integer(); window > 0) p.options.window = least<int64_t>(window, p.options.kNoWindow);
    if (const float cap = a.real(); cap && p.scale) p.options.tanh_scale = p.scale / cap, p.scale = cap;
    if (sinks && p.scale < 1e-12) fail("scale is ", p.scale, ", but with sinks it must be at least 1e-12");
  }

  static bool fits_32_bits(const Cache& cache) { return std::abs(cache.token_stride) < INT32_MAX / 2 / kPagedKeys; }

  std::vector<Result> plan() const {
    return {{q.element, q.shape, /*strided_rows=*/true}, {kUint8, {is_tiled ? 0 : p.partial_bytes(p.splits())}}};
  }

  void run(std::span<const View> results, Target target) {
    if (!tokens) return;
    if (is_tiled) return tier(target).attention(tiled(results[0]), target.stream);
    p.y = destination_of(results[0]), p.partials = results[1].as<float>();
    tier(target).paged_attention(p, target.stream);
  }

  AttentionParams tiled(const View& y) const {
    const Division by_request(*this, std::nullopt, tokens, offsets, nullptr, p.requests);
    auto queries = [&](const View& x) { return by_request(heads_of<const uint16_t>(with_axis(x, 0))); };
    auto pages = [](const Cache& c) {
      return Heads<const uint16_t>{c.data, c.sequence_stride, c.token_stride, c.head_stride};
    };
    return {.q = queries(q),
            .k = pages(p.keys),
            .v = pages(p.values),
            .gate = gate ? queries(*gate) : Heads<const uint16_t>{},
            .y = by_request(heads_of<uint16_t>(with_axis(y, 0))),
            .dtype = p.q.dtype,
            .sequences = by_request.sequences,
            .kv_heads = p.kv_heads,
            .group = p.group,
            .head_dim = dim,
            .scale = p.scale,
            .causal = true,
            .page_size = p.page_size,
            .by_page = Divisor(p.page_size),
            .page_table = p.pages,
            .lengths = p.lengths,
            .options = p.options};
  }
};

// (q, kv, positions, rotary, slots, kv's weight if any, cache;
//  page size or 0, heads or 0, has eps, eps, has the weight, kv's eps, rotary scale) -> q
struct Latent : OverHeads {
  LatentParams p = {};

  explicit Latent(Arguments a) : OverHeads("mla_cache_insert", a) {
    const View &kv = a.array(), &positions = a.array(), &table = a.array(), &slots = a.array();
    const int64_t page_size = a.integer(), padded = a.integer();
    p.q = rows("q", q), p.kv = like_q("kv", kv, "[tokens, dim]", {tokens, -1});
    p.query_dim = dim, p.dim = kv.shape[1], p.norms_queries = a.integer(), p.eps = a.real();
    if (const View* weight = a.optional()) {
      p.weight = vector("kv_weight", *weight, "a vector", -1), p.normed = weight->shape[0];
      if (!p.normed || p.normed % 8 || p.normed > p.dim)
        fail("kv_weight has shape ", weight->shape, ", but needs a multiple of 8, from 8 to kv's ", p.dim);
    }
    p.kv_eps = a.real(), p.rotary_scale = a.real();
    p.has_frequencies = table.shape.size() == 1;
    if (!p.has_frequencies) shape("rotary", table, "[positions, rotated dimensions] or [frequencies]", {-1, -1});
    p.table = floats("rotary", table);
    const int64_t rotated = p.has_frequencies ? 2 * table.shape[0] : table.shape[1];
    for (const int size : {p.query_dim, p.dim})
      if ((rotated | size) % 8 || rotated > size || size > kMaxLatentDim)
        fail("a head has ", size, " dimensions and rotary ", rotated, ", but needs at most ", kMaxLatentDim,
             ": a multiple of 8, as are those that turn");
    if (padded && (padded < heads || padded * tokens >= 1 << 30))
      fail("heads is ", padded, ", but must be at least q's ", heads);
    p.tokens = tokens, p.heads = heads, p.padded_heads = padded ? padded : heads, p.rotated = rotated;
    const View& cache = a.array();
    (p.is_fp8 = cache.element == kUint8) ? read_fp8(cache, page_size) : read_unquantized(cache, page_size);
    if (cache.size() && cache.strides.back() != 1)
      fail("cache has strides ", cache.strides, ", but its rows must be contiguous");
    p.cache = cache.as<uint8_t>();
    p.positions =
        index_list("positions", positions, "[tokens]", tokens, p.has_frequencies ? INT32_MAX : table.shape[0]);
    p.slots = slots_of(slots, cache.shape[0] * p.page_size);
  }

  void read_fp8(const View& cache, int64_t page_size) {
    if (q.element == kFloat32) fail<TypeError>("q is float32, but an FP8 cache holds 16-bit values; cast it first");
    if ((p.dim - p.rotated) % 64)
      fail("a head has ", p.dim, " dimensions and rotary ", p.rotated, ", but FP8 needs a multiple of 64 that stay");
    shape("cache", cache, "[pages, bytes]", {-1, -1});
    if (!page_size) fail("page_size is None, but a uint8 cache needs it");
    if (const int64_t each = greatest(p.data_bytes() + p.scale_bytes(), 1); page_size > cache.shape[1] / each)
      fail("page_size is ", page_size, ", but a token takes ", each, " bytes and cache has shape ", cache.shape);
    p.page_size = page_size, p.page_stride = cache.strides[0], p.row_stride = p.data_bytes();
  }

  void read_unquantized(const View& cache, int64_t page_size) {
    if (cache.element != q.element)
      fail<TypeError>("cache is ", cache.element.name(), ", but must be uint8, or ", q.element.name(), " like q");
    shape("cache", cache, "[pages, page size, dim]", {-1, page_size ? page_size : -1, p.dim});
    if (!cache.shape[1]) fail("cache has shape ", cache.shape, ", but its pages must not be empty");
    p.page_size = cache.shape[1], p.page_stride = 2 * cache.strides[0], p.row_stride = 2 * cache.strides[1];
  }

  std::vector<Result> plan() const { return {{q.element, {tokens, p.padded_heads, dim}, /*strided_rows=*/true}}; }

  void run(std::span<const View> results, Target target) {
    p.y = destination_of(results[0]);
    if (tokens) tier(target).cache_latents(p, target.stream);
  }
};

const Declaration declarations[] = {declare<Rotary>("qk_norm_rope_cache", 1, 2), declare<Paged>("paged_attention", 1),
                                    declare<Latent>("mla_cache_insert", 1, 1)};

}  // namespace
}  // namespace nybble
