#include "view.h"

#include <numeric>

namespace nybble {
namespace {

// The first three are in the order of Dtype.
constexpr struct {
  const char* name;
  Element element;
} kElements[] = {
    {"bfloat16", {kDLBfloat, 16, 1}},
    {"float16", {kDLFloat, 16, 1}},
    {"float32", kFloat32},
    {"float64", {kDLFloat, 64, 1}},
    {"bool", {kDLBool, 8, 1}},
    {"float8_e4m3fn", {kDLFloat8_e4m3fn, 8, 1}},
    {"float8_e5m2", {kDLFloat8_e5m2, 8, 1}},
    {"float8_e8m0fnu", {kDLFloat8_e8m0fnu, 8, 1}},
    {"uint8", kUint8},
    {"uint16", {kDLUInt, 16, 1}},
    {"uint32", {kDLUInt, 32, 1}},
    {"uint64", {kDLUInt, 64, 1}},
    {"int8", {kDLInt, 8, 1}},
    {"int16", {kDLInt, 16, 1}},
    {"int32", kInt32},
    {"int64", {kDLInt, 64, 1}},
};

Shape contiguous_strides(const Shape& shape) {
  Shape strides = shape;
  if (!shape.empty()) strides.back() = 1;
  for (size_t i = shape.size(); i-- > 1;) strides[i - 1] = strides[i] * shape[i];
  return strides;
}

// The first byte that a view covers, and the one after its last.
std::pair<intptr_t, intptr_t> extent(const View& view) {
  const int64_t bytes = view.element.bits / 8;
  intptr_t begin = reinterpret_cast<intptr_t>(view.data), end = begin + bytes;
  for (size_t i = 0; i < view.shape.size(); ++i)
    (view.strides[i] < 0 ? begin : end) += (view.shape[i] - 1) * view.strides[i] * bytes;
  return {begin, end};
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (size_t i = 0; i < shape.size(); ++i) stream << (i ? ", " : "") << shape[i];
  return stream << ']';
}

Element Element::named(std::string_view name) {
  for (const auto& known : kElements)
    if (name == known.name) return known.element;
  fail<TypeError>("nybble takes no arrays of dtype ", name);
}

Element Element::of(Dtype dtype) { return kElements[static_cast<int>(dtype)].element; }

std::string Element::name() const {
  for (const auto& known : kElements)
    if (*this == known.element) return known.name;
  return "DLPack type " + std::to_string(code) + " of " + std::to_string(bits) + " bits";
}

std::optional<Dtype> Element::as_float() const {
  for (const Dtype dtype : {Dtype::kBfloat16, Dtype::kFloat16, Dtype::kFloat32})
    if (*this == of(dtype)) return dtype;
  return {};
}

View View::of(const DLTensor& t) {
  const DLDeviceType place = t.device.device_type;
  if (place != kDLCPU && place != kDLCUDAHost && place != kDLCUDA && place != kDLCUDAManaged)
    fail("an array is on neither the CPU nor a CUDA device; move it to one");
  View view = {static_cast<char*>(t.data) + t.byte_offset, {t.dtype}, t.device, {t.shape, t.shape + t.ndim}, {}};
  view.strides = t.strides ? Shape(t.strides, t.strides + t.ndim) : contiguous_strides(view.shape);
  return view;
}

View View::contiguous(void* data, Element element, DLDevice device, const Shape& shape) {
  return {data, element, device, shape, contiguous_strides(shape)};
}

std::string View::place() const { return on_gpu() ? "cuda:" + std::to_string(device.device_id) : "the CPU"; }

int64_t View::size() const { return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()); }

bool View::is_contiguous() const {
  int64_t expected = 1;
  for (size_t i = shape.size(); i-- > 0; expected *= shape[i])
    if (shape[i] != 1 && strides[i] != expected) return size() == 0;
  return true;
}

bool View::has_regular_rows() const {
  const View rows = merged(1);
  return rows.shape.size() == 2 && (rows.shape[1] == 1 || rows.strides[1] == 1) &&
         (rows.shape[0] == 1 || rows.strides[0] >= rows.shape[1]);
}

// Views of one shape that take turns in a buffer, as keys and values may, are apart: along some axis, all that lies
// within a step of the one fits beside that of the other.
static bool interleave(const View& a, const View& b) {
  if (a.element != b.element || a.shape != b.shape || a.strides != b.strides) return false;
  const int64_t size = std::max(a.element.bits / 8, 1), distance = std::abs(a.as<char>() - b.as<char>());
  return distance % size == 0 && std::ranges::any_of(a.strides, [&](int64_t step) {
           int64_t span = 1;
           for (size_t i = 0; i < a.shape.size() && step > 0; ++i)
             if (a.strides[i] % step) span += (a.shape[i] - 1) * std::abs(a.strides[i]);
           return step > 0 && distance / size % step >= span && step - distance / size % step >= span;
         });
}

bool View::overlaps(const View& other) const {
  const auto [begin, end] = extent(*this);
  const auto [other_begin, other_end] = extent(other);
  return begin < other_end && other_begin < end && size() && other.size() && !interleave(*this, other);
}

View with_axis(const View& view, size_t axis) {
  View result = {view.data, view.element, view.device, {}, {}};
  for (size_t i = 0; i <= view.shape.size(); ++i) {
    if (i == axis) result.shape.push_back(1), result.strides.push_back(0);
    if (i < view.shape.size()) result.shape.push_back(view.shape[i]), result.strides.push_back(view.strides[i]);
  }
  return result;
}

View View::merged(size_t kept) const {
  View result = {data, element, device, {}, {}};
  result.shape.push_back(1), result.strides.push_back(0);
  for (size_t i = 0; i < shape.size(); ++i) {
    const bool merges = i + kept < shape.size();
    if (merges && shape[i] == 1) continue;
    if (merges && (result.shape.back() == 1 || result.strides.back() == shape[i] * strides[i])) {
      result.shape.back() *= shape[i], result.strides.back() = strides[i];
    } else {
      result.shape.push_back(shape[i]), result.strides.push_back(strides[i]);
    }
  }
  return result;
}

}  // namespace nybble
