// Ranking and drawing tokens.
#include "ops/product.h"

namespace nybble {
namespace {

struct Ranks : Checks {
  TopKParams top = {};

  using Checks::Checks;

  void set_k(const char* name, int64_t k) {
    if (k < 1 || k > kMaxRanked) fail(name, " is ", k, ", but must be from 1 to ", kMaxRanked);
    top.k = k;
  }

  // [rows, count], or the same for all rows.
  Indices ids_for(const char* name, const View& ids, int64_t count) const {
    shape(name, ids, "[rows, candidates] or [candidates]",
          ids.shape.size() == 1 ? Shape{count} : Shape{top.rows, count});
    return indices(name, ids, INT32_MAX);
  }

  Candidates read(const char* name, const View& values) {
    shape(name, values, "[rows, candidates]", {-1, -1});
    top.rows = values.shape[0];
    return {floats(name, values), int(values.shape[1])};
  }

  Result each(Element element) const { return {element, {top.rows, top.k}}; }
};

// (values, ids if any; k) -> values, ids
struct TopK : Ranks {
  explicit TopK(Arguments a) : Ranks("topk") {
    top.candidates = read("values", a.array()), set_k("k", a.integer());
    if (a.has_more()) top.candidates.ids = ids_for("ids", a.array(), top.candidates.count);
  }

  std::vector<Result> plan() const { return {each(kFloat32), each(kInt32), {kUint8, {top.scratch_bytes()}}}; }

  void run(std::span<const View> results, Target target) {
    top.best = {results[0].as<float>(), results[1].as<int32_t>()}, top.scratch = results[2].as<uint8_t>();
    if (top.rows) tier(target).top_k(top, target.stream);
  }
};

struct OverHead : Ranks {
  IndexedParams p = {};
  Arena arena;
  std::optional<FittedInput> input;
  const void* x_data;

  using Ranks::Ranks;

  void read_head(const View& x, int64_t first_id, const WeightArgument& w) {
    if (w.shape.size() != 2) fail("the weight has shape ", w.shape, ", but must be one matrix, [vocabulary, hidden]");
    shape("x", x, "[tokens, hidden]", {-1, w.shape[1]});
    if (first_id < 0 || first_id + w.shape[0] > INT32_MAX)
      fail("first_id is ", first_id, ", but ids must be from 0 to 2^31 - 2");
    p.w = w.view, p.rows = w.shape[0], p.first_id = first_id, top.rows = p.tokens = x.shape[0], x_data = x.data;
    input.emplace(activations("x", x), p.tokens, w, arena);
  }

  LinearParams fit(uint8_t* scratch, Target target) {
    tier(target);
    const LinearParams product = input->product(scratch, target, x_data);
    p.x = {product.x, product.x_dtype, product.x_stride / 2, 1}, p.columns = product.x_pieces * 64;
    return product;
  }
};

// (x, ids, weight; first id, weight) -> y
struct Indexed : OverHead {
  explicit Indexed(Arguments a) : OverHead("indexed_logits") {
    const View &x = a.array(), &ids = a.array();
    const int64_t first_id = a.integer();
    read_head(x, first_id, WeightArgument(a));
    p.ids = ids_for("ids", ids, -1);
  }

  std::vector<Result> plan() const {
    return {{kFloat32, {p.tokens, p.ids.columns}, /*strided_rows=*/true}, {kUint8, {arena.bytes}}};
  }

  void run(std::span<const View> results, Target target) {
    if (!results[0].size()) return;
    fit(results[1].as<uint8_t>(), target), p.y = destination_of(results[0]);
    target.tier->indexed_logits(p, target.stream);
  }
};

// (x, weight; k, vocabulary, first id, weight) -> values, ids
//
// The best k logits lie in the k groups of rows with the best peaks. Groups are as small as one block can still rank
// quickly.
struct HeadTopK : OverHead {
  TopKParams of_groups, of_rows;
  int64_t peaks_at, groups_at, finalists_at, ranking_at;

  explicit HeadTopK(Arguments a) : OverHead("head_topk") {
    const View& x = a.array();
    set_k("k", a.integer());
    const int64_t vocabulary = a.integer(), first_id = a.integer();
    read_head(x, first_id, WeightArgument(a));
    if (vocabulary < 1 || vocabulary > p.rows)
      fail("vocab_size is ", vocabulary, ", but must be from 1 to the weight's ", p.rows, " rows");
    p.rows = vocabulary;
    for (p.group_rows = kTileRows; p.group_rows < 64 && p.rows > p.group_rows * kRankedChunk / 2;) p.group_rows *= 2;

    of_groups = of_rows = top;
    of_groups.candidates.count = ceil_div(p.rows, p.group_rows), of_groups.k = least(top.k, of_groups.candidates.count);
    of_rows.candidates.count = of_groups.k * p.group_rows;
    peaks_at = arena.take(int64_t{4} * p.tokens * of_groups.candidates.count),
    groups_at = arena.take(int64_t{8} * p.tokens * top.k);
    finalists_at = arena.take(int64_t{8} * p.tokens * of_rows.candidates.count);
    ranking_at = arena.take(greatest(of_groups.scratch_bytes(), of_rows.scratch_bytes()));
  }

  std::vector<Result> plan() const { return {each(kFloat32), each(kInt32), {kUint8, {arena.bytes}}}; }

  void run(std::span<const View> results, Target target) {
    if (!p.tokens) return;
    uint8_t* scratch = results[2].as<uint8_t>();
    const int groups = of_groups.candidates.count, k = of_groups.k, finalists = of_rows.candidates.count;
    auto lists = [&](int64_t at, int64_t count) -> Ranking {
      return {reinterpret_cast<float*>(scratch + at), reinterpret_cast<int32_t*>(scratch + at) + p.tokens * count};
    };
    LinearParams product = fit(scratch, target);
    product.outputs = p.rows, product.peak_rows = p.group_rows;
    product.y = scratch + peaks_at, product.y_dtype = Dtype::kFloat32, product.y_stride = groups;
    target.tier->run_linear(product, target.stream);

    of_groups.candidates.values = {product.y, Dtype::kFloat32, groups, 1};
    of_groups.best = lists(groups_at, k), of_groups.scratch = of_rows.scratch = scratch + ranking_at;
    target.tier->top_k(of_groups, target.stream);

    const Ranking exact = lists(finalists_at, finalists);
    p.ids = {of_groups.best.ids, false, k, 1, k}, p.group_ids = exact.ids;
    p.y = {exact.values, Dtype::kFloat32, 4 * finalists, finalists};
    target.tier->indexed_logits(p, target.stream);

    of_rows.candidates = {strided(p.y), finalists, {exact.ids, false, finalists, 1, finalists, INT32_MAX}};
    of_rows.best = {results[0].as<float>(), results[1].as<int32_t>()};
    target.tier->top_k(of_rows, target.stream);
  }
};

// (logits, then if any ids, top p, temperature, noise, noise index and positions; top k, has ids, top p or -1,
// temperature or -1, has noise, has noise index, the seed's halves) -> tokens, ids, probabilities
struct Sample : Ranks {
  SampleParams p = {};

  explicit Sample(Arguments a) : Ranks("sample") {
    top.candidates = read("logits", a.array()), set_k("top_k", a.integer()), top.nan_first = true;
    if (const View* ids = a.optional()) top.candidates.ids = ids_for("ids", *ids, top.candidates.count);
    auto setting = [&](const char* name, Strided& each, float& fixed) {
      const int64_t bits = a.integer();
      bits < 0 ? void(each = vector(name, a.array(), "a number or [rows]", top.rows))
               : void(fixed = bit_cast<float>(uint32_t(bits)));
    };
    setting("top_p", p.top_p, p.fixed_top_p), setting("temperature", p.temperature, p.fixed_temperature);
    const View *noise = a.optional(), *index = a.optional();
    if (noise) {
      shape("noise", *noise, "[rows, columns] or [columns]",
            noise->shape.size() == 1 ? Shape{-1} : Shape{top.rows, -1});
      p.noise = floats("noise", *noise), p.noise_columns = noise->shape.back(), p.has_noise = true;
    } else {
      p.positions = index_list("positions", a.array(), "[rows]", top.rows, 0);
    }
    if (index) p.noise_index = ids_for("noise_index", *index, top.candidates.count);
    p.seed = a.integer(), p.seed |= uint64_t(a.integer()) << 32, p.rows = top.rows, p.k = top.k;
  }

  int64_t place_bytes() const { return int64_t{4} * top.rows * top.k; }

  std::vector<Result> plan() const {
    return {{kInt32, {top.rows}}, each(kInt32), each(kFloat32), {kUint8, {place_bytes() + top.scratch_bytes()}}};
  }

  void run(std::span<const View> results, Target target) {
    if (!top.rows) return;
    p.ranked = top.best = {results[2].as<float>(), results[1].as<int32_t>(), results[3].as<int32_t>()};
    p.tokens = results[0].as<int32_t>(), top.scratch = results[3].as<uint8_t>() + place_bytes();
    tier(target).top_k(top, target.stream), target.tier->sample(p, target.stream);
  }
};

// (mask, observed, candidates if any, tail; first id) -> rows
struct DraftUpdate : Checks {
  TailParams p = {};

  explicit DraftUpdate(Arguments a) : Checks("DraftVocabulary.update") {
    const View& mask = a.array();
    p.first_id = a.integer(), p.observed = index_list("observed", a.array(), "a list", -1, 0);
    const View* tail = &a.array();
    if (a.has_more()) p.candidates = index_list("candidates", *tail, "a list", -1, 0), tail = &a.array();
    if (mask.element != kUint8 || mask.shape.size() != 1 || !mask.is_contiguous())
      fail("the mask must be contiguous uint8");
    shape("tail", *tail, "a list", {-1});
    if (tail->size() > kMaxTail) fail("tail has shape ", tail->shape, ", but at most ", kMaxTail, " places");
    p.base_mask = mask.as<uint8_t>(), p.vocabulary = mask.size(), p.size = tail->size(),
    p.tail = const_cast<int32_t*>(int32s("tail", *tail));
  }

  std::vector<Result> plan() const { return {{kInt32, {p.size}}}; }

  void run(std::span<const View> results, Target target) {
    p.rows = results[0].as<int32_t>();
    if (p.size) tier(target).update_tail(p, target.stream);
  }
};

// (the base's best values and their indices, the base's ids, the tail's logits, the tail) -> values, ids, noise index
struct DraftMerge : Ranks {
  explicit DraftMerge(Arguments a) : Ranks("DraftVocabulary.topk") {
    const View &values = a.array(), &places = a.array(), &base = a.array(), &logits = a.array(), &tail = a.array();
    top.candidates = read("values", values), set_k("k", top.candidates.count);
    top.candidates.map = index_list("base_ids", base, "a list", -1, INT32_MAX);
    top.candidates.ids = ids_for("indices", places, top.k), top.candidates.ids.limit = base.size();
    shape("the tail's logits", logits, "[rows, tail]", {top.rows, -1});
    top.more = read("the tail's logits", logits), top.more.first_place = base.size();
    top.more.ids = ids_for("tail", tail, top.more.count);
    if (top.more.count > kMaxTail) fail("tail has shape ", tail.shape, ", but at most ", kMaxTail, " places");
  }

  std::vector<Result> plan() const { return {each(kFloat32), each(kInt32), each(kInt32)}; }

  void run(std::span<const View> results, Target target) {
    top.best = {results[0].as<float>(), results[1].as<int32_t>(), results[2].as<int32_t>()};
    if (top.rows) tier(target).top_k(top, target.stream);
  }
};

const Declaration declarations[] = {
    declare<TopK>("topk", 2),     declare<Indexed>("indexed_logits", 1),      declare<HeadTopK>("head_topk", 2),
    declare<Sample>("sample", 3), declare<DraftUpdate>("draft_update", 1, 1), declare<DraftMerge>("draft_merge", 3)};

}  // namespace
}  // namespace nybble
