// linear: (x, bias if any, weights...; out dtype, gating, input format, has bias, tile, splits, weights...) -> y
// packed_linear: (codes, scales, the global scale if any, and the rest; packing, has a global scale, and the rest) -> y
#include <algorithm>

#include "ops/packed.h"
#include "ops/weight.h"

namespace nybble {
namespace {

enum class Gating { kNone, kHalves, kInterleavedTiles, kGeluHalves, kGeluInterleavedTiles };
enum class InputFormat { kNone, kFp8, kMxfp8, kNvfp4, kScaledFp16, kInt8, kQ8_1 };
constexpr Rounding kRoundings[] = {Rounding::kNone, Rounding::kFp8,  Rounding::kMxfp8, Rounding::kNvfp4,
                                   Rounding::kNone, Rounding::kInt8, Rounding::kQ8_1};

constexpr int64_t kScratchAlignment = 256;
static_assert(Shape::kCapacity <= kMaxTokenDims + 1);

class Linear {
 public:
  Linear(Arguments a, bool is_packed) : x_(a.array()) {
    const Packing packing = is_packed ? a.choice(Packing::kTiles) : Packing::kNone;
    const View *scales = is_packed ? &a.array() : nullptr, *global_scale = is_packed ? a.optional() : nullptr;
    y_dtype_ = a.choice(Dtype::kFloat32);
    const int64_t both = a.integer();  // above the gating lie the bits of a limit, if there is one
    const auto gating = Gating(least<uint32_t>(both, uint32_t(Gating::kGeluInterleavedTiles)));
    limit_ = both >> 32 ? bit_cast<float>(uint32_t(both >> 32)) : INFINITY;
    gated_ = gating != Gating::kNone, gelu_ = gating >= Gating::kGeluHalves;
    interleaved_ = gating == Gating::kInterleavedTiles || gating == Gating::kGeluInterleavedTiles;
    const InputFormat format = a.choice(InputFormat::kQ8_1);
    scaled_fp16_ = format == InputFormat::kScaledFp16, rounding_ = kRoundings[int(format)];
    fp8_ = rounding_ == Rounding::kFp8 && !is_packed;
    if (a.integer()) bias_ = &a.array();
    choice_ = {static_cast<int>(a.integer()), static_cast<int>(a.integer())};
    do {
      rows_ += weights_.emplace_back(a, /*may_be_plain=*/true).view.rows;
    } while (a.has_more());
    const Checks checks("linear");
    if (is_packed) {
      conversion_.packed = read_packed(checks, rounding_, packing, x_, *scales, weights_[0].shape.back());
      if (global_scale)
        conversion_.y.scales =
            read_scales(checks, "x.global_scale", *global_scale, x_.shape[0], "one scale or [tokens]");
      x_ = View::contiguous(nullptr, Element::of(Dtype::kFloat16), x_.device, {x_.shape[0], weights_[0].shape.back()});
    }
    check();
    if (converts() && !is_packed) conversion_.source.x = checks.rows("x", x_);
    x_rows_ = x_.merged(1);
    tokens_ = x_.size() / x_.shape.back();
    if (tokens_ >= 1 << 30) fail("linear: x has ", tokens_, " rows, but must have fewer than 2^30");

    // Scratch is the staged x, then its scales, then what waits in float32 for the activation, then the converted x.
    int64_t staged_width = 0;
    for (const WeightArgument& w : weights_)
      if (needs_staging(w)) staged_width = std::max(staged_width, width(w));
    scales_at_ = round_up(tokens_ * staged_width * 2, kScratchAlignment);
    gate_at_ = scales_at_ + (has_token_scales() ? round_up(tokens_ * 4, kScratchAlignment) : 0);
    const int64_t waiting = activates_apart() ? rows_ : gated_ && !has_paired_tiles() ? outputs() : 0;
    converted_at_ = gate_at_ + round_up(tokens_ * waiting * 4, kScratchAlignment);
    scratch_bytes_ = converted_at_ + (converts() ? tokens_ * converted_width() * 2 : 0);
  }

  std::vector<Result> plan() const {
    Shape y = x_.shape;
    y.back() = outputs();
    return {{Element::of(y_dtype_), y, /*strided_rows=*/true}, {kUint8, {scratch_bytes_}}};
  }

  void run(const View& y, uint8_t* scratch, Target target) {
    if (!target.tier) fail("linear: the kernel needs arrays on a GPU");
    if (!tokens_) return;
    if (is_mixed()) return run_mixed(y, target);
    LinearParams p = {};
    if (converts()) convert(p, scratch, target);
    p.x_dtype = scaled_fp16_ ? Dtype::kFloat16 : *x_.element.as_float(), p.tokens = tokens_, p.choice = choice_;
    p.y = y.data, p.y_dtype = y_dtype_, p.y_stride = y.merged(1).strides[0];
    const WeightArgument* staged_for = nullptr;

    auto gemm = [&](LinearParams part, const WeightArgument& w, int64_t rows_before, int64_t first, int64_t count) {
      part.w = w.view, part.first_row = first, part.outputs = count;
      if (bias_) {
        part.bias_dtype = *bias_->element.as_float(), part.bias_stride = bias_->strides[0];
        part.bias = bias_->as<uint8_t>() + rows_before * part.bias_stride * (bias_->element.bits / 8);
      }
      if (!converts() || w.has_order) provide_input(part, w, staged_for, scratch, target);
      target.tier->run_linear(part, target.stream);
    };

    auto side_by_side = [&](LinearParams part) {
      for (int64_t before = 0; const WeightArgument& w : weights_) {
        gemm(part, w, before, 0, w.view.rows);
        before += w.view.rows, part.y = static_cast<uint8_t*>(part.y) + w.view.rows * size_of(part.y_dtype);
      }
    };

    if (!gated_) {
      side_by_side(p);
    } else if (activates_apart()) {
      p.y = scratch + gate_at_, p.y_dtype = Dtype::kFloat32, p.y_stride = rows_;
      side_by_side(p);
      const Strided both = {p.y, p.y_dtype, rows_, 1};
      target.tier->glu({.activation = gelu_ ? Glu::kGeglu : Glu::kSwiglu,
                        .limit = limit_,
                        .run = interleaved_ ? kTileRows : 0,
                        .gate = both,
                        .up = both.from(0, outputs()),
                        .rows = int(tokens_),
                        .columns = int(outputs()),
                        .y = destination_of(y)},
                       target.stream);
    } else if (has_paired_tiles()) {
      p.up_offset = outputs(), p.interleaved = interleaved_;
      gemm(p, weights_[0], 0, 0, outputs());
    } else {
      LinearParams gate = p;
      gate.y = scratch + gate_at_, gate.y_dtype = Dtype::kFloat32, gate.y_stride = outputs();
      gemm(gate, weights_[0], 0, 0, outputs());
      p.gate = static_cast<const float*>(gate.y);
      const bool is_pair = weights_.size() == 2;
      gemm(p, weights_.back(), is_pair ? outputs() : 0, is_pair ? 0 : outputs(), outputs());
    }
  }

 private:
  void check() const {
    const auto dtype = x_.element.as_float();
    if (!dtype || (x_.on_gpu() && dtype == Dtype::kFloat32))
      fail<TypeError>("linear: x is ", x_.element.name(), ", but must be bfloat16",
                      x_.on_gpu() ? " or float16 on a GPU; cast it first" : ", float16 or float32");
    for (const WeightArgument& w : weights_) {
      if (w.shape.size() != 2) fail("linear: the weight has shape ", w.shape, ", but must be one matrix, [N, K]");
      if (x_.shape.empty() || x_.shape.back() != w.shape[1])
        fail("linear: x has shape ", x_.shape, ", but a weight of shape ", w.shape, " needs [..., ", w.shape[1], "]");
    }
    if (gated_ && (rows_ % 2 || weights_.size() > 2 || (weights_.size() == 2 && weights_[0].view.rows != rows_ / 2)))
      fail("linear: ", gelu_ ? "geglu" : "swiglu",
           " needs one weight with an even number of rows, or a gate and an up weight of one shape");
    if (interleaved_ && !has_paired_tiles()) fail("linear: this order needs one weight, with a multiple of 16 rows");
    if (bias_ && !bias_->element.as_float())
      fail<TypeError>("linear: bias is ", bias_->element.name(), ", but must be bfloat16, float16 or float32");
    if (bias_ && bias_->shape != Shape{rows_})
      fail("linear: bias has shape ", bias_->shape, ", but needs [", rows_, "]");
  }

  int64_t outputs() const { return gated_ ? rows_ / 2 : rows_; }
  bool activates_apart() const { return gated_ && (gelu_ || limit_ < INFINITY); }
  bool has_token_scales() const { return rounding_ != Rounding::kNone || scaled_fp16_; }
  bool has_paired_tiles() const { return weights_.size() == 1 && outputs() % kTileRows == 0; }
  static int64_t width(const WeightArgument& w) { return round_up<int64_t>(w.stored_columns, 128); }

  bool is_mixed() const {
    const bool is_plain = !gated_ && !converts() && !choice_.tile &&
                          std::ranges::none_of(weights_, [&](const WeightArgument& w) { return needs_staging(w); });
    return is_plain && tokens_ <= MixedParams::kMostTokens && weights_.size() > 1 &&
           weights_.size() <= MixedParams::kMostWeights && rows_ * x_.shape.back() <= MixedParams::kMostValues;
  }

  void run_mixed(const View& y, Target target) const {
    MixedParams p = {.x = x_.as<uint16_t>(),
                     .x_dtype = *x_.element.as_float(),
                     .x_stride = x_rows_.strides[0],
                     .tokens = int(tokens_),
                     .columns = int(x_.shape.back()),
                     .y = destination_of(y)};
    for (const WeightArgument& w : weights_) p.weights[p.count++] = w.view;
    if (bias_) p.bias = Checks("linear").floats("bias", *bias_);
    target.tier->mixed_linear(p, target.stream);
  }

  // FP8 is rounded as it is staged. Every other format, and a packed x, go through the kernels that `moe` has for them.
  bool converts() const { return rounding_ != Rounding::kNone && !fp8_; }
  int64_t converted_width() const { return round_up<int64_t>(x_.shape.back(), 128); }

  // Points `p`, and x, at the result.
  void convert(LinearParams& p, uint8_t* scratch, Target target) {
    auto is_nvfp4 = [](const WeightArgument& w) { return w.view.layout == LayoutId::e2m1_e4m3_16 && !w.has_order; };
    RowsParams& c = conversion_;
    Destination& y = c.y;
    c.rows = tokens_, c.source.columns = x_.shape.back();
    y.data = scratch + converted_at_, y.dtype = c.source.x.data ? c.source.x.dtype : target.tier->native;
    y.columns = converted_width(), y.rounding = rounding_,
    y.row_scales = reinterpret_cast<float*>(scratch + scales_at_);
    y.packs = target.tier->has_fp4 && rounding_ == Rounding::kNvfp4 && std::ranges::all_of(weights_, is_nvfp4);
    y.stride = y.packs ? y.columns / 128 * sizeof(Fp4Block) : 2 * y.columns;
    target.tier->convert_rows(c, target.stream);
    p.x = y.data, p.x_is_fp4 = y.packs, p.x_stride = y.stride, p.x_pieces = y.columns / (y.packs ? 128 : 64);
    p.token_scales = y.row_scales;
    x_ = x_rows_ = View::contiguous(y.data, Element::of(y.dtype), x_.device, {tokens_, y.columns});
  }

  bool needs_staging(const WeightArgument& w) const {
    if (converts()) return w.has_order;
    const Shape &shape = x_rows_.shape, &strides = x_rows_.strides;
    const bool is_regular = shape.size() == 2 && shape[1] % 64 == 0 && strides[1] == 1 &&
                            (tokens_ <= 1 || (strides[0] >= shape[1] && strides[0] % 8 == 0));
    return fp8_ || scaled_fp16_ || w.has_order || !is_regular || reinterpret_cast<uintptr_t>(x_.data) % 16;
  }

  // Points `p` at x, or at a staged copy. Weights that follow each other share one where they can.
  void provide_input(LinearParams& p, const WeightArgument& w, const WeightArgument*& staged_for, uint8_t* scratch,
                     Target target) const {
    if (!needs_staging(w)) {
      p.x = x_.data, p.x_pieces = x_.shape.back() / 64;
      p.x_stride = 2 * (tokens_ > 1 ? x_rows_.strides[0] : x_.shape.back());
      return;
    }
    auto as_bytes = [&](const WeightArgument& w) { return fp8_ && target.tier->prefers_fp8(w.view.layout, tokens_); };
    float* scales = has_token_scales() ? reinterpret_cast<float*>(scratch + scales_at_) : nullptr;
    p.x = scratch, p.x_is_fp8 = as_bytes(w), p.token_scales = scales;
    p.x_stride = width(w) * (p.x_is_fp8 ? 1 : 2), p.x_pieces = p.x_stride / 128;
    if (staged_for && staged_for->order == w.order && as_bytes(*staged_for) == p.x_is_fp8) return;

    StageParams stage = {};
    stage.x = x_.as<uint16_t>(), stage.dtype = *x_.element.as_float(), stage.tokens = tokens_;
    stage.columns = x_.shape.back(), stage.column_stride = x_.strides.back();
    stage.token_dims = x_rows_.shape.size() - 1;
    std::copy_n(x_rows_.shape.begin(), stage.token_dims, stage.token_sizes);
    std::copy_n(x_rows_.strides.begin(), stage.token_dims, stage.token_strides);
    stage.staging = p.x_is_fp8     ? Staging::kFp8
                    : fp8_         ? Staging::kRoundedToFp8
                    : scaled_fp16_ ? Staging::kScaledToFp16
                                   : Staging::kCopy;
    stage.order = w.order, stage.width = width(w), stage.staged = scratch, stage.token_scales = scales;
    if (w.has_order && width(w) != w.stored_columns) fail("linear: dense weights cannot have an order of columns");
    target.tier->stage_input(stage, target.stream);
    staged_for = &w;
  }

  View x_;
  Dtype y_dtype_;
  Rounding rounding_;
  float limit_;
  RowsParams conversion_ = {};
  bool gated_, gelu_, interleaved_, fp8_, scaled_fp16_;
  const View* bias_ = nullptr;
  LinearChoice choice_;
  std::vector<WeightArgument> weights_;
  View x_rows_;
  int64_t rows_ = 0, tokens_, scales_at_, gate_at_, converted_at_, scratch_bytes_;
};

template <bool kIsPacked>
Declaration declare_linear(const char* name) {
  return Declaration({
      .name = name,
      .outputs = 1,
      .plan = [](Arguments a) { return Linear(a, kIsPacked).plan(); },
      .run = [](Arguments a, std::span<const View> results,
                Target target) { Linear(a, kIsPacked).run(results[0], results[1].as<uint8_t>(), target); },
  });
}

const Declaration declarations[] = {declare_linear<false>("linear"), declare_linear<true>("packed_linear")};

}  // namespace
}  // namespace nybble
