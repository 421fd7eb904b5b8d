// Rows by their numbers, from an array or from a Weight.
#include "ops/matrices.h"
#include "ops/weight.h"

namespace nybble {
namespace {

// (ids, table; out dtype, scale) -> y
struct GatherRows : Checks {
  GatherParams p = {};
  Result y;

  explicit GatherRows(Arguments a) : Checks("gather_rows") {
    const View &ids = a.array(), &table = a.array();
    shape("table", table, "[rows, columns]", {-1, -1}), count_rows(table);
    p.table = floats("table", table), p.ids = index_list("ids", ids, "[tokens]", -1, table.shape[0]);
    p.rows = p.ids.columns;
    y = {Element::of(a.choice(Dtype::kFloat32)), {p.rows, table.shape[1]}, /*strided_rows=*/true};
    p.scale = a.real();
  }

  std::vector<Result> plan() const { return {y}; }

  void run(std::span<const View> results, Target target) {
    p.y = destination_of(results[0]);
    tier(target).gather_rows(p, target.stream);
  }
};

// (ids, weight; out dtype, scale, weight) -> y. The host runs the kernel's own code, and dequantizes only those rows.
struct GatherWeight : Checks {
  GatherWeightParams p = {};
  Result y;

  explicit GatherWeight(Arguments a) : Checks("gather_rows") {
    const View& ids = a.array();
    const Dtype dtype = a.choice(Dtype::kFloat32);
    p.scale = a.real();
    const WeightArgument w(a);
    if (w.shape.size() != 2) fail("the weight has shape ", w.shape, ", but must be one matrix, [rows, columns]");
    p.table = {w.view, w.order, w.shape[1]}, p.ids = index_list("ids", ids, "[tokens]", -1, w.shape[0]);
    y = {Element::of(dtype), {p.ids.columns, w.shape[1]}, /*strided_rows=*/true};
  }

  std::vector<Result> plan() const { return {y}; }

  void run(std::span<const View> results, Target target) {
    p.y = destination_of(results[0]);
    if (target.tier) return target.tier->gather_weight_rows(p, target.stream);
    visit_layout(p.table.w.layout, [&]<class L>(L) { run_on_host(GatherWeightRows<L>{p}); });
  }
};

const Declaration declarations[] = {declare<GatherRows>("gather_rows", 1),
                                    declare<GatherWeight>("gather_weight_rows", 1)};

}  // namespace
}  // namespace nybble
