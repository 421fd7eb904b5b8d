#include "ops/pools.h"

namespace nybble {

StatePool read_pool(const Checks& checks, const char* name, const View& view, const char* meaning, const Shape& sizes) {
  if (view.element != kFloat32) checks.fail<TypeError>(name, " is ", view.element.name(), ", but must be float32");
  checks.shape(name, view, meaning, sizes);
  View slot = view;
  slot.shape[0] = 1;
  if (view.size() && (!slot.is_contiguous() || (view.shape[0] > 1 && view.strides[0] < slot.size())))
    checks.fail(name, " has strides ", view.strides,
                ", but each slot must be contiguous and apart from the others, since it is updated in place");
  return {view.as<float>(), view.shape[0] > 1 ? view.strides[0] : 0, int(view.shape[0])};
}

Indices read_checkpoints(const Checks& checks, const View* checkpoints, int sequences, int slots) {
  if (!checkpoints) return {};
  checks.shape("checkpoints", *checkpoints, "[sequences, 2]", {sequences, 2});
  return checks.indices("checkpoints", *checkpoints, slots);
}

Strided read_dt_bias(const Checks& checks, const View& bias, int64_t heads, int64_t key_dim) {
  const bool is_flat = bias.shape.size() == 1;
  checks.shape("dt_bias", bias, "[heads], [heads, key] or [heads * key]",
               !is_flat ? Shape{heads, key_dim} : Shape{bias.size() == heads * key_dim ? heads * key_dim : heads});
  Strided rows = checks.floats("dt_bias", bias);
  if (is_flat) rows.row_stride = bias.strides[0] * (bias.size() / heads), rows.column_stride *= bias.size() != heads;
  return rows;
}

Division::Division(const Checks& checks, std::optional<int64_t> batch, int64_t tokens, const View* offsets,
                   const View* slots, int64_t otherwise)
    : sequences{.tokens = int(tokens)}, is_ragged(offsets), is_batched_(batch) {
  if (offsets) {
    if (batch) checks.fail("offsets need arrays without a batch axis; merge the batch into the tokens");
    sequences.offsets = checks.index_list("offsets", *offsets, "[sequences + 1]", -1, tokens);
    sequences.count = sequences.offsets.columns - 1;
    if (sequences.count < 0) checks.fail("offsets is empty, but must be [sequences + 1]");
    return;
  }
  sequences.count = batch.value_or(slots && !slots->shape.empty() ? slots->shape[0] : otherwise);
  if (batch) return;
  if (sequences.count ? tokens % sequences.count : tokens)
    checks.fail("there are ", tokens, " tokens, which ", sequences.count,
                " sequences cannot share equally; pass offsets");
  sequences.tokens /= greatest(sequences.count, 1);
}

}  // namespace nybble
