// A typed, strided view of someone else's memory.
#pragma once

#include <dlpack/dlpack.h>

#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "portable.h"

namespace nybble {

using Shape = std::vector<int64_t>;

// Python sees this as a TypeError, and std::invalid_argument as a ValueError.
struct TypeError : std::runtime_error {
  using runtime_error::runtime_error;
};

std::ostream& operator<<(std::ostream& stream, const Shape& shape);

template <class Error = std::invalid_argument, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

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
  static View contiguous(void* data, Element element, DLDevice device, Shape shape);

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
  bool on_gpu() const { return device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged; }
  std::string place() const;
  int64_t size() const;
  bool is_contiguous() const;
  bool overlaps(const View& other) const;

  // The same elements with all but the last `kept` dimensions merged as far as their strides allow, into at least one.
  View merged(size_t kept) const;
};

}  // namespace nybble
