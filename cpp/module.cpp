// nybble._core: private to the Python package.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <stdexcept>

#include "records.h"
#include "tiers.h"
#include "view.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

Dtype float_type(const View& view) {
  const std::string name = view.dtype_name();
  if (name == "bfloat16") return Dtype::kBfloat16;
  if (name == "float16") return Dtype::kFloat16;
  if (name == "float32") return Dtype::kFloat32;
  throw nb::type_error(("pack: the source is " + name + ", but must be bfloat16, float16 or float32").c_str());
}

void pack(const Tier& tier, const View& source, uintptr_t target, int64_t first_row, int64_t row_step, Stream stream) {
  if (source.shape.size() != 2 || source.device.device_type != kDLCUDA || source.device.device_id != stream.device)
    throw std::invalid_argument("pack: the source must be a matrix on the stream's GPU");
  tier.pack({source.data, float_type(source), source.shape[0], source.shape[1], source.strides[0], source.strides[1],
             reinterpret_cast<uint16_t*>(target), first_row, row_step},
            stream);
}

void decode(const Tier& tier, const nb::bytes& record, int blocks, Stream stream) {
  megakernel::Launch launch;
  if (record.size() != sizeof launch) throw std::invalid_argument("decode: expected the bytes of one Launch");
  std::memcpy(&launch, record.data(), sizeof launch);
  const nb::gil_scoped_release unlocked;
  tier.decode(launch, blocks, stream);
}

}  // namespace
}  // namespace nybble

NB_MODULE(_core, m) {
  using namespace nybble;
  bind_plan(m.def_submodule("plan"));

  nb::class_<View>(m, "View")
      .def_static("from_capsule", &View::from_capsule)
      .def_static("from_address", &View::from_address, "address"_a, "shape"_a, "dtype"_a, "device"_a)
      .def_prop_ro("address", [](const View& view) { return reinterpret_cast<uintptr_t>(view.data); })
      .def_prop_ro("dtype", &View::dtype_name)
      .def_ro("shape", &View::shape)
      .def_ro("strides", &View::strides);

  nb::class_<Stream>(m, "Stream").def("__init__", [](Stream* self, int device, uintptr_t handle) {
    new (self) Stream{device, reinterpret_cast<void*>(handle)};
  });

  nb::class_<Tier>(m, "Tier")
      .def_ro("name", &Tier::name)
      .def("pack", pack, "source"_a, "target"_a, "first_row"_a, "row_step"_a, "stream"_a)
      .def("decode", decode, "launch"_a, "blocks"_a, "stream"_a)
      .def("read", [](const Tier& tier, uintptr_t address, size_t bytes, Stream stream) {
        tier.read(reinterpret_cast<const void*>(address), bytes, stream);
      });
  m.def("built_tiers", built_tiers);
  m.def("choose_tier", choose_tier, "capability"_a, "forced"_a);
}
