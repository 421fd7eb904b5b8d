// The delta rule in chunks.
//
// (q, k, v, log decay, beta, then if any offsets, slots, checkpoints, a_log and dt_bias, then the state; scale,
//  normalize, tiled heads, has each of those four, lower bound) -> y
#include "ops/pools.h"
#include "ops/sequences.h"

namespace nybble {
namespace {

constexpr char kName[] = "delta_rule";

class DeltaRule : public Checks {
 public:
  explicit DeltaRule(Arguments a) : Checks(kName) {
    const Named q = {a.array(), kName, "q"}, k = {a.array(), kName, "k"}, v = {a.array(), kName, "v"};
    const Named log_decay = {a.array(), kName, "log_decay"}, beta = {a.array(), kName, "beta"};
    p_.y_dtype = q.activation_dtype();
    k.check_dtype_of(q), v.check_dtype_of(q);
    p_.log_decay_dtype = log_decay.float_dtype(), p_.beta_dtype = beta.float_dtype();
    batched_ = q.is_batched(3, "tokens, heads, key");
    k.check_shape(q.shape, "like q");
    if (v.is_batched(3, "tokens, heads, value") != batched_ ||
        !std::equal(q.shape.begin(), q.shape.end() - 2, v.shape.begin()))
      fail("q has shape ", q.shape, " and v ", v.shape, ", but they need the same batch and tokens");
    q.check_size_on_gpu(q.shape.back(), kMaxDeltaKeyDim, " elements in a key");

    const Shape keys = with_batch(k, batched_).shape, values = with_batch(v, batched_).shape;
    if (values[2] % keys[2]) fail("v has ", values[2], " heads, but needs a multiple of k's ", keys[2]);
    const Shape each = {v.shape.begin(), v.shape.end() - 1};
    Shape channels = v.shape;
    channels.back() = keys[3], p_.by_channel = log_decay.shape.size() == v.shape.size();
    beta.check_shape(each, "a number for each token and head of v");
    log_decay.check_shape(p_.by_channel ? channels : each,
                          "a number for each token and head of v, or each key channel");
    p_.channel_stride = log_decay.strides.back();

    p_.key_heads = keys[2], p_.key_dim = keys[3], p_.value_heads = values[2], p_.value_dim = values[3];
    p_.scale = scale_from(a.integer(), p_.key_dim), p_.normalize = a.integer(), p_.tiled_heads = a.integer();
    const View *offsets = a.optional(), *slots = a.optional(), *checkpoints = a.optional(), *a_log = a.optional();
    if (a_log) {
      p_.a_log = vector("a_log", *a_log, "[heads]", p_.value_heads);
      p_.dt_bias = p_.by_channel ? read_dt_bias(*this, a.array(), p_.value_heads, p_.key_dim)
                                 : vector("dt_bias", a.array(), "[heads] in chunks", p_.value_heads);
    }
    p_.lower_bound = a.real();
    const bool is_pooled = offsets || slots || checkpoints || a_log;
    p_.state = read_pool(*this, "state", a.array(), "[slots, heads, value, key]",
                         {is_pooled ? -1 : values[0], values[2], values[3], keys[3]});
    division_.emplace(*this, batched_ ? std::optional(keys[0]) : std::nullopt, keys[1], offsets, slots, p_.state.size);
    p_.sequences = division_->sequences;
    if (slots) p_.state.slots = index_list("slots", *slots, "[sequences] in chunks", p_.sequences.count, p_.state.size);
    p_.checkpoints = read_checkpoints(*this, checkpoints, p_.sequences.count, p_.state.size);
    p_.has_checkpoints = checkpoints;
    p_.log_decay = (*division_)(heads_of<const void>(with_batch(log_decay, batched_)));
    p_.beta = (*division_)(heads_of<const void>(with_batch(beta, batched_)));
    y_ = {v.element, v.shape, /*strided_rows=*/true};

    // Scratch is the staged inputs, and then the kernel's own.
    inputs_.reserve(3);
    for (const Named* array : {&q, &k, &v})
      inputs_.emplace_back(with_batch(*array, batched_), Rows::kNative, staged_bytes_);
  }

  std::vector<Result> plan() const {
    const int64_t chunks = y_is_empty() ? 0 : p_.chunks().tiles(division_->is_ragged);
    return {y_, {kUint8, {staged_bytes_ + chunks * p_.value_heads * p_.chunk_bytes()}}};
  }

  void run(std::span<const View> results, Target target) {
    const Tier& kernels = tier(target);
    if (y_is_empty()) return;
    uint8_t* scratch = results[1].as<uint8_t>();
    Heads<const uint16_t>* const places[] = {&p_.q, &p_.k, &p_.v};
    for (size_t i = 0; i < inputs_.size(); ++i) *places[i] = (*division_)(inputs_[i].provide(scratch, target));
    p_.y = (*division_)(heads_of<uint16_t>(with_batch(results[0], batched_))), p_.scratch = scratch + staged_bytes_;
    kernels.delta_rule(p_, target.stream);
  }

 private:
  bool y_is_empty() const { return std::ranges::count(y_.shape, 0); }

  DeltaRuleParams p_ = {};
  bool batched_;
  std::optional<Division> division_;
  std::vector<Input> inputs_;
  Result y_;
  int64_t staged_bytes_ = 0;
};

const Declaration delta_rule = declare<DeltaRule>(kName, 1, 1);

}  // namespace
}  // namespace nybble
