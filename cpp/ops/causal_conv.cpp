// (x, weight, then if any offsets, slots, accepted and checkpoints, then the state and for replay the drafts;
//  silu, has each of those four, dilation) -> y
#include "ops/pools.h"
#include "ops/sequences.h"

namespace nybble {
namespace {

constexpr char kName[] = "causal_conv";

template <bool kReplays>
class CausalConv : public Checks {
 public:
  explicit CausalConv(Arguments a) : Checks(kName) {
    const Named x = {a.array(), kName, "x"}, weight = {a.array(), kName, "weight"};
    p_.dtype = x.activation_dtype(), p_.silu = a.integer();
    batched_ = x.is_batched(2, "tokens, channels");
    const View rows = as_one_head(x);
    p_.channels = rows.shape[3];
    weight.float_dtype();
    if (weight.shape.size() != 2 || weight.shape[0] != p_.channels || !weight.shape[1])
      fail("weight has shape ", weight.shape, ", but needs [", p_.channels, ", taps], with at least one tap");
    p_.weight = floats("weight", weight), p_.taps = weight.shape[1];

    const View *offsets = a.optional(), *slots = a.optional(), *accepted = a.optional(), *checkpoints = a.optional();
    p_.dilation = least<int64_t>(greatest<int64_t>(a.integer(), 1), 1 << 20);
    const int64_t reach = (weight.shape[1] - 1) * p_.dilation;
    if (p_.dilation == 1) weight.check_size_on_gpu(weight.shape[1], kMaxConvTaps, " taps");
    if (x.on_gpu() && reach > kMaxConvReach)
      fail("(taps - 1) * dilation is ", reach, ", but on a GPU it must be at most ", kMaxConvReach);
    if (kReplays && p_.dilation > 1) fail("drafts do not go with a dilation");
    const bool is_pooled = offsets || slots || checkpoints || kReplays;
    p_.state = read_pool(*this, "state", a.array(),
                         p_.dilation > 1 ? "[slots, channels, (taps - 1) * dilation]" : "[slots, channels, taps - 1]",
                         {is_pooled ? -1 : rows.shape[0], p_.channels, reach});
    division_.emplace(*this, batched_ ? std::optional(rows.shape[0]) : std::nullopt, rows.shape[1], offsets, slots,
                      p_.state.size);
    p_.sequences = division_->sequences;
    if (slots) p_.state.slots = index_list("slots", *slots, "[sequences]", p_.sequences.count, p_.state.size);
    p_.checkpoints = read_checkpoints(*this, checkpoints, p_.sequences.count, p_.state.size);
    if (kReplays) read_drafts(a.array());
    if (accepted && !kReplays) fail("accepted needs drafts");
    if (accepted) p_.accepted = index_list("accepted", *accepted, "[sequences]", p_.sequences.count, p_.draft_count);

    y_ = {x.element, x.shape, /*strided_rows=*/true};
    x_.emplace(rows, Rows::kContiguous, scratch_bytes_);
  }

  std::vector<Result> plan() const { return {y_, {kUint8, {scratch_bytes_}}}; }

  void run(std::span<const View> results, Target target) {
    const Tier& kernels = tier(target);
    if (!results[0].size() && !kReplays) return;
    p_.x = (*division_)(x_->provide(results[1].as<uint8_t>(), target));
    p_.y = (*division_)(heads_of<uint16_t>(as_one_head(results[0])));
    p_.dilation > 1 ? kernels.dilated_conv(p_, target.stream) : kernels.causal_conv(p_, target.stream);
  }

 private:
  View as_one_head(const View& view) const { return with_axis(with_batch(view, batched_), 2); }

  void read_drafts(const View& drafts) {
    p_.drafts = read_pool(*this, "drafts", drafts, "[slots, channels, tokens]", {p_.state.size, p_.channels, -1});
    p_.draft_count = drafts.shape[2];
    if (p_.draft_count < 1 || p_.draft_count > kMaxDrafts)
      fail("drafts has shape ", drafts.shape, ", but must hold from 1 to ", kMaxDrafts, " tokens");
  }

  DilatedConvParams p_ = {};
  bool batched_;
  std::optional<Division> division_;
  std::optional<Input> x_;
  Result y_;
  int64_t scratch_bytes_ = 0;
};

const Declaration declarations[] = {declare<CausalConv<false>>(kName, 1, 1),
                                    declare<CausalConv<true>>("conv_replay", 1, 2)};

}  // namespace
}  // namespace nybble
