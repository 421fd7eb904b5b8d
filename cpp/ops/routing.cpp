// The parts of a mixture of experts that have no weights.
#include "ops/matrices.h"

namespace nybble {
namespace {

// (logits, then if any bias, scales, and the table with the tokens; top_k, scoring, renormalize, has bias, has scales,
//  groups, top groups, has a table) -> ids, weights
struct Route : Checks {
  enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };
  RouteParams p = {};

  explicit Route(Arguments a) : Checks("route") {
    const View& logits = a.array();
    const int64_t top_k = a.integer();
    shape("logits", logits, "[tokens, experts]", {-1, -1});
    p.logits = floats("logits", logits), p.tokens = logits.shape[0], p.experts = logits.shape[1];
    if (top_k < 1 || top_k > p.experts)
      fail("top_k is ", top_k, ", but must be from 1 to ", p.experts, ", the experts");
    const Scoring scoring = a.choice(Scoring::kSqrtSoftplus);
    p.sigmoid = scoring == Scoring::kSigmoid, p.sqrt_softplus = scoring == Scoring::kSqrtSoftplus;
    p.top_k = top_k, p.renormalize = a.integer();
    if (a.integer()) p.bias = vector("bias", a.array(), "[experts]", p.experts);
    if (a.integer()) p.scales = vector("scales", a.array(), "[experts]", p.experts);
    const int64_t groups = a.integer(), top_groups = a.integer();
    if (groups < 1 || p.experts % groups || (groups > 1 && p.experts < 2 * groups))
      fail("groups is ", groups, ", but must divide the ", p.experts, " experts into groups of two or more");
    if (top_groups < 1 || top_groups > groups || top_groups * (p.experts / groups) < top_k)
      fail("top_groups is ", top_groups, ", but must be at most ", groups, ", and hold ", top_k, " experts");
    p.groups = groups, p.top_groups = top_groups;
    if (const View* table = a.optional()) {
      shape("table", *table, "[vocabulary, top_k]", {-1, top_k});
      p.table = indices("table", *table, p.experts);
      p.hashed = index_list("tokens", a.array(), "[tokens]", p.tokens, table->shape[0]);
      if (!table->shape[0]) fail("table has shape ", table->shape, ", but must not be empty");
    }
  }

  std::vector<Result> plan() const { return {{kInt32, {p.tokens, p.top_k}}, {kFloat32, {p.tokens, p.top_k}}}; }

  void run(std::span<const View> results, Target target) {
    if (p.top_k > kMaxTopK) fail("top_k is ", p.top_k, ", but on a GPU it must be at most ", kMaxTopK);
    if (p.groups > kMaxExpertGroups)
      fail("groups is ", p.groups, ", but on a GPU it must be at most ", kMaxExpertGroups);
    p.ids = results[0].as<int32_t>(), p.weights = results[1].as<float>();
    if (p.tokens) tier(target).route(p, target.stream);
  }
};

// (ids; experts) -> offsets, sources, positions
struct Sort : Checks {
  const View& ids;
  SortParams p = {};

  explicit Sort(Arguments a) : Checks("moe_sort"), ids(a.array()) {
    const int64_t experts = a.integer();
    shape("topk_ids", ids, "[tokens, top_k]", {-1, -1});
    if (experts < 1 || experts > 1 << 20) fail("experts is ", experts, ", but must be from 1 to 2^20");
    if (ids.size() >= 1 << 30) fail("topk_ids has ", ids.size(), " elements, but must have fewer than 2^30");
    p.ids = indices("topk_ids", ids, experts), p.routes = ids.size(), p.divisor = ids.shape[1];
  }

  std::vector<Result> plan() const { return {{kInt32, {p.ids.limit + 1}}, {kInt32, {p.routes}}, {kInt32, ids.shape}}; }

  void run(std::span<const View> results, Target target) {
    p.offsets = results[0].as<int32_t>(), p.sources = results[1].as<int32_t>(), p.positions = results[2].as<int32_t>();
    tier(target).moe_sort(p, target.stream);
  }
};

// (y, positions, weights; out dtype) -> out
struct Combine : Checks {
  CombineParams p = {};
  Result result;

  explicit Combine(Arguments a) : Checks("moe_combine") {
    const View &y = a.array(), &positions = a.array(), &weights = a.array();
    shape("y", y, "[rows, columns]", {-1, -1});
    shape("positions", positions, "[tokens, top_k]", {-1, -1});
    shape("topk_weights", weights, "[tokens, top_k]", positions.shape);
    p.y = floats("y", y), p.positions = indices("positions", positions, y.shape[0]);
    p.weights = floats("topk_weights", weights), p.tokens = positions.shape[0];
    result = {Element::of(a.choice(Dtype::kFloat32)), {p.tokens, y.shape[1]}, /*strided_rows=*/true};
  }

  std::vector<Result> plan() const { return {result}; }

  void run(std::span<const View> results, Target target) {
    p.out = destination_of(results[0]);
    if (results[0].size()) tier(target).moe_combine(p, target.stream);
  }
};

// (y, x, w if any, addend if any; whether there is a w) -> out
struct Gate : Checks {
  const View& y;
  GateParams p = {};

  explicit Gate(Arguments a) : Checks("sigmoid_gate"), y(a.array()) {
    const View& x = a.array();
    shape("y", y, "[tokens, columns]", {-1, -1});
    p.y = floats("y", y), p.tokens = y.shape[0];
    if (a.integer()) {
      const View& w = a.array();
      shape("x", x, "[tokens, inputs]", {p.tokens, -1});
      p.x_columns = x.shape[1];
      shape("w", w, "[inputs] or [1, inputs]", w.shape.size() == 2 ? Shape{1, p.x_columns} : Shape{p.x_columns});
      p.w = floats("w", w), p.has_w = true;
    } else {
      shape("x", x, "without w the logits, [tokens] or [tokens, 1]",
            x.shape.size() == 2 ? Shape{p.tokens, 1} : Shape{p.tokens});
    }
    p.x = floats("x", x), p.x.row_stride = x.strides[0];
    if (a.has_more()) {
      const View& addend = a.array();
      shape("addend", addend, "that of y", y.shape);
      p.addend = floats("addend", addend);
    }
  }

  std::vector<Result> plan() const { return {{y.element, y.shape, /*strided_rows=*/true}}; }

  void run(std::span<const View> results, Target target) {
    p.out = destination_of(results[0]);
    if (y.size()) tier(target).sigmoid_gate(p, target.stream);
  }
};

const Declaration declarations[] = {declare<Route>("route", 2), declare<Sort>("moe_sort", 3),
                                    declare<Combine>("moe_combine", 1), declare<Gate>("sigmoid_gate", 1)};

}  // namespace
}  // namespace nybble
