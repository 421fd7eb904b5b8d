// GEMMs with stacks of experts.
#include "moe/scratch.h"
#include "ops/packed.h"
#include "ops/weight.h"

namespace nybble {
namespace {

enum class RowOrder { kGateUp, kUpGate, kInterleaved, kInterleavedTiles };

using Weights = std::span<const WeightArgument>;

std::vector<WeightArgument> read_stacks(const Checks& checks, Arguments& a) {
  std::vector<WeightArgument> weights;
  do {
    if (const Shape& shape = weights.emplace_back(a, /*may_be_plain=*/true).shape; shape.size() != 3 || !shape[0])
      checks.fail("a weight has shape ", shape, ", but must be a stack of experts, [E, N, K]");
  } while (a.has_more());
  return weights;
}

Stack stack_of(const WeightArgument& w) {
  const WeightView& v = w.view;
  return {v.layout,
          v.data,
          v.factors,
          int(v.matrices),
          int(v.rows),
          int(v.blocks),
          1,
          int(v.tiles()),
          w.has_order ? int(w.stored_columns) : 0,
          w.order};
}

Projection gated(const Checks& checks, Weights weights, RowOrder order, float limit) {
  const Stack w = stack_of(weights[0]);
  if (weights.size() > 1) {
    if (weights.size() > 2 || weights[0].shape != weights[1].shape)
      checks.fail("gate has shape ", weights[0].shape, " and up ", weights[1].shape, ", but they must be two alike");
    if (order != RowOrder::kGateUp) checks.fail("a (gate, up) pair has no order; leave it out");
    const Stack up = stack_of(weights[1]);
    const bool are_twins = w.layout == up.layout && !w.ordered_columns && !up.ordered_columns;
    return {w, up, are_twins ? Pairing::kTwins : Pairing::kApart, limit};
  }
  if (w.rows % 2) checks.fail("the gated weight has shape ", weights[0].shape, ", but needs an even number of rows");
  if (order == RowOrder::kInterleaved) return {w, {}, Pairing::kAdjacent, limit};
  if (order == RowOrder::kInterleavedTiles) {
    if (w.rows % (2 * kTileRows))
      checks.fail("the gated weight has shape ", weights[0].shape, ", but this order needs a multiple of 16 rows");
    Stack gate = w;
    gate.rows /= 2, gate.tile_step = 2;
    return {gate, gate.from_tile(1), Pairing::kTwins, limit};
  }
  const bool gate_first = order == RowOrder::kGateUp;
  if (w.rows / 2 % kTileRows) return {w, {}, gate_first ? Pairing::kGateFirst : Pairing::kUpFirst, limit};
  Stack first = w;
  first.rows /= 2;
  const Stack second = first.from_tile(first.tiles());
  return {gate_first ? first : second, gate_first ? second : first, Pairing::kTwins, limit};
}

// The same rows for a pass of `glu`, which gets the length of their runs.
Projection unfused(const Checks& checks, Weights weights, RowOrder order, float limit, int& run) {
  const Projection p = gated(checks, weights, order, limit);
  if (weights.size() > 1) return {p.w, p.up, Pairing::kApart, limit};
  run = order == RowOrder::kInterleaved ? 1 : order == RowOrder::kInterleavedTiles ? kTileRows : 0;
  return {stack_of(weights[0]), {}, order == RowOrder::kUpGate ? Pairing::kUpFirst : Pairing::kGateFirst, limit};
}

// (x, offsets, gather if any, weights...; out dtype, swiglu, order, limit, has gather, weights...) -> y
struct GroupedLinear : Checks {
  GroupedLinearParams p = {};
  Dtype y_dtype;

  explicit GroupedLinear(Arguments a) : Checks("grouped_linear"), y_dtype(a.choice(Dtype::kFloat32)) {
    const View &x = a.array(), &offsets = a.array();
    const bool swiglu = a.integer();
    const RowOrder order = a.choice(RowOrder::kInterleavedTiles);
    const float limit = a.real();
    const View* gather = a.optional();
    const auto weights = read_stacks(*this, a);
    if (!swiglu && weights.size() > 1) fail("a (gate, up) pair needs activation='swiglu'");
    p.projection = swiglu ? gated(*this, weights, order, limit) : Projection{stack_of(weights[0])};

    shape("x", x, "[tokens, inputs]", {-1, weights[0].shape[2]});
    shape("offsets", offsets, "[experts + 1]", {weights[0].shape[0] + 1});
    if (gather) shape("gather", *gather, "[rows]", {-1});
    p.x = activations("x", x), p.x_rows = x.shape[0], p.x_columns = x.shape[1];
    p.assignment = {.rows = int(gather ? gather->size() : p.x_rows),
                    .offsets = int32s("offsets", offsets),
                    .sources = gather ? int32s("gather", *gather) : nullptr};
  }

  std::vector<Result> plan() const {
    return {{Element::of(y_dtype), {p.assignment.rows, p.projection.outputs()}, /*strided_rows=*/true},
            {kUint8, {ProjectionScratch(p).bytes}}};
  }

  void run(std::span<const View> results, Target target) {
    p.y = destination_of(results[0]), p.scratch = results[1].as<uint8_t>();
    if (p.assignment.rows) tier(target).grouped_linear(p, target.stream);
  }
};

// (x or its codes, ids, weights, then if any x's packed scales, x's scale, h's scale, three biases and an addend, then
//  the weights; out dtype, order, limit, input format, packing, has x's scale, has h's scale, fp8 experts, path, chunk,
//  activation, has biases, has an addend, weights...)
struct Moe : Checks {
  MoeParams p = {};
  Dtype y_dtype;

  explicit Moe(Arguments a) : Checks("moe"), y_dtype(a.choice(Dtype::kFloat32)) {
    const View &x = a.array(), &ids = a.array(), &weights = a.array();
    const RowOrder order = a.choice(RowOrder::kInterleavedTiles);
    const float limit = a.real();
    p.rounding = a.choice(Rounding::kQ8_1);
    const Packing packing = a.choice(Packing::kTiles);
    const View* packed_scales = packing != Packing::kNone ? &a.array() : nullptr;
    const View* x_scales = a.optional();
    const View* h_scales = a.optional();
    p.fp8_experts = a.integer(), p.path = a.choice(MoePath::kSorted), p.chunk = greatest<int>(a.integer(), 0);
    p.glu.activation = a.choice(Glu::kSwigluOai);
    const View* biases[3] = {a.optional()};
    if (biases[0]) biases[1] = &a.array(), biases[2] = &a.array();
    const View* addend = a.optional();

    const auto stacks = read_stacks(*this, a);
    if (stacks.size() < 2) fail("it needs a gated weight and a down weight");
    const Weights first = Weights(stacks).first(stacks.size() - 1);
    const bool may_fuse = p.glu.activation == Glu::kSwiglu && !biases[0];
    p.gate_up = may_fuse ? gated(*this, first, order, limit) : unfused(*this, first, order, limit, p.glu.run);
    p.down = stack_of(stacks.back());
    const int64_t experts = stacks[0].shape[0], hidden = stacks[0].shape[2];
    if (const Shape fitting = {experts, hidden, p.gate_up.outputs()}; stacks.back().shape != fitting)
      fail("down has shape ", stacks.back().shape, ", but gate_up of shape ", stacks[0].shape, " needs ", fitting);

    if (packed_scales) {
      p.packed = read_packed(*this, p.rounding, packing, x, *packed_scales, hidden);
      if (x_scales) p.x_scales = read_scales(*this, "x.global_scale", *x_scales, x.shape[0], "one scale or [tokens]");
    } else {
      shape("x", x, "[tokens, hidden]", {-1, hidden});
      p.x = activations("x", x);
      if (x_scales) p.x_scales = read_scales(*this, "input_scales[0]", *x_scales, experts, "one scale or [experts]");
    }
    if (h_scales) p.h_scales = read_scales(*this, "input_scales[1]", *h_scales, experts, "one scale or [experts]");
    p.tokens = x.shape[0];
    shape("topk_ids", ids, "[tokens, top_k]", {p.tokens, -1});
    if (ids.shape[1] < 1 || (ids.on_gpu() && ids.shape[1] > kMaxTopK))
      fail("topk_ids has shape ", ids.shape, ", but top_k must be at least 1, and on a GPU at most ", kMaxTopK);
    shape("topk_weights", weights, "[tokens, top_k]", ids.shape);
    p.ids = indices("topk_ids", ids, experts), p.weights = floats("topk_weights", weights);
    if (addend) p.addend = matrix("addend", *addend, "[tokens, hidden]", {p.tokens, hidden});
    if (!biases[0]) return;
    p.glu.gate_bias = matrix("biases[0]", *biases[0], "[experts, width]", {experts, p.gate_up.outputs()});
    p.glu.up_bias = matrix("biases[1]", *biases[1], "[experts, width]", {experts, p.gate_up.outputs()});
    p.down_bias = matrix("biases[2]", *biases[2], "[experts, hidden]", {experts, hidden});
  }

  Strided matrix(const char* name, const View& view, const char* meaning, const Shape& sizes) const {
    shape(name, view, meaning, sizes);
    return floats(name, view);
  }

  std::vector<Result> plan() const {
    return {{Element::of(y_dtype), {p.tokens, p.down.rows}, /*strided_rows=*/true},
            {kUint8, {MoeScratch(p, MoeScratch::chunk(p)).bytes}}};
  }

  void run(std::span<const View> results, Target target) {
    p.y = destination_of(results[0]), p.scratch = results[1].as<uint8_t>();
    if (p.packed.format != Rounding::kNone) p.x.dtype = tier(target).native;
    if (p.tokens) tier(target).run_moe(p, target.stream);
  }
};

const Declaration declarations[] = {declare<GroupedLinear>("grouped_linear", 1), declare<Moe>("moe", 1)};

}  // namespace
}  // namespace nybble
