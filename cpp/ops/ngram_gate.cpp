// The gate of an n-gram layer.
#include "ops/matrices.h"

namespace nybble {
namespace {

// (residual, key, value, the three weights, y and logits if any; eps, has y) -> normed, residual
struct NgramGate : Checks {
  const View& residual;
  NgramGateParams p = {};

  explicit NgramGate(Arguments a) : Checks("ngram_gate"), residual(a.array()) {
    shape("residual", residual, "[tokens, streams, hidden]", {-1, -1, -1});
    activation_dtype("residual", residual), count_rows(residual);
    p.tokens = residual.shape[0], p.streams = residual.shape[1], p.columns = residual.shape[2], p.eps = a.real();
    if (!p.streams || !p.columns) fail("residual has shape ", residual.shape, ", but needs streams that are not empty");
    p.residual = rows("residual", residual);
    p.key = matrix("key", a.array(), "like residual", residual.shape);
    p.value = matrix("value", a.array(), "[tokens, hidden]", {p.tokens, p.columns});
    p.key_weight = weight("weights[0]", a.array()), p.query_weight = weight("weights[1]", a.array());
    p.output_weight = weight("weights[2]", a.array());
    if (!a.integer()) return;
    p.y = matrix("y", a.array(), "[tokens, hidden]", {p.tokens, p.columns});
    p.logits = matrix("logits", a.array(), "[tokens, streams]", {p.tokens, p.streams});
  }

  Strided matrix(const char* name, const View& view, const char* meaning, const Shape& sizes) const {
    shape(name, view, meaning, sizes);
    return rows(name, view);
  }

  Strided weight(const char* name, const View& view) const {
    return vector(name, view, "[streams * hidden]", int64_t{p.streams} * p.columns).cut(p.streams, p.columns);
  }

  std::vector<Result> plan() const {
    return {{residual.element, residual.shape, /*strided_rows=*/true}, {residual.element, residual.shape}};
  }

  void run(std::span<const View> results, Target target) {
    p.normed = destination_of(results[0]), p.new_residual = destination_of(results[1]);
    if (p.tokens) tier(target).ngram_gate(p, target.stream);
  }
};

const Declaration declaration = declare<NgramGate>("ngram_gate", 2);

}  // namespace
}  // namespace nybble
