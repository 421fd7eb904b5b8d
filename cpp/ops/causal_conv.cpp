// causal_conv: (x, weight, state; silu) -> y
#include "ops/sequences.h"

namespace nybble {
namespace {

constexpr char kName[] = "causal_conv";

class CausalConv {
 public:
  explicit CausalConv(Arguments a) {
    const Named x = {a.array(), kName, "x"}, weight = {a.array(), kName, "weight"}, state = {a.array(), kName, "state"};
    p_.dtype = x.activation_dtype(), p_.weight_dtype = weight.float_dtype();
    batched_ = x.is_batched(2, "tokens, channels");
    const View rows = as_one_head(x);
    p_.sequences = rows.shape[0], p_.tokens = rows.shape[1], p_.channels = rows.shape[3];
    if (weight.shape.size() != 2 || weight.shape[0] != p_.channels || !weight.shape[1])
      fail("causal_conv: weight has shape ", weight.shape, ", but needs [", p_.channels,
           ", taps], with at least one tap");
    weight.check_size_on_gpu(weight.shape[1], kMaxConvTaps, " taps");
    state.check_state({p_.sequences, p_.channels, weight.shape[1] - 1}, "which is [sequences, channels, taps - 1]");

    p_.taps = weight.shape[1], p_.weight = weight.data;
    std::copy_n(weight.strides.begin(), 2, p_.weight_strides);
    p_.history = state.as<float>(), p_.history_stride = p_.taps - 1;
    p_.silu = a.integer();
    y_ = {x.element, x.shape, /*strided_rows=*/true};
    x_.emplace(rows, Rows::kContiguous, scratch_bytes_);
  }

  std::vector<Result> plan() const { return {y_, {kUint8, {scratch_bytes_}}}; }

  void run(const View& y, uint8_t* scratch, Target target) const {
    if (!target.tier) fail("causal_conv: the kernel needs arrays on a GPU");
    if (!y.size()) return;
    ConvParams p = p_;
    p.x = x_->provide(scratch, target), p.y = heads_of<uint16_t>(as_one_head(y));
    target.tier->causal_conv(p, target.stream);
  }

 private:
  View as_one_head(const View& view) const { return with_axis(with_batch(view, batched_), 2); }

  ConvParams p_ = {};
  bool batched_;
  std::optional<Input> x_;
  Result y_;
  int64_t scratch_bytes_ = 0;
};

const Declaration causal_conv({
    .name = kName,
    .outputs = 1,
    .states = 1,
    .plan = [](Arguments a) { return CausalConv(a).plan(); },
    .run = [](Arguments a, std::span<const View> results,
              Target target) { CausalConv(a).run(results[0], results[1].as<uint8_t>(), target); },
});

}  // namespace
}  // namespace nybble
