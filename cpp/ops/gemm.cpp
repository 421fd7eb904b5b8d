#include "ops/gemm.h"

namespace nybble {

FittedInput::FittedInput(const Strided& x, int tokens, const WeightArgument& w, Arena& arena)
    : x_(x), tokens_(tokens), width_(w.shape[1]), w_(w) {
  if (tokens <= 1) x_.row_stride = width_;
  if (w.has_order || width_ % 64 || x_.row_stride < width_ || !x_.is_aligned(width_))
    width_ = round_up<int>(w.stored_columns, 128), copy_at_ = arena.take(int64_t{2} * tokens * width_);
}

LinearParams FittedInput::gemm(uint8_t* scratch, Target target, const void* x) const {
  LinearParams p = {.w = w_.view,
                    .x = x,
                    .x_dtype = x_.dtype,
                    .x_stride = 2 * x_.row_stride,
                    .tokens = tokens_,
                    .x_pieces = width_ / 64,
                    .outputs = int(w_.view.rows)};
  if (copy_at_ < 0) return p;
  target.tier->stage_input({.x = static_cast<const uint16_t*>(x),
                            .dtype = x_.dtype,
                            .tokens = tokens_,
                            .columns = int(w_.shape[1]),
                            .token_dims = 1,
                            .token_strides = {x_.row_stride},
                            .column_stride = x_.column_stride,
                            .order = w_.order,
                            .width = width_,
                            .staged = scratch + copy_at_},
                           target.stream);
  p.x = scratch + copy_at_, p.x_stride = 2 * width_;
  return p;
}

}  // namespace nybble
