// A GEMM for each head: (x, w) -> y
#include "ops/matrices.h"

namespace nybble {
namespace {

struct HeadLinear : Checks {
  HeadLinearParams p = {};
  Result y;

  explicit HeadLinear(Arguments a) : Checks("head_linear") {
    const View &x = a.array(), &w = a.array();
    shape("x", x, "[tokens, heads, inputs]", {-1, -1, -1}), activation_dtype("x", x), count_rows(x);
    shape("w", w, "[heads, outputs, inputs]", {x.shape[1], -1, x.shape[2]}), same_dtype("w", w, "x", x);
    p.tokens = x.shape[0], p.heads = x.shape[1], p.inputs = x.shape[2];
    p.x = {in_pieces("x", x), 0, x.strides[0], x.strides[1]}, p.w = {in_pieces("w", w), 0, w.strides[1], w.strides[0]};
    y = {x.element, {p.tokens, p.heads, w.shape[1]}, /*strided_rows=*/true};
  }

  const uint16_t* in_pieces(const char* name, const View& view) const {
    int64_t all = reinterpret_cast<uintptr_t>(view.data) | 2 * p.inputs;
    for (int i = 0; i < 2; ++i) all |= view.shape[i] > 1 ? 2 * view.strides[i] : 0;
    if (view.on_gpu() && view.size() && (all % 16 || view.strides[2] != 1))
      fail(name, " has shape ", view.shape, " and strides ", view.strides,
           ", but on a GPU each row must be whole, aligned pieces of 16 bytes");
    return view.as<const uint16_t>();
  }

  std::vector<Result> plan() const { return {y}; }

  void run(std::span<const View> results, Target target) {
    p.y = destination_of(results[0]);
    if (results[0].size()) tier(target).head_linear(p, target.stream);
  }
};

const Declaration head_linear = declare<HeadLinear>("head_linear", 1);

}  // namespace
}  // namespace nybble
