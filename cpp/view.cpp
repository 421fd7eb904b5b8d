#include "view.h"

#include <cstring>
#include <stdexcept>

namespace nb = nanobind;

namespace nybble {
namespace {

constexpr struct {
  const char* name;
  DLDataType dtype;
} kDtypes[] = {{"bfloat16", {kDLBfloat, 16, 1}}, {"float16", {kDLFloat, 16, 1}}, {"float32", {kDLFloat, 32, 1}}};

std::vector<int64_t> contiguous_strides(const std::vector<int64_t>& shape) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t i = shape.size(); i-- > 1;) strides[i - 1] = strides[i] * shape[i];
  return strides;
}

const DLTensor& tensor_in(const nb::capsule& capsule) {
  const char* name = capsule.name() ? capsule.name() : "";
  if (std::strcmp(name, "dltensor") == 0) return static_cast<DLManagedTensor*>(capsule.data())->dl_tensor;
  if (std::strcmp(name, "dltensor_versioned") != 0) throw nb::type_error("expected an unused DLPack capsule");
  const auto* managed = static_cast<DLManagedTensorVersioned*>(capsule.data());
  if (managed->version.major != DLPACK_MAJOR_VERSION) throw nb::type_error("the DLPack capsule's version is too new");
  return managed->dl_tensor;
}

}  // namespace

View View::from_capsule(nb::capsule capsule) {
  const DLTensor& t = tensor_in(capsule);
  std::vector<int64_t> shape(t.shape, t.shape + t.ndim);
  auto strides = t.strides ? std::vector<int64_t>(t.strides, t.strides + t.ndim) : contiguous_strides(shape);
  return {static_cast<char*>(t.data) + t.byte_offset, t.dtype, t.device, shape, strides, capsule};
}

View View::from_address(uintptr_t address, std::vector<int64_t> shape, const std::string& dtype, int device) {
  for (const auto& known : kDtypes)
    if (dtype == known.name)
      return {reinterpret_cast<void*>(address), known.dtype, {kDLCUDA, device}, shape, contiguous_strides(shape), {}};
  throw std::invalid_argument("unknown dtype " + dtype);
}

std::string View::dtype_name() const {
  for (const auto& known : kDtypes)
    if (dtype.code == known.dtype.code && dtype.bits == known.dtype.bits && dtype.lanes == 1) return known.name;
  return "DLPack type " + std::to_string(dtype.code) + " of " + std::to_string(dtype.bits) + " bits";
}

}  // namespace nybble
