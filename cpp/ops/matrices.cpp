#include "ops/matrices.h"

namespace nybble {

void Checks::shape(const char* name, const View& view, const char* meaning, const Shape& sizes) const {
  auto fits = [](int64_t size, int64_t wanted) { return wanted < 0 || size == wanted; };
  if (!std::ranges::equal(view.shape, sizes, fits)) {
    std::ostringstream known;
    for (const int64_t& size : sizes)
      known << (&size == sizes.begin() ? ", here [" : ", ") << (size < 0 ? "any" : std::to_string(size));
    fail(name, " has shape ", view.shape, ", but must be ", meaning,
         std::ranges::max(sizes) < 0 ? "" : known.str() + "]");
  }
  if (!sizes.empty() && std::ranges::max(view.shape) >= 1 << 30)
    fail(name, " has shape ", view.shape, ", but each size must be below 2^30");
}

Strided Checks::floats(const char* name, const View& view) const {
  const auto dtype = view.element.as_float();
  if (!dtype) fail<TypeError>(name, " is ", view.element.name(), ", but must be bfloat16, float16 or float32");
  return {view.data, *dtype, view.shape.size() == 2 && view.shape[0] > 1 ? view.strides[0] : 0, view.strides.back()};
}

Strided Checks::activations(const char* name, const View& view) const {
  if (view.on_gpu() && view.element.as_float().value_or(Dtype::kFloat32) == Dtype::kFloat32)
    fail<TypeError>(name, " is ", view.element.name(), ", but must be bfloat16 or float16 on a GPU; cast it first");
  return floats(name, view);
}

Indices Checks::indices(const char* name, const View& view, int64_t limit) const {
  const bool is_wide = view.element == Element{kDLInt, 64, 1};
  if (!is_wide && view.element != kInt32)
    fail<TypeError>(name, " is ", view.element.name(), ", but must be int32 or int64");
  const int64_t row_stride = view.shape.size() == 2 ? view.strides[0] : 0;
  return {view.data, is_wide, row_stride, view.strides.back(), int(view.shape.back()), int(limit)};
}

const int32_t* Checks::int32s(const char* name, const View& view) const {
  if (view.element != kInt32) fail<TypeError>(name, " is ", view.element.name(), ", but must be int32");
  if (!view.is_contiguous()) fail(name, " has strides ", view.strides, ", but must be contiguous");
  return view.as<int32_t>();
}

const Tier& Checks::tier(Target target) const {
  if (!target.tier) fail("the kernel needs arrays on a GPU");
  return *target.tier;
}

Destination destination_of(const View& matrix) {
  const Dtype dtype = *matrix.element.as_float();
  return {matrix.data, dtype, matrix.strides[0] * size_of(dtype), int(matrix.shape[1])};
}

}  // namespace nybble
