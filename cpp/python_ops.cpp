// Calling ops from Python, on arrays that arrive through DLPack.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "bindings.h"
#include "ops/weight.h"
#include "tiers.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nybble {
namespace {

// A capsule stays unconsumed, so its producer's destructor frees it.
const DLTensor& tensor_in(const nb::capsule& capsule, bool writes) {
  const char* name = capsule.name() ? capsule.name() : "";
  if (std::strcmp(name, "dltensor") == 0) return static_cast<DLManagedTensor*>(capsule.data())->dl_tensor;
  if (std::strcmp(name, "dltensor_versioned") != 0) fail<TypeError>("got a capsule, but not an unused one of DLPack");
  const auto* managed = static_cast<DLManagedTensorVersioned*>(capsule.data());
  if (managed->version.major != DLPACK_MAJOR_VERSION) fail<TypeError>("the DLPack capsule's version is too new");
  if (writes && managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY)
    fail("out or state is read-only; give an array that can be written");
  return managed->dl_tensor;
}

// The C exchange API of an array's class, which takes a tenth of the time of a capsule and knows the current stream.
const DLPackExchangeAPI* exchange_api(nb::handle array) {
  static std::vector<std::pair<nb::handle, const DLPackExchangeAPI*>> known;  // the types are kept alive for ever
  for (const auto& [type, api] : known)
    if (array.type().is(type)) return api;
  const nb::object capsule = nb::getattr(array.type(), "__dlpack_c_exchange_api__", nb::none());
  if (!nb::isinstance<nb::capsule>(capsule)) return nullptr;
  const auto* api = static_cast<const DLPackExchangeAPI*>(nb::borrow<nb::capsule>(capsule).data());
  if (api->header.version.major != DLPACK_MAJOR_VERSION || !api->dltensor_from_py_object_no_sync) return nullptr;
  known.emplace_back(array.type().inc_ref(), api);
  return api;
}

// Valid for as long as `array` lives.
View borrow(nb::handle array, bool writes = false) {
  if (const Borrowed* view; nb::try_cast(array, view, /*convert=*/false) && view) return *view;
  if (nb::isinstance<nb::capsule>(array)) return View::of(tensor_in(nb::borrow<nb::capsule>(array), writes));
  const DLPackExchangeAPI* api = exchange_api(array);
  if (!api) fail<TypeError>("got a ", nb::inst_name(array).c_str(), ", but need a DLPack capsule");
  DLTensor tensor;
  if (api->dltensor_from_py_object_no_sync(array.ptr(), &tensor)) throw nb::python_error();
  return View::of(tensor);
}

std::vector<View> borrow_all(const nb::list& arrays) {
  std::vector<View> views;
  views.reserve(arrays.size());
  for (const nb::handle array : arrays) views.push_back(borrow(array));
  return views;
}

void* current_stream(nb::handle array, const View& view) {
  void* stream = nullptr;
  if (!view.on_gpu()) return stream;
  const DLPackExchangeAPI* api = exchange_api(array);
  if (!api) fail("the current stream of these arrays is unknown; pass stream=");
  if (api->current_work_stream(kDLCUDA, view.device.device_id, &stream)) throw nb::python_error();
  return stream;
}

nb::tuple as_tuple(const Shape& shape) { return nb::tuple(nb::cast(std::vector(shape.begin(), shape.end()))); }

nb::tuple describe(const Result& result) { return nb::make_tuple(as_tuple(result.shape), result.element.name()); }

// Given `outs`, it also checks them and the devices as a run would.
nb::list plan(const Op& op, const nb::list& arrays, const std::vector<int64_t>& integers,
              const std::optional<nb::list>& outs) {
  const std::vector<View> views = borrow_all(arrays);
  const std::vector<Result> planned = op.plan({views, integers});
  if (outs) check_op(op, views, planned, borrow_all(*outs));
  nb::list described;
  for (const Result& result : planned) described.append(describe(result));
  return described;
}

// `outs` may hold the first results. allocate(shape, dtype) makes each of the others, except for empty scratch.
void run(const Op& op, const nb::list& arrays, const std::vector<int64_t>& integers, const nb::list& outs,
         nb::handle allocate, std::optional<uintptr_t> stream) {
  const std::vector<View> views = borrow_all(arrays);
  const std::vector<Result> planned = op.plan({views, integers});
  std::vector<nb::object> allocated;
  std::vector<View> results;
  results.reserve(planned.size());
  for (size_t i = 0; i < planned.size(); ++i) {
    if (i < outs.size()) {
      results.push_back(borrow(outs[i], true));
    } else if (static_cast<int>(i) >= op.outputs && planned[i].shape[0] == 0) {
      results.push_back(View::contiguous(nullptr, planned[i].element, views[0].device, planned[i].shape));
    } else {
      results.push_back(borrow(allocated.emplace_back(allocate(*describe(planned[i]))), true));
    }
  }
  void* handle = stream ? reinterpret_cast<void*>(*stream) : current_stream(arrays[0], views[0]);
  const Unlocked unlocked;
  run_op(op, views, integers, planned, results, handle);
}

Borrowed view_of_address(uintptr_t address, const std::vector<int64_t>& sizes, std::string_view dtype,
                         std::optional<int> device, const std::optional<std::vector<int64_t>>& byte_strides) {
  const Shape shape(sizes.data(), sizes.data() + sizes.size());
  const DLDevice where = {device ? kDLCUDA : kDLCPU, device.value_or(0)};
  View view = View::contiguous(reinterpret_cast<void*>(address), Element::named(dtype), where, shape);
  const int64_t bytes = view.element.bits / 8;
  for (size_t i = 0; byte_strides && i < view.shape.size(); ++i) {
    if (byte_strides->at(i) % bytes && view.shape[i] > 1)
      fail("an array's strides are not whole elements; make it contiguous");
    view.strides[i] = byte_strides->at(i) / bytes;
  }
  return {std::move(view), {}};
}

// A DLPack capsule that keeps `owner` alive.
nb::object to_capsule(const Borrowed& view, nb::handle owner) {
  const std::vector<size_t> shape(view.shape.begin(), view.shape.end());
  const nb::dlpack::dtype dtype = {view.element.code, view.element.bits, view.element.lanes};
  return nb::cast(nb::ndarray<>(view.data, shape.size(), shape.data(), owner, view.strides.begin(), dtype,
                                view.device.device_type, view.device.device_id),
                  nb::rv_policy::reference);
}

void bind_view(nb::module_& m) {
  nb::class_<Borrowed>(m, "View")
      .def(
          "__init__",
          [](Borrowed* self, nb::handle array, std::optional<std::string_view> dtype, bool writes) {
            View view = borrow(array, writes);
            const Element element = dtype ? Element::named(*dtype) : view.element;
            if (element.bits != view.element.bits) fail<TypeError>("cannot view ", view.element.name(), " as ", *dtype);
            view.element = element;
            new (self) Borrowed{std::move(view), nb::borrow(array)};
          },
          "array"_a, "dtype"_a = nb::none(), "writes"_a = false)
      .def_static("from_address", view_of_address, "address"_a, "shape"_a, "dtype"_a, "device"_a.none(),
                  "byte_strides"_a = nb::none())
      .def("to_capsule", to_capsule, "owner"_a)
      .def_prop_ro("address", [](const Borrowed& view) { return reinterpret_cast<uintptr_t>(view.data); })
      .def_prop_ro("dtype", [](const Borrowed& view) { return view.element.name(); })
      .def_prop_ro(
          "device",
          [](const Borrowed& view) { return view.on_gpu() ? std::optional(view.device.device_id) : std::nullopt; })
      .def_prop_ro("shape", [](const Borrowed& view) { return as_tuple(view.shape); })
      .def_prop_ro("strides", [](const Borrowed& view) { return as_tuple(view.strides); });
}

}  // namespace

void bind_ops(nb::module_ m) {
  // torch and JAX keep our Python modules, and the objects that they hold, alive past the interpreter's end.
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr& pointer, void*) {
    try {
      std::rethrow_exception(pointer);
    } catch (const TypeError& error) {
      PyErr_SetString(PyExc_TypeError, error.what());
    }
  });
  bind_view(m);

  nb::class_<Op>(m, "Op")
      .def_ro("name", &Op::name)
      .def_ro("outputs", &Op::outputs)
      .def_ro("states", &Op::states)
      .def("plan", plan, "arrays"_a, "integers"_a, "outs"_a = nb::none())
      .def("run", run, "arrays"_a, "integers"_a, "outs"_a, "allocate"_a.none(), "stream"_a.none());
  m.def("ops", declared_ops);
  m.def("xla_handler", [] { return nb::capsule(xla_handler()); });

  nb::class_<LayoutInfo>(m, "Layout")
      .def_ro("name", &LayoutInfo::name)
      .def_ro("columns", &LayoutInfo::columns)
      .def_ro("block_bytes", &LayoutInfo::block_bytes)
      .def_ro("scale_bytes", &LayoutInfo::scale_bytes)
      .def_ro("code_width", &LayoutInfo::code_width)
      .def_ro("code_bytes", &LayoutInfo::code_bytes);
  m.def("layouts", [] {
    std::vector<LayoutInfo> all;
    for (int id = 0; id < static_cast<int>(LayoutId::kCount); ++id) all.push_back(describe_layout(LayoutId(id)));
    return all;
  });
}

}  // namespace nybble
