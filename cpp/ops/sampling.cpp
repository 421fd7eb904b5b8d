// Ranking and drawing tokens.
#include "ops/gemm.h"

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

  void read_sizes(const View& x, int64_t first_id, const Shape& head) {
    if (head.size() != 2) fail("the weight has shape ", head, ", but must be one matrix, [vocabulary, hidden]");
    shape("x", x, "[tokens, hidden]", {-1, head[1]});
    if (first_id < 0 || first_id + head[0] > INT32_MAX)
      fail("first_id is ", first_id, ", but ids must be from 0 to 2^31 - 2");
    p.rows = head[0], p.first_id = first_id, top.rows = p.tokens = x.shape[0];
  }

  void read_head(const View& x, int64_t first_id, const WeightArgument& w) {
    read_sizes(x, first_id, w.shape);
    p.w = w.view, x_data = x.data;
    input.emplace(activations("x", x), p.tokens, w, arena);
  }

  LinearParams fit(uint8_t* scratch, Target target) {
    tier(target);
    const LinearParams gemm = input->gemm(scratch, target, x_data);
    p.x = {gemm.x, gemm.x_dtype, gemm.x_stride / 2, 1}, p.columns = gemm.x_pieces * 64;
    return gemm;
  }
};

// (x, ids, an array or a weight; first id, whether it is an array, any weight) -> y
struct Indexed : OverHead {
  explicit Indexed(Arguments a) : OverHead("indexed_logits") {
    const View &x = a.array(), &ids = a.array();
    const int64_t first_id = a.integer();
    if (const View* matrix = a.optional()) {
      read_sizes(x, first_id, matrix->shape);
      if (matrix->shape[1] < 1) fail("w has no columns");
      p.x = activations("x", x), p.matrix = floats("w", *matrix), p.columns = x.shape[1];
    } else {
      read_head(x, first_id, WeightArgument(a));
    }
    p.ids = ids_for("ids", ids, -1);
  }

  std::vector<Result> plan() const {
    return {{kFloat32, {p.tokens, p.ids.columns}, /*strided_rows=*/true}, {kUint8, {arena.bytes}}};
  }

  void run(std::span<const View> results, Target target) {
    if (!results[0].size()) return;
    if (input) fit(results[1].as<uint8_t>(), target);
    p.y = destination_of(results[0]);
    tier(target).indexed_logits(p, target.stream);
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
    LinearParams gemm = fit(scratch, target);
    gemm.outputs = p.rows, gemm.peak_rows = p.group_rows;
    gemm.y = scratch + peaks_at, gemm.y_dtype = Dtype::kFloat32, gemm.y_stride = groups;
    target.tier->run_linear(gemm, target.stream);

    of_groups.candidates.values = {gemm.y, Dtype::kFloat32, groups, 1};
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

// (logits, and then the arrays that Python's `sample_arguments` lists) -> tokens, ids, probabilities, and with
// kLogprobs the ids and their log-probabilities
//
// With a number for top_k the draw is from a ranked shortlist. Otherwise it is from all logits, and the ranking has no
// columns.
template <bool kLogprobs>
struct Sample : Ranks {
  SampleParams p = {};
  AdjustParams adjust = {};
  Indices each_top_k = {};
  TopKParams likeliest;
  bool adjusts;
  Arena arena;
  int64_t adjusted_at, places_at, likeliest_at, ranking_at;

  explicit Sample(Arguments a) : Ranks("sample") {
    top.candidates = read("logits", a.array()), likeliest = top, top.nan_first = true;
    if (const int64_t k = a.integer()) set_k("top_k", k);
    if (const View* ks = a.optional()) each_top_k = index_list("top_k", *ks, "a number or [rows]", top.rows, 0);
    if (const View* ids = a.optional()) top.candidates.ids = ids_for("ids", *ids, top.candidates.count);
    p.options.top_p = per_row("top_p", a), p.options.temperature = per_row("temperature", a);
    p.options.min_p = per_row("min_p", a);
    read_noise(a), read_adjustments(a);
    likeliest.k = a.integer();
    if (likeliest.k < 0 || likeliest.k > kMaxRanked) fail("logprobs must be from 0 to ", kMaxRanked);

    adjusted_at = arena.take(adjusts ? int64_t{4} * top.rows * top.candidates.count : 0);
    places_at = arena.take(int64_t{4} * top.rows * top.k);
    likeliest_at = arena.take(int64_t{8} * top.rows * likeliest.k);
    ranking_at = arena.take(greatest(top.scratch_bytes(), likeliest.scratch_bytes()));
  }

  // An integer holds a float's bits, or is negative for an array.
  PerRow per_row(const char* name, Arguments& a) const {
    if (const int64_t bits = a.integer(); bits >= 0) return {.fixed = bit_cast<float>(uint32_t(bits))};
    return {vector(name, a.array(), "a number or [rows]", top.rows)};
  }

  Strided per_logit(const char* name, const View& view, int64_t columns) const {
    shape(name, view, "[rows, columns] or [columns]",
          view.shape.size() == 1 ? Shape{columns} : Shape{top.rows, columns});
    return floats(name, view);
  }

  void read_noise(Arguments& a) {
    if (const View* noise = a.optional()) {
      p.noise = per_logit("noise", *noise, -1), p.noise_columns = noise->shape.back(), p.has_noise = true;
      if (!top.k) fail("noise needs a number for top_k");
    } else {
      p.options.positions = index_list("positions", a.array(), "[rows]", top.rows, 0);
    }
    if (const View* index = a.optional()) p.noise_index = ids_for("noise_index", *index, top.candidates.count);
    if (const View* seeds = a.optional())
      p.options.seeds = index_list("seed", *seeds, "a number or [rows]", top.rows, 0);
    p.options.seed = a.integer(), p.options.seed |= uint64_t(a.integer()) << 32;
  }

  void read_adjustments(Arguments& a) {
    const int count = top.candidates.count;
    const View *history = a.optional(), *prompt_lengths = a.optional(), *bias = a.optional(), *mask = a.optional();
    if (history) {
      shape("history", *history, "[rows, tokens]", {top.rows, -1});
      adjust.history = indices("history", *history, count);
    }
    if (prompt_lengths)
      adjust.prompt_lengths = index_list("prompt_lengths", *prompt_lengths, "[rows]", top.rows, INT32_MAX);
    if (bias) adjust.bias = per_logit("bias", *bias, count);
    if (mask) {
      if (mask->element != kInt32) fail<TypeError>("mask is ", mask->element.name(), ", but must be int32");
      shape("mask", *mask, "[rows, a bit for each logit]", {top.rows, ceil_div(count, 32)});
      adjust.mask = indices("mask", *mask, 0);
    }
    adjust.repetition_penalty = per_row("repetition_penalty", a),
    adjust.presence_penalty = per_row("presence_penalty", a);
    adjust.frequency_penalty = per_row("frequency_penalty", a);
    adjusts = history || bias || mask;
  }

  std::vector<Result> plan() const {
    std::vector<Result> results = {{kInt32, {top.rows}}, each(kInt32), each(kFloat32)};
    if (kLogprobs)
      for (const Element element : {kInt32, kFloat32}) results.push_back({element, {top.rows, 1 + likeliest.k}});
    results.push_back({kUint8, {arena.bytes}});
    return results;
  }

  void run(std::span<const View> results, Target target) {
    if (!top.rows) return;
    const Tier& kernels = tier(target);
    uint8_t* scratch = results.back().as<uint8_t>();
    Candidates& c = top.candidates;
    p.tokens = results[0].as<int32_t>(), top.scratch = likeliest.scratch = scratch + ranking_at;
    if (adjusts) {
      adjust.logits = c.values, adjust.rows = top.rows, adjust.count = c.count;
      adjust.adjusted = reinterpret_cast<float*>(scratch + adjusted_at);
      kernels.adjust_logits(adjust, target.stream);
      c.values = {adjust.adjusted, Dtype::kFloat32, c.count, 1};
    }
    if (top.k) {
      top.best = {results[2].as<float>(), results[1].as<int32_t>(), reinterpret_cast<int32_t*>(scratch + places_at)};
      p.ranked = top.best, p.rows = top.rows, p.k = top.k;
      kernels.top_k(top, target.stream), kernels.sample(p, target.stream);
    } else {
      kernels.race({c.values, top.rows, c.count, each_top_k, p.options, p.tokens}, target.stream);
    }
    if (!kLogprobs) return;
    auto* values = reinterpret_cast<float*>(scratch + likeliest_at);
    likeliest.best = {values, reinterpret_cast<int32_t*>(values + int64_t{top.rows} * likeliest.k)};
    if (likeliest.k) kernels.top_k(likeliest, target.stream);
    kernels.logprobs({likeliest.candidates.values, top.rows, c.count, likeliest.k, p.tokens, likeliest.best.ids,
                      results[3].as<int32_t>(), results[4].as<float>()},
                     target.stream);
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

const Declaration declarations[] = {declare<TopK>("topk", 2),
                                    declare<Indexed>("indexed_logits", 1),
                                    declare<HeadTopK>("head_topk", 2),
                                    declare<Sample<false>>("sample", 3),
                                    declare<Sample<true>>("sample_logprobs", 5),
                                    declare<DraftUpdate>("draft_update", 1, 1),
                                    declare<DraftMerge>("draft_merge", 3)};

}  // namespace
}  // namespace nybble
