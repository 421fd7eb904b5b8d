// Hyper-connections.
#include "ops/gemm.h"
#include "ops/peers.h"
#include "ops/sequences.h"

namespace nybble {
namespace {

struct OverStreams : Checks {
  const View& residual;
  int tokens, streams, columns;
  bool combines = false;

  OverStreams(const char* op, Arguments& a) : Checks(op), residual(a.array()) {
    shape("residual", residual, "[tokens, streams, hidden]", {-1, -1, -1});
    activation_dtype("residual", residual), count_rows(residual);
    tokens = residual.shape[0], streams = residual.shape[1], columns = residual.shape[2];
    if (streams < 1 || streams > kMaxStreams || !columns || columns >= 1 << 24)
      fail("residual has shape ", residual.shape, ", but needs from 1 to ", kMaxStreams,
           " streams, which are not empty");
  }

  Strided matrix(const char* name, const View& view, const char* meaning, const Shape& sizes) const {
    shape(name, view, meaning, sizes);
    return rows(name, view);
  }

  Strided block_output(const View& y) {
    combines = true, same_dtype("y", y, "residual", residual);
    return matrix("y", y, "[tokens, hidden]", {tokens, columns});
  }

  Result block_input() const { return {residual.element, {tokens, columns}, /*strided_rows=*/true}; }
  Result new_residual() const { return {residual.element, combines ? residual.shape : Shape{0}}; }
};

// (residual, norm weight, y and logits if any, the weights down, inject if any, and up; eps, has y, weights...)
// -> x, logits, residual
//
// Unless it `kMixes`, it stops before the sigmoid, where the ranks that share the low rank have to sum their gates:
// -> gates, logits, residual, normed streams
//
// If it `kSums`, the integers start with the peers, and the kernel that adds y to the streams first sums it over them.
template <bool kMixes, bool kSums = false>
struct HyperMix : OverStreams {
  NormParams norm = {};
  Peers peers = {};
  std::vector<FittedInput> products;
  int rank, logit_count;
  Arena arena;
  int64_t normed_at = 0, gates_at = 0, low_at, z_at;

  explicit HyperMix(Arguments a) : OverStreams("hyper_mix", a) {
    if (kSums) peers = read_peers(*this, a);
    const View& weight = a.array();
    const int width = streams * columns;
    const Dtype dtype = *residual.element.as_float();
    norm = {.x = rows("residual", residual),
            .rows = tokens * streams,
            .columns = columns,
            .streams = streams,
            .eps = a.real(),
            .offset = 1};
    norm.weight =
        vector("norm_weight", weight, "[streams * hidden] or [hidden]", weight.size() == columns ? columns : width);
    if (weight.size() != columns) norm.weight = norm.weight.cut(streams, columns);
    if (a.integer()) {
      norm.residual = norm.x, norm.x = block_output(a.array());
      norm.x = {norm.x.data, dtype, 0, norm.x.column_stride, Divisor(streams), norm.x.row_stride};
      const View& logits = a.array();
      shape("logits", logits, "[tokens, streams]", {tokens, streams});
      norm.logits = rows("logits", with_axis(logits, 2));
    }

    if (kSums && !combines) fail("there is no y to sum");
    if (kSums) check_message(*this, peers, int64_t{norm.rows} * round_up(columns, 8) * size_of(dtype));

    std::vector<WeightArgument> weights;
    do weights.emplace_back(a, /*may_be_plain=*/true);
    while (a.has_more());
    const Shape &down = weights[0].shape, &up = weights.back().shape;
    if (weights.size() < 2 || weights.size() > 3 || up.size() != 2 || up[0] != width)
      fail("up has shape ", up, ", but must be [", width, ", rank]");
    rank = up[1], logit_count = weights.size() == 3 || down[0] != rank ? streams : 0;
    if (down != Shape{rank + (weights.size() == 2 ? logit_count : 0), width})
      fail("down has shape ", down, ", but must be [", rank, ", ", width, "], or have ", streams,
           " more rows that inject");
    if (weights.size() == 3 && weights[1].shape != Shape{streams, width})
      fail("inject has shape ", weights[1].shape, ", but must be ", Shape{streams, width});

    if (kMixes) normed_at = arena.take(int64_t{2} * tokens * width), gates_at = arena.take(int64_t{4} * tokens * width);
    low_at = arena.take(int64_t{4} * tokens * low_stride()), z_at = arena.take(int64_t{2} * tokens * low_stride());
    for (const WeightArgument& w : weights)
      products.emplace_back(Strided{nullptr, dtype, &w == &weights.back() ? low_stride() : width, 1}, tokens, w, arena);
  }

  int low_stride() const { return round_up(rank + streams, 8); }

  std::vector<Result> plan() const {
    const Result logits = {kFloat32, {tokens, logit_count}}, scratch = {kUint8, {arena.bytes}};
    if (kMixes) return {block_input(), logits, new_residual(), scratch};
    return {{kFloat32, residual.shape}, logits, new_residual(), {residual.element, residual.shape}, scratch};
  }

  void run(std::span<const View> results, Target target) {
    if (!tokens) return;
    uint8_t* scratch = results.back().as<uint8_t>();
    void* gates = kMixes ? scratch + gates_at : results[0].data;
    void* normed = kMixes ? scratch + normed_at : results[3].data;
    const Dtype dtype = norm.x.dtype;
    auto multiply = [&](const FittedInput& input, const void* x, void* y, int y_stride) {
      LinearParams p = input.gemm(scratch, target, x);
      p.y = y, p.y_dtype = Dtype::kFloat32, p.y_stride = y_stride;
      target.tier->run_linear(p, target.stream);
    };
    norm.y = {normed, dtype, 2 * columns, columns};
    if (combines) norm.sum = destination_of(results[2]);
    const Signature signature = {Signature::kSumAndNorm, uint32_t(dtype) | streams << 8, uint32_t(norm.rows),
                                 uint32_t(columns)};
    kSums ? tier(target).all_reduce_norm({{peers, signature}, norm}, target.stream)
          : tier(target).rms_norm(norm, target.stream);
    for (size_t i = 0; i + 1 < products.size(); ++i)
      multiply(products[i], normed, scratch + low_at + 4 * i * rank, low_stride());
    target.tier->activate_low_rank({{scratch + low_at, Dtype::kFloat32, low_stride(), 1},
                                    tokens,
                                    rank,
                                    streams,
                                    logit_count,
                                    {scratch + z_at, dtype, 2 * low_stride(), rank},
                                    results[1].as<float>()},
                                   target.stream);
    multiply(products.back(), scratch + z_at, gates, streams * columns);
    if (!kMixes) return;
    target.tier->mix_streams(
        {{gates, Dtype::kFloat32, columns, 1}, strided(norm.y), tokens, streams, destination_of(results[0])},
        target.stream);
  }
};

// The last step of hyper_mix: (normed streams, gates) -> x
struct MixStreams : OverStreams {
  Strided normed, gates;

  explicit MixStreams(Arguments a) : OverStreams("hyper_mix", a) {
    normed = rows("the normed streams", residual);
    gates = matrix("the gates", a.array(), "[tokens, streams, hidden]", residual.shape);
  }

  std::vector<Result> plan() const { return {block_input()}; }

  void run(std::span<const View> results, Target target) {
    if (tokens) tier(target).mix_streams({gates, normed, tokens, streams, destination_of(results[0])}, target.stream);
  }
};

// (residual, weight, base, scale, norm weight, and if any y, post and comb; has y, iterations, eps, rms eps, norm eps,
// post scale, the dtype of x) -> x, post, comb, residual
struct Mhc : OverStreams {
  MhcParams p = {};
  Dtype x_dtype;

  explicit Mhc(Arguments a) : OverStreams("mhc", a) {
    p.residual = rows("residual", residual), p.tokens = tokens, p.streams = streams, p.columns = columns;
    p.weight =
        matrix("weight", a.array(), "[streams * (streams + 2), streams * hidden]", {p.mixes(), streams * columns})
            .cut(streams, columns);
    p.base = vector("base", a.array(), "[streams * (streams + 2)]", p.mixes()),
    p.scale = vector("scale", a.array(), "three numbers", 3);
    p.norm_weight = vector("norm_weight", a.array(), "[hidden]", columns);
    if (a.integer()) {
      p.y = block_output(a.array()), p.post = matrix("post", a.array(), "[tokens, streams]", {tokens, streams});
      p.comb = matrix("comb", a.array(), "[tokens, streams, streams]", {tokens, streams, streams});
    }
    p.iterations = a.integer(), p.eps = a.real(), p.rms_eps = a.real(), p.norm_eps = a.real(), p.post_scale = a.real();
    x_dtype = a.choice(Dtype::kFloat32);
  }

  std::vector<Result> plan() const {
    return {{Element::of(x_dtype), {tokens, columns}, /*strided_rows=*/true},
            {kFloat32, {tokens, streams}},
            {kFloat32, {tokens, streams, streams}},
            new_residual(),
            {kUint8, {int64_t{4} * tokens * (p.mixes() + 1) * p.chunks()}}};
  }

  void run(std::span<const View> results, Target target) {
    p.x = destination_of(results[0]), p.new_post = results[1].as<float>(), p.new_comb = results[2].as<float>();
    p.new_residual = destination_of(results[3]), p.partials = results[4].as<float>();
    if (tokens) tier(target).mhc(p, target.stream);
  }
};

const Declaration declarations[] = {declare<HyperMix<true>>("hyper_mix", 3), declare<HyperMix<false>>("hyper_gates", 4),
                                    declare<HyperMix<true, true>>("all_reduce_hyper_mix", 3),
                                    declare<MixStreams>("mix_streams", 1), declare<Mhc>("mhc", 4)};

}  // namespace
}  // namespace nybble
