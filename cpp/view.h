// A typed, strided view of someone else's memory.
#pragma once

#include <dlpack/dlpack.h>

#include <algorithm>
#include <optional>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "errors.h"
#include "portable.h"

namespace nybble {

template <class Error = std::invalid_argument, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

// Sizes or strides. A call makes dozens of these, and on the heap they would take a tenth of its time.
class Shape {
 public:
  static constexpr size_t kCapacity = 12;

  Shape() = default;
  Shape(std::initializer_list<int64_t> values) { append(values); }
  Shape(const int64_t* first, const int64_t* last) { append(std::span(first, last)); }

  size_t size() const { return size_; }
  bool empty() const { return !size_; }
  const int64_t* begin() const { return values_; }
  const int64_t* end() const { return values_ + size_; }
  int64_t operator[](size_t i) const { return values_[i]; }
  int64_t& operator[](size_t i) { return values_[i]; }
  int64_t back() const { return values_[size_ - 1]; }
  int64_t& back() { return values_[size_ - 1]; }
  bool operator==(const Shape& other) const { return std::ranges::equal(*this, other); }

  void push_back(int64_t value) {
    if (size_ == kCapacity) fail("an array has more than ", kCapacity, " dimensions; reshape it");
    values_[size_++] = value;
  }
  void append(std::span<const int64_t> values) {
    for (const int64_t value : values) push_back(value);
  }
  void append(std::initializer_list<int64_t> values) { append(std::span(values)); }

 private:
  int64_t values_[kCapacity] = {};
  size_t size_ = 0;
};

std::ostream& operator<<(std::ostream& stream, const Shape& shape);

// The type of an array's elements.
struct Element : DLDataType {
  static Element named(std::string_view name);
  static Element of(Dtype dtype);

  std::string name() const;
  std::optional<Dtype> as_float() const;
  bool operator==(const Element& other) const {
    return code == other.code && bits == other.bits && lanes == other.lanes;
  }
};

constexpr Element kUint8 = {kDLUInt, 8, 1}, kInt32 = {kDLInt, 32, 1}, kFloat32 = {kDLFloat, 32, 1};

struct View {
  void* data;  // null while only shapes are being worked out
  Element element;
  DLDevice device;
  Shape shape, strides;  // strides count elements

  static View of(const DLTensor& tensor);
  static View contiguous(void* data, Element element, DLDevice device, const Shape& shape);

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
  bool on_gpu() const { return device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged; }
  std::string place() const;
  int64_t size() const;
  bool is_contiguous() const;
  bool has_regular_rows() const;  // contiguous, and evenly spaced
  bool overlaps(const View& other) const;

  // The same elements with all but the last `kept` dimensions merged as far as their strides allow, into at least one.
  View merged(size_t kept) const;
};

// The same elements, with an axis of size 1 at this place.
View with_axis(const View& view, size_t axis);

}  // namespace nybble
