#include "ops/sequences.h"

#include <cmath>

namespace nybble {

bool Named::is_batched(size_t rank, const char* axes) const {
  if (shape.size() != rank && shape.size() != rank + 1)
    fail(op, ": ", name, " has shape ", shape, ", but needs [", axes, "] or [batch, ", axes, "]");
  if (std::find(shape.end() - (rank - 1), shape.end(), 0) != shape.end())
    fail(op, ": ", name, " has shape ", shape, ", but only its batch and its tokens may be empty");
  if (size() / shape.back() >= 1 << 30 || shape.back() >= 1 << 30)
    fail(op, ": ", name, " has shape ", shape, ", but must have fewer than 2^30 rows and columns");
  return shape.size() > rank;
}

Dtype Named::activation_dtype() const {
  const auto dtype = element.as_float();
  if (!dtype || (on_gpu() && dtype == Dtype::kFloat32))
    fail<TypeError>(op, ": ", name, " is ", element.name(), ", but must be bfloat16",
                    on_gpu() ? " or float16 on a GPU; cast it first" : ", float16 or float32");
  return *dtype;
}

Dtype Named::float_dtype() const {
  if (const auto dtype = element.as_float()) return *dtype;
  fail<TypeError>(op, ": ", name, " is ", element.name(), ", but must be bfloat16, float16 or float32");
}

void Named::check_dtype_of(const Named& other) const {
  if (element != other.element)
    fail<TypeError>(op, ": ", name, " is ", element.name(), ", but must be ", other.element.name(), " like ",
                    other.name, "; cast it first");
}

void Named::check_shape(const Shape& needed, const char* why) const {
  if (shape != needed) fail(op, ": ", name, " has shape ", shape, ", but needs ", needed, ", ", why);
}

void Named::check_size_on_gpu(int64_t size, int64_t limit, const char* what) const {
  if (on_gpu() && size > limit) fail(op, ": ", name, " has shape ", shape, ", but a GPU takes at most ", limit, what);
}

float scale_from(int64_t bits, int64_t dim) {
  return bits < 0 ? static_cast<float>(1 / std::sqrt(dim)) : bit_cast<float>(static_cast<uint32_t>(bits));
}

Input::Input(const View& view, Rows rows, int64_t& scratch_bytes) : view_(view), staged_at_(scratch_bytes) {
  // Frameworks put any number in the stride of an axis of size 1.
  for (size_t i = 0; i < 3; ++i)
    if (view_.shape[i] == 1) view_.strides[i] = 0;
  // The tier is not known yet. Its native type may be bf16.
  converts_ = rows == Rows::kNative && view.element != Element::of(Dtype::kBfloat16);
  is_staged_ = view.size() && (converts_ || !fits(rows));
  if (is_staged_) scratch_bytes += view.size() / view.shape[3] * width() * 2;
}

bool Input::fits(Rows rows) const {
  const Shape &shape = view_.shape, &strides = view_.strides;
  if (shape[3] > 1 && strides[3] != 1) return false;
  return rows == Rows::kContiguous || ((shape[3] | strides[0] | strides[1] | strides[2]) % 8 == 0 &&
                                       reinterpret_cast<uintptr_t>(view_.data) % 16 == 0);
}

Heads<const uint16_t> Input::provide(uint8_t* scratch, Target target) const {
  const bool is_native = view_.element == Element::of(target.tier->native);
  if (!is_staged_ || (converts_ && is_native && fits(Rows::kAligned))) return heads_of<const uint16_t>(view_);
  const Shape& shape = view_.shape;
  StageParams p = {};
  p.x = view_.as<uint16_t>(), p.dtype = *view_.element.as_float(), p.tokens = view_.size() / shape[3];
  p.columns = shape[3], p.column_stride = view_.strides[3], p.token_dims = 3;
  std::copy_n(shape.begin(), 3, p.token_sizes);
  std::copy_n(view_.strides.begin(), 3, p.token_strides);
  p.staging = converts_ ? Staging::kNative : Staging::kCopy, p.width = width(), p.staged = scratch + staged_at_;
  target.tier->stage_input(p, target.stream);
  return {static_cast<const uint16_t*>(p.staged), shape[1] * shape[2] * width(), shape[2] * width(), width()};
}

}  // namespace nybble
