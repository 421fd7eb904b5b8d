// Norms, activations and their quantization.
#include "ops/packed.h"

namespace nybble {
namespace {

// (x, then if any weight, gate and the residual; eps, offset, has weight, gate: none, silu or sigmoid, out dtype) -> y
template <bool kAdds>
struct Norm : Checks {
  const View& x;
  NormParams p = {};
  Dtype y_dtype;

  explicit Norm(Arguments a) : Checks("rms_norm"), x(a.array()) {
    p.x = rows("x", x), p.columns = x.shape.back(), p.rows = count_rows(x);
    p.eps = a.real(), p.offset = a.real();
    if (a.integer()) p.weight = vector("weight", a.array(), "[columns]", p.columns);
    if (const int64_t gate = a.integer()) p.gate = rows_like("gate", a.array(), x), p.sigmoid_gate = gate == 2;
    y_dtype = a.choice(Dtype::kFloat32);
    if (!kAdds) return;
    const View& residual = a.array();
    p.residual = rows_like("residual", residual, x), p.sum = updated_rows("residual", residual);
  }

  std::vector<Result> plan() const { return {{Element::of(y_dtype), x.shape, /*strided_rows=*/true}}; }

  void run(std::span<const View> results, Target target) {
    p.y = destination_of(results[0]);
    if (x.size()) tier(target).rms_norm(p, target.stream);
  }
};

// (x, weight and bias if any; eps, has each of those two, out dtype) -> y
struct LayerNorm : Checks {
  const View& x;
  LayerNormParams p = {};
  Dtype y_dtype;

  explicit LayerNorm(Arguments a) : Checks("layer_norm"), x(a.array()) {
    p.x = rows("x", x), p.columns = x.shape.back(), p.rows = count_rows(x), p.eps = a.real();
    if (a.integer()) p.weight = vector("weight", a.array(), "[columns]", p.columns);
    if (a.integer()) p.bias = vector("bias", a.array(), "[columns]", p.columns);
    y_dtype = a.choice(Dtype::kFloat32);
  }

  std::vector<Result> plan() const { return {{Element::of(y_dtype), x.shape, /*strided_rows=*/true}}; }

  void run(std::span<const View> results, Target target) {
    p.y = destination_of(results[0]);
    if (x.size()) tier(target).layer_norm(p, target.stream);
  }
};

// (if any x, its weight, the scale and y's weight, then the residual; eps, offset, has each of those four, out dtype)
// -> y
struct Sandwich : Checks {
  SandwichParams p = {};
  Result result;

  explicit Sandwich(Arguments a) : Checks("sandwich_norm") {
    p.eps = a.real(), p.offset = a.real();
    const View *x = a.optional(), *post_weight = a.optional(), *scale = a.optional(), *weight = a.optional();
    const View& residual = a.array();
    rows("residual", residual), p.residual = updated_rows("residual", residual);
    p.columns = residual.shape.back(), p.rows = count_rows(residual);
    if (x) shape("x", *x, "like the residual", residual.shape), p.x = rows("x", *x);
    if (post_weight) p.post_weight = vector("post_weight", *post_weight, "[columns]", p.columns);
    if (scale) p.scale = vector("scale", *scale, "one number", 1);
    if (weight) p.weight = vector("weight", *weight, "[columns]", p.columns);
    result = {Element::of(a.choice(Dtype::kFloat32)), residual.shape, /*strided_rows=*/true};
  }

  std::vector<Result> plan() const { return {result}; }

  void run(std::span<const View> results, Target target) {
    p.y = destination_of(results[0]);
    if (results[0].size()) tier(target).sandwich_norm(p, target.stream);
  }
};

// (x; cap) -> y
struct SoftCap : Checks {
  const View& x;
  SoftCapParams p = {};

  explicit SoftCap(Arguments a) : Checks("soft_cap"), x(a.array()) {
    p.x = rows("x", x), p.rows = count_rows(x), p.cap = a.real();
  }

  std::vector<Result> plan() const { return {{x.element, x.shape, /*strided_rows=*/true}}; }

  void run(std::span<const View> results, Target target) {
    p.y = destination_of(results[0]);
    if (x.size()) tier(target).soft_cap(p, target.stream);
  }
};

enum class Halves { kGateUp, kUpGate, kInterleaved, kApart, kNone };

// (x, then if any up, row weights and counts; halves, limit, has row weights, has counts)
struct Source : Checks {
  RowSource source = {};
  Shape leading;
  int row_count;

  Source(const char* op, Arguments& a) : Checks(op) {
    const View& x = a.array();
    const Halves halves = a.choice(Halves::kNone);
    source.x = rows("x", x), source.dtype = activation_dtype("x", x), source.limit = a.real();
    source.columns = x.shape.back(), row_count = count_rows(x), leading = {x.shape.begin(), x.shape.end() - 1};
    source.by_matrix = Divisor(leading.empty() ? 1 : greatest<int64_t>(leading.back(), 1));
    if (halves == Halves::kApart) source.up = rows_like("up", a.array(), x);
    if (halves < Halves::kApart) {
      if (source.columns % 2)
        fail("x has shape ", x.shape, ", but needs an even number of columns, or an up beside it");
      source.columns /= 2, source.interleaved = halves == Halves::kInterleaved;
      if (!source.interleaved) source.up = source.x.from(0, source.columns);
      if (halves == Halves::kUpGate) std::swap(source.x, source.up);
    }
    if (a.integer()) {
      const View& weights = a.array();
      shape("row_weights", weights, "like x without its last axis", leading);
      source.weights = rows("row_weights", with_axis(weights, leading.size()));
    }
    if (a.integer()) {
      const View& counts = a.array();
      shape("x", x, "[experts, tokens, columns] if there are counts", {-1, -1, -1});
      source.counts = index_list("counts", counts, "[experts]", x.shape[0], x.shape[1]);
    }
  }

  Shape with_columns(int64_t columns) const {
    Shape all = leading;
    all.push_back(columns);
    return all;
  }
};

struct Swiglu : Source {
  explicit Swiglu(Arguments a, const char* op = "swiglu") : Source(op, a) {}

  std::vector<Result> plan() const {
    return {{Element::of(source.dtype), with_columns(source.columns), /*strided_rows=*/true}};
  }

  void run(std::span<const View> results, Target target) const {
    if (results[0].size())
      tier(target).convert_rows({.source = source, .rows = row_count, .y = destination_of(results[0])}, target.stream);
  }
};

struct Geglu : Swiglu {
  explicit Geglu(Arguments a) : Swiglu(a, "geglu") {}

  void run(std::span<const View> results, Target target) const {
    const GluParams p = {.activation = Glu::kGeglu,
                         .limit = source.limit,
                         .run = source.interleaved,
                         .gate = source.x,
                         .up = source.up,
                         .rows = row_count,
                         .columns = source.columns,
                         .y = destination_of(results[0])};
    if (results[0].size()) tier(target).glu(p, target.stream);
  }
};

// (a Source, the scale if any; format, has scale, group size, power of two, scale limit, layout) -> codes, scales,
// global scales
struct Quantize : Source {
  QuantizeRowsParams p = {};

  explicit Quantize(Arguments a) : Source("quantize_activations", a) {
    using enum Rounding;
    p.source = source, p.rows = row_count, p.matrix_rows = leading.empty() ? 1 : leading.back();
    p.format = Rounding(int(a.choice(Rounding(int(kQ8_1) - 1))) + 1);
    if (a.integer()) p.given = read_scales(*this, "scale", a.array(), 1, "one scale");
    const int64_t size = a.integer();
    p.group_size = p.format == kNvfp4 ? 16 : p.format == kMxfp8 || p.format == kQ8_1 ? 32 : size;
    p.power_of_two = a.integer(), p.largest_scale = a.real(), p.layout = a.choice(ScaleLayout::kExponents);
    p.power_of_two |= p.layout == ScaleLayout::kExponents;

    if (size && (size < 8 || size > 256 || size & (size - 1)))
      fail("group_size is ", size, ", but must be a power of two from 8 to 256");
    if (!source.columns) fail("x has no columns, but needs at least one");
    if (const int multiple = p.format == kQ8_1 ? 32 : p.format == kNvfp4 ? 2 : 1; source.columns % multiple)
      fail("there are ", source.columns, " columns, but this format needs a multiple of ", multiple);
    const bool has_bytes = p.format == kNvfp4 || p.format == kMxfp8,
               has_floats = (p.format == kFp8 || p.format == kInt8) && size;
    if (p.layout != ScaleLayout::kRows &&
        (leading.empty() || !(p.layout == ScaleLayout::kTiles ? has_bytes : has_floats)))
      fail("this scale_layout needs a matrix, and groups whose scales are of its kind");
    if (p.given.given && (has_floats || p.format == kMxfp8 || p.format == kQ8_1))
      fail("groups have scales of their own; leave out scale");
  }

  Result scales() const {
    if (p.format == Rounding::kQ8_1) return {kFloat32, {0}};
    if (!p.group_size) return {kFloat32, p.given.given ? Shape{1} : leading};
    const int64_t groups = ceil_div(source.columns, p.group_size), tokens = p.matrix_rows;
    const bool has_bytes = p.format == Rounding::kNvfp4 || p.format == Rounding::kMxfp8;
    if (p.layout == ScaleLayout::kRows) return {has_bytes ? kUint8 : kFloat32, with_columns(groups)};
    auto matrices = [&](Element element, int64_t rows, int64_t columns) -> Result {
      Shape all = with_columns(columns);
      all[all.size() - 2] = rows;
      return {element, all};
    };
    if (p.layout == ScaleLayout::kTiles)
      return matrices(kUint8, round_up<int64_t>(tokens, 128), round_up<int64_t>(groups, 4));
    return p.layout == ScaleLayout::kColumns ? matrices(kFloat32, groups, tokens)
                                             : matrices(kInt32, ceil_div<int64_t>(groups, 4), tokens);
  }

  std::vector<Result> plan() const {
    const bool is_fp4 = p.format == Rounding::kNvfp4;
    const int64_t bytes = p.format == Rounding::kQ8_1 ? source.columns / 32 * 36 : source.columns >> is_fp4;
    return {{p.format == Rounding::kInt8 ? Element{kDLInt, 8, 1} : kUint8, with_columns(bytes)},
            scales(),
            {kFloat32, !is_fp4         ? Shape{0}
                       : p.given.given ? Shape{1}
                                       : leading}};
  }

  void run(std::span<const View> results, Target target) {
    p.codes = results[0].as<uint8_t>(), p.scales = results[1].as<uint8_t>(), p.global_scales = results[2].as<float>();
    const int64_t bytes = results[1].size() * results[1].element.bits / 8;
    const bool may_pad = p.layout == ScaleLayout::kTiles || p.layout == ScaleLayout::kExponents;
    if (may_pad && bytes != int64_t{p.rows} * ceil_div(source.columns, p.group_size)) p.padded_scale_bytes = bytes;
    tier(target).quantize_rows(p, target.stream);
  }
};

const Declaration declarations[] = {declare<Norm<false>>("rms_norm", 1), declare<Norm<true>>("add_rms_norm", 1, 1),
                                    declare<LayerNorm>("layer_norm", 1), declare<Sandwich>("sandwich_norm", 1, 1),
                                    declare<SoftCap>("soft_cap", 1),     declare<Swiglu>("swiglu", 1),
                                    declare<Geglu>("geglu", 1),          declare<Quantize>("quantize_activations", 3)};

}  // namespace
}  // namespace nybble
