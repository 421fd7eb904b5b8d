// The ops of `nybble quantize`'s calibration. They are not public.
#include "ops/matrices.h"

namespace nybble {
namespace {

using namespace calibration;

Matrix matrix_of(const View& view) {
  return {view.data,          *view.element.as_float(), int(view.shape[0]),
          int(view.shape[1]), view.strides[0],          view.strides[1]};
}

struct MatrixChecks : Checks {
  using Checks::Checks;

  Matrix any_floats(const char* name, const View& view, const Shape& sizes = {-1, -1}) const {
    shape(name, view, "a matrix", sizes), float_dtype(name, view);
    return matrix_of(view);
  }

  Matrix float32s(const char* name, const View& view, const Shape& sizes = {-1, -1}) const {
    if (view.element != kFloat32) fail<TypeError>(name, " is ", view.element.name(), ", but must be float32");
    return any_floats(name, view, sizes);
  }

  static Result like(const Matrix& matrix) { return {kFloat32, {matrix.rows, matrix.columns}}; }
};

// (a, and b unless it is a copy; operation, out dtype) -> y
struct Elementwise : MatrixChecks {
  ElementwiseParams p = {};
  Dtype y_dtype;

  explicit Elementwise(Arguments a) : MatrixChecks("elementwise") {
    p.operation = a.choice(Operation::kCopy), y_dtype = a.choice(Dtype::kFloat32);
    p.a = any_floats("a", a.array());
    if (p.operation != Operation::kCopy) p.b = any_floats("b", a.array(), {p.a.rows, p.a.columns});
  }

  std::vector<Result> plan() const { return {{Element::of(y_dtype), {p.a.rows, p.a.columns}, /*strided_rows=*/true}}; }

  void run(std::span<const View> results, Target target) {
    p.y = matrix_of(results[0]);
    tier(target).elementwise(p, target.stream);
  }
};

// (a, b) -> y
struct Matmul : MatrixChecks {
  MatmulParams p = {};

  explicit Matmul(Arguments a) : MatrixChecks("matmul") {
    p.a = any_floats("a", a.array()), p.b = any_floats("b", a.array(), {p.a.columns, -1});
  }

  std::vector<Result> plan() const { return {{kFloat32, {p.a.rows, p.b.columns}}}; }

  void run(std::span<const View> results, Target target) {
    p.y = matrix_of(results[0]);
    tier(target).matmul(p, target.stream);
  }
};

// (h) -> factor
struct Cholesky : MatrixChecks {
  CholeskyParams p = {};

  explicit Cholesky(Arguments a) : MatrixChecks("cholesky") {
    const View& h = a.array();
    p.h = float32s("h", h), shape("h", h, "square", {p.h.rows, p.h.rows});
  }

  std::vector<Result> plan() const { return {like(p.h)}; }

  void run(std::span<const View> results, Target target) {
    p.factor = matrix_of(results[0]);
    tier(target).cholesky(p, target.stream);
  }
};

// (b, factor) -> x
struct CholeskySolve : MatrixChecks {
  SolveParams p = {};

  explicit CholeskySolve(Arguments a) : MatrixChecks("cholesky_solve") {
    p.b = float32s("b", a.array()), p.factor = float32s("factor", a.array(), {p.b.rows, p.b.rows});
  }

  std::vector<Result> plan() const { return {like(p.b)}; }

  void run(std::span<const View> results, Target target) {
    p.x = matrix_of(results[0]);
    tier(target).cholesky_solve(p, target.stream);
  }
};

// (weights, importance; format, group size) -> scales
struct SearchScales : MatrixChecks {
  SearchParams p = {};
  int64_t group_size;

  explicit SearchScales(Arguments a) : MatrixChecks("search_scales") {
    p.format = a.choice(Format::kInt8), group_size = a.integer();
    p.weights = float32s("weights", a.array()), p.importance = float32s("importance", a.array(), {p.weights.rows, 1});
    if (group_size < 1 || p.weights.rows % group_size)
      fail("groups of ", group_size, " do not divide ", p.weights.rows, " inputs");
  }

  std::vector<Result> plan() const { return {{kFloat32, {p.weights.rows / group_size, p.weights.columns}}}; }

  void run(std::span<const View> results, Target target) {
    p.scales = matrix_of(results[0]);
    tier(target).search_scales(p, target.stream);
  }
};

// (weights, scales, factor if any; format, has a factor) -> levels
struct RoundColumns : MatrixChecks {
  RoundParams p = {};

  explicit RoundColumns(Arguments a) : MatrixChecks("round_columns") {
    p.format = a.choice(Format::kInt8), p.weights = float32s("weights", a.array());
    p.scales = float32s("scales", a.array(), {p.weights.rows, p.weights.columns});
    if (const View* factor = a.optional()) p.factor = float32s("factor", *factor, {p.weights.rows, p.weights.rows});
  }

  std::vector<Result> plan() const {
    return {like(p.weights), {kUint8, {int64_t{4} * p.factor.rows * p.weights.columns}}};
  }

  void run(std::span<const View> results, Target target) {
    p.levels = p.errors = matrix_of(results[0]), p.errors.data = results[1].data;
    if (results[0].size()) tier(target).round_columns(p, target.stream);
  }
};

// What lies between the two GEMMs of `moe`: (gate, up, then if any each row's expert and the biases of gate and up;
// activation, limit, has biases) -> y
struct ExpertGlu : MatrixChecks {
  GluParams p = {};

  explicit ExpertGlu(Arguments a) : MatrixChecks("expert_glu") {
    const View &gate = a.array(), &up = a.array();
    const Matrix size = float32s("gate", gate);
    float32s("up", up, gate.shape), count_rows(gate);
    p.activation = a.choice(Glu::kSwigluOai), p.limit = a.real();
    p.gate = floats("gate", gate), p.up = floats("up", up), p.rows = size.rows, p.columns = size.columns;
    if (const View* experts = a.optional()) {
      const View &gate_bias = a.array(), &up_bias = a.array();
      any_floats("gate_bias", gate_bias, {-1, p.columns}), any_floats("up_bias", up_bias, gate_bias.shape);
      p.gate_bias = floats("gate_bias", gate_bias), p.up_bias = floats("up_bias", up_bias);
      p.experts = index_list("experts", *experts, "[rows]", p.rows, gate_bias.shape[0]);
    }
  }

  std::vector<Result> plan() const { return {{kFloat32, {p.rows, p.columns}}}; }

  void run(std::span<const View> results, Target target) {
    p.y = destination_of(results[0]);
    if (results[0].size()) tier(target).glu(p, target.stream);
  }
};

const Declaration declarations[] = {
    declare<Elementwise>("elementwise", 1),    declare<Matmul>("matmul", 1),
    declare<Cholesky>("cholesky", 1),          declare<CholeskySolve>("cholesky_solve", 1),
    declare<SearchScales>("search_scales", 1), declare<RoundColumns>("round_columns", 1),
    declare<ExpertGlu>("expert_glu", 1)};

}  // namespace
}  // namespace nybble
