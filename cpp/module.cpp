// nybble._core: private to the Python package.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <stdexcept>

#include "bindings.h"
#include "megakernel/plan.h"
#include "tiers.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

template <class Record>
Record from_bytes(const nb::bytes& bytes) {
  Record record;
  if (bytes.size() != sizeof record) throw std::invalid_argument("expected the bytes of one record");
  std::memcpy(&record, bytes.data(), sizeof record);
  return record;
}

void decode(const Tier& tier, const nb::bytes& bytes, int blocks, Stream stream) {
  const auto launch = from_bytes<megakernel::Launch>(bytes);
  const Unlocked unlocked;
  tier.decode(launch, blocks, stream);
}

}  // namespace
}  // namespace nybble

NB_MODULE(_core, m) {
  using namespace nybble;
  bind_plan(m.def_submodule("plan"));
  bind_ops(m);
  bind_ngram(m);

  nb::class_<Stream>(m, "Stream").def("__init__", [](Stream* self, int device, uintptr_t handle) {
    new (self) Stream{device, reinterpret_cast<void*>(handle)};
  });

  nb::class_<Tier>(m, "Tier")
      .def_ro("name", &Tier::name)
      .def_ro("linear_tiles", &Tier::linear_tiles)
      .def_ro("cuda_version", &Tier::cuda_version)
      .def_prop_ro("has_bf16", [](const Tier& tier) { return tier.native == Dtype::kBfloat16; })
      .def("decode", decode, "launch"_a, "blocks"_a, "stream"_a)
      .def("read", [](const Tier& tier, uintptr_t address, size_t bytes, Stream stream) {
        tier.read(reinterpret_cast<const void*>(address), bytes, stream);
      });
  m.def("override_tier", [](uintptr_t address) {
    const auto* tier = reinterpret_cast<const Tier*>(address);
    override_tier(tier);
    return tier ? nb::cast(*tier) : nb::none();
  });
  m.def("collective_bytes", [](int64_t max_bytes) { return Peers{.max_bytes = max_bytes}.buffer_bytes(); });
  m.def("built_tiers", built_tiers);
  m.def("choose_tier", choose_tier, "capability"_a, "forced"_a);
}
