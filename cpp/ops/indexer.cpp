// The indexer of sparse attention.
#include "ops/matrices.h"

namespace nybble {
namespace {

// (q, key cache, page table, lengths, offsets and weights if any;
//  k or 0 for all, ratio, page size or 0, what is selected, has each of those two) -> slots
struct SelectKeys : Checks {
  SelectKeysParams p = {};

  explicit SelectKeys(Arguments a) : Checks("select_keys") {
    const View &q = a.array(), &keys = a.array(), &table = a.array(), &lengths = a.array();
    const int64_t k = a.integer(), ratio = a.integer(), given_size = a.integer();
    p.selected = a.choice(SlotsOf::kTokensAndTail);
    shape("q", q, "[tokens, heads, dim]", {-1, -1, -1}), activation_dtype("q", q), count_rows(q);
    p.q = rows("q", q), p.tokens = q.shape[0], p.heads = q.shape[1], p.dim = q.shape[2];
    shape("key_cache", keys, "[pages, rows, dim]", {-1, -1, k ? p.dim : -1});
    shape("page_table", table, "[requests, pages]", {-1, -1});
    const int64_t page_size = given_size ? given_size : keys.shape[1] * ratio;
    if (k < 0 || ratio < 1 || page_size < 1 || page_size > keys.shape[1] * ratio)
      fail("key_cache has shape ", keys.shape, ", but needs a row for every ", ratio, " of a page's ", page_size,
           " tokens");
    const int64_t longest = table.shape[1] * page_size, groups = k ? k : longest / ratio;
    const int64_t columns = p.selected == SlotsOf::kGroups   ? groups
                            : p.selected == SlotsOf::kTokens ? groups * ratio
                                                             : (groups + 1) * ratio - 1;
    if (std::max({longest, columns, keys.shape[0] * std::max(page_size, keys.shape[1]) / 2}) >= 1 << 30)
      fail("a request and a result must have fewer than 2^30 tokens, and the cache fewer than 2^31");
    p.k = groups, p.columns = columns, p.ratio = ratio, p.page_size = page_size, p.page_rows = keys.shape[1];
    p.pages = indices("page_table", table, keys.shape[0]), p.requests = table.shape[0];
    p.lengths = index_list("lengths", lengths, "[requests]", p.requests, longest);
    if (k) read_keys(keys, q);
    if (const View* offsets = a.optional()) {
      p.offsets = index_list("offsets", *offsets, "[requests + 1]", p.requests + 1, p.tokens);
    } else if (p.requests ? p.tokens % p.requests : p.tokens) {
      fail("q has ", p.tokens, " tokens, which ", p.requests, " requests cannot share equally; pass offsets");
    }
    if (const View* weights = a.optional())
      shape("weights", *weights, "[tokens, heads]", {p.tokens, p.heads}), p.weights = floats("weights", *weights);
  }

  void read_keys(const View& keys, const View& q) {
    same_dtype("key_cache", keys, "q", q);
    if (!p.heads || !p.dim) fail("q has shape ", q.shape, ", but needs at least one head and one dimension");
    p.keys = {keys.as<const uint16_t>(), keys.strides[0], keys.strides[1], 0};
    if (!q.on_gpu()) return;
    if (p.heads > kMaxIndexerHeads || p.dim > kMaxIndexerDim || p.dim % 8)
      fail("q has shape ", q.shape, ", but on a GPU needs at most ", kMaxIndexerHeads,
           " heads, of a multiple of 8 dimensions up to ", kMaxIndexerDim);
    int64_t all = reinterpret_cast<uintptr_t>(keys.data);
    for (int i = 0; i < 2; ++i) all |= keys.shape[i] > 1 ? 2 * keys.strides[i] : 0;
    if (keys.size() && (all % 16 || keys.strides[2] != 1))
      fail("key_cache has strides ", keys.strides,
           ", but on a GPU its rows must be contiguous, and aligned to 16 bytes");
  }

  std::vector<Result> plan() const {
    const int64_t scores = p.has_choice() ? int64_t{p.round_tokens()} * p.most_groups() : 0;
    return {{kInt32, {p.tokens, p.columns}}, {kUint8, {4 * scores}}};
  }

  void run(std::span<const View> results, Target target) {
    p.slots = results[0].as<int32_t>(), p.scores = results[1].as<uint32_t>();
    if (p.tokens && p.columns) tier(target).select_keys(p, target.stream);
  }
};

const Declaration declaration = declare<SelectKeys>("select_keys", 1);

}  // namespace
}  // namespace nybble
