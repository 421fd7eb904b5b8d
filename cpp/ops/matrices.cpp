#include "ops/matrices.h"

namespace nybble {

void Checks::shape(const char* name, const View& view, const char* meaning, const Shape& sizes) const {
  auto fits = [](int64_t size, int64_t wanted) { return wanted < 0 || size == wanted; };
  if (!std::ranges::equal(view.shape, sizes, fits)) {
    std::ostringstream known;
    for (const int64_t& size : sizes)
      known << (&size == sizes.begin() ? ", here [" : ", ") << (size < 0 ? "any" : std::to_string(size));
    fail(name, " has shape ", view.shape, ", but must be ", meaning,
         sizes.empty() || std::ranges::max(sizes) < 0 ? "" : known.str() + "]");
  }
  if (!sizes.empty() && std::ranges::max(view.shape) >= 1 << 30)
    fail(name, " has shape ", view.shape, ", but each size must be below 2^30");
}

Dtype Checks::float_dtype(const char* name, const View& view) const {
  const auto dtype = view.element.as_float();
  if (!dtype) fail<TypeError>(name, " is ", view.element.name(), ", but must be bfloat16, float16 or float32");
  return *dtype;
}

Strided Checks::floats(const char* name, const View& view) const {
  return {view.data, float_dtype(name, view), view.shape.size() == 2 && view.shape[0] > 1 ? view.strides[0] : 0,
          view.strides.back()};
}

Dtype Checks::activation_dtype(const char* name, const View& view) const {
  if (view.on_gpu() && view.element.as_float().value_or(Dtype::kFloat32) == Dtype::kFloat32)
    fail<TypeError>(name, " is ", view.element.name(), ", but must be bfloat16 or float16 on a GPU; cast it first");
  return float_dtype(name, view);
}

Strided Checks::activations(const char* name, const View& view) const {
  activation_dtype(name, view);
  return floats(name, view);
}

void Checks::same_dtype(const char* name, const View& view, const char* other_name, const View& other) const {
  if (view.element != other.element)
    fail<TypeError>(name, " is ", view.element.name(), ", but must be ", other.element.name(), " like ", other_name);
}

Strided Checks::vector(const char* name, const View& view, const char* meaning, int64_t size) const {
  shape(name, view, meaning, {size});
  return floats(name, view);
}

Strided Checks::rows(const char* name, const View& view) const {
  if (view.shape.empty()) fail(name, " is a single number, but must be [..., columns]");
  const View all = view.merged(1);
  Strided x = {view.data, float_dtype(name, view), all.strides.end()[-2], all.strides.back()};
  if (!view.size() || all.shape.size() == 2) return x;
  if (all.shape.size() > 3)
    fail(name, " has shape ", view.shape, " and strides ", view.strides,
         ", but its rows must lie along at most two axes; copy it first");
  x.inner = Divisor(all.shape[1]), x.leap = all.strides[0] - all.shape[1] * all.strides[1];
  return x;
}

Strided Checks::rows_like(const char* name, const View& view, const View& x) const {
  shape(name, view, "like x", x.shape);
  return rows(name, view);
}

Destination Checks::updated_rows(const char* name, const View& view) const {
  if (view.size() && !view.has_regular_rows())
    fail(name, " has strides ", view.strides, ", but must be contiguous along its rows, which must be evenly spaced");
  return destination_of(view);
}

int Checks::count_rows(const View& view) const {
  int64_t count = 1;
  for (size_t i = 0; i + 1 < view.shape.size(); ++i) count *= view.shape[i];
  if (count >= 1 << 30 || view.shape.back() >= 1 << 28)
    fail("an array has shape ", view.shape, ", but must have fewer than 2^30 rows and 2^28 columns");
  return count;
}

Indices Checks::index_list(const char* name, const View& view, const char* meaning, int64_t size, int64_t limit) const {
  shape(name, view, meaning, {size});
  return indices(name, view, limit);
}

Indices Checks::indices(const char* name, const View& view, int64_t limit) const {
  const bool is_wide = view.element == Element{kDLInt, 64, 1};
  if (!is_wide && view.element != kInt32)
    fail<TypeError>(name, " is ", view.element.name(), ", but must be int32 or int64");
  const int64_t row_stride = view.shape.size() == 2 ? view.strides[0] : 0;
  return {view.data,
          is_wide,
          row_stride,
          view.strides.back(),
          int(view.shape.back()),
          int(least<int64_t>(limit, INT32_MAX))};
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

Destination destination_of(const View& view) {
  const Dtype dtype = *view.element.as_float();
  return {view.data, dtype, view.merged(1).strides[0] * size_of(dtype), int(view.shape.back())};
}

}  // namespace nybble
