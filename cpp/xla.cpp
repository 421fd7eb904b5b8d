// One XLA FFI handler for all ops. It takes the op's name and integers as attributes. Its results are the outputs,
// scratch, and then the states, which alias their inputs.
#include <xla/ffi/api/ffi.h>

#include "bindings.h"
#include "op.h"
#include "tiers.h"

namespace ffi = xla::ffi;

namespace nybble {
namespace {

Element element_of(ffi::DataType type) {
  using enum ffi::DataType;
  constexpr std::pair<ffi::DataType, const char*> kNames[] = {{BF16, "bfloat16"}, {F16, "float16"}, {F32, "float32"},
                                                              {U8, "uint8"},      {S32, "int32"},   {S64, "int64"},
                                                              {S8, "int8"}};
  for (const auto& [known, name] : kNames)
    if (type == known) return Element::named(name);
  fail<TypeError>("nybble takes no arrays of XLA's type ", static_cast<int>(type));
}

ffi::Error handle(void* stream, ffi::RemainingArgs inputs, ffi::RemainingRets outputs, std::string_view name,
                  ffi::Span<const int64_t> attributes) try {
  const DLDevice device = {kDLCUDA, any_tier().current_device()};  // XLA has made its own current
  auto view = [&](const ffi::AnyBuffer& buffer) {
    const auto shape = buffer.dimensions();
    return View::contiguous(buffer.untyped_data(), element_of(buffer.element_type()), device,
                            {shape.begin(), shape.end()});
  };
  std::vector<View> arrays, results;
  for (size_t i = 0; i < inputs.size(); ++i) arrays.push_back(view(inputs.get<ffi::AnyBuffer>(i).value()));
  for (size_t i = 0; i < outputs.size(); ++i) results.push_back(view(*outputs.get<ffi::AnyBuffer>(i).value()));
  const Op& op = find_op(name);
  const std::span<const int64_t> integers(attributes.begin(), attributes.size());
  const std::vector<Result> planned = op.plan({arrays, integers});
  for (int i = 1; i <= op.states; ++i, results.pop_back()) {
    if (results.empty()) fail(name, ": XLA gave no result for the state");
    // Within a loop, such as that of vmap, XLA may drop the alias.
    View& state = arrays.end()[-i];
    if (state.size() && results.back().data != state.data)
      tier_for(device.device_id)
          .copy(results.back().data, state.data, state.size() * state.element.bits / 8, {device.device_id, stream});
    state = results.back();
  }
  run_op(op, arrays, integers, planned, results, stream);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::InvalidArgument(error.what());
}

XLA_FFI_DEFINE_HANDLER(kHandler, handle,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<void*>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attr<std::string_view>("op")
                           .Attr<ffi::Span<const int64_t>>("integers"),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

void* xla_handler() { return reinterpret_cast<void*>(kHandler); }

}  // namespace nybble
