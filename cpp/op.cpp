#include "op.h"

#include <cfenv>

#include "tiers.h"

namespace nybble {
namespace {

std::vector<Op>& ops() {
  static std::vector<Op> list;
  return list;
}

bool is_aligned(const View& view) {
  return view.element.bits < 8 || reinterpret_cast<uintptr_t>(view.data) % (view.element.bits / 8) == 0;
}

void check_result(const Op& op, const View& result, const Result& planned, std::span<const View> arrays) {
  if (result.element != planned.element)
    fail<TypeError>(op.name, ": out is ", result.element.name(), ", but must be ", planned.element.name());
  if (result.shape != planned.shape) fail(op.name, ": out has shape ", result.shape, ", but needs ", planned.shape);
  if (!is_aligned(result)) fail(op.name, ": out is not aligned to the size of its elements; give it memory of its own");
  if (!result.is_contiguous() && !(planned.strided_rows && result.has_regular_rows()))
    fail(op.name, ": out has strides ", result.strides, ", but must be contiguous",
         planned.strided_rows ? " along its rows, which must be evenly spaced" : "");
  for (const View& array : arrays)
    if (result.overlaps(array)) fail(op.name, ": out overlaps an input; give it memory of its own");
}

void check_states(const Op& op, std::span<const View> arrays) {
  for (size_t i = arrays.size() - op.states; i < arrays.size(); ++i) {
    if (!is_aligned(arrays[i]))
      fail(op.name, ": state is not aligned to the size of its elements; give it memory of its own");
    for (const View& other : arrays.first(i))
      if (arrays[i].overlaps(other)) fail(op.name, ": state overlaps another input; give it memory of its own");
  }
}

// Formats dequantize through subnormal numbers, which XLA's threads flush to zero, and torch's if they are told to.
class DefaultFloats {
 public:
  DefaultFloats() { std::fegetenv(&callers_), std::fesetenv(FE_DFL_ENV); }
  ~DefaultFloats() { std::fesetenv(&callers_); }
  DefaultFloats(const DefaultFloats&) = delete;

 private:
  std::fenv_t callers_;
};

}  // namespace

Declaration::Declaration(Op op) { ops().push_back(op); }

const std::vector<Op>& declared_ops() { return ops(); }

const Op& find_op(std::string_view name) {
  for (const Op& op : ops())
    if (name == op.name) return op;
  fail("there is no op named ", name);
}

void check_op(const Op& op, std::span<const View> arrays, std::span<const Result> plan, std::span<const View> results) {
  if (results.size() > plan.size()) fail(op.name, ": got ", results.size(), " results, but has ", plan.size());
  const View& first = arrays.front();
  for (const auto& views : {arrays, results}) {
    for (const View& view : views) {
      if (view.on_gpu() != first.on_gpu() || (view.on_gpu() && view.device.device_id != first.device.device_id))
        fail(op.name, ": arrays are on both ", first.place(), " and ", view.place(),
             "; move them to one device, a Weight with w.to(x)");
    }
  }
  if (op.states) check_states(op, arrays);
  for (const View& array : arrays)
    if (!is_aligned(array)) fail(op.name, ": an input is not aligned to the size of its elements; copy it first");
  for (size_t i = 0; i < results.size(); ++i) check_result(op, results[i], plan[i], arrays);
}

void run_op(const Op& op, std::span<const View> arrays, std::span<const int64_t> integers, std::span<const Result> plan,
            std::span<const View> results, void* stream) {
  if (results.size() != plan.size()) fail(op.name, ": got ", results.size(), " results, but needs ", plan.size());
  check_op(op, arrays, plan, results);
  const View& first = arrays.front();
  const int device = first.device.device_id;
  if (first.on_gpu()) return op.run({arrays, integers}, results, {&tier_for(device), {device, stream}});
  const DefaultFloats scope;
  op.run({arrays, integers}, results, {nullptr, {device, stream}});
}

}  // namespace nybble
