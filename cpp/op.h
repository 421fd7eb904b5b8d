// An op is declared once, as a plan and a run over arrays and integers. The Python call, the XLA handler and the torch
// custom op are all generic over that.
#pragma once

#include <span>

#include "tier.h"
#include "view.h"

namespace nybble {

// Hands out an op's arrays and integers in the order in which Python listed them.
class Arguments {
 public:
  Arguments(std::span<const View> arrays, std::span<const int64_t> integers) : arrays_(arrays), integers_(integers) {}

  const View& array() { return take(arrays_); }
  int64_t integer() { return take(integers_); }
  int64_t next_integer() const { return Arguments(*this).integer(); }
  const View* optional() { return integer() ? &array() : nullptr; }  // an integer says whether it is there
  float real() { return bit_cast<float>(static_cast<uint32_t>(integer())); }
  bool has_more() const { return !arrays_.empty() || !integers_.empty(); }

  template <class Enum>
  Enum choice(Enum last) {
    const int64_t value = integer();
    if (value < 0 || value > static_cast<int64_t>(last)) fail("an op was given the unknown option ", value);
    return static_cast<Enum>(value);
  }

 private:
  template <class T>
  static const T& take(std::span<const T>& items) {
    if (items.empty()) fail("an op was given too few arguments");
    const T& first = items.front();
    items = items.subspan(1);
    return first;
  }

  std::span<const View> arrays_;
  std::span<const int64_t> integers_;
};

struct Result {
  Element element;
  Shape shape;
  bool strided_rows = false;  // whether the op takes an `out` with gaps between its rows
};

// Where an op runs. There is no tier on the host.
struct Target {
  const Tier* tier;
  Stream stream;
};

struct Op {
  const char* name;
  int outputs;     // the results after these are scratch
  int states = 0;  // so many of the last arrays are updated in place, and Python returns them after the outputs

  // Checks the arguments, whose data may be null, and describes the results.
  std::vector<Result> (*plan)(Arguments);
  void (*run)(Arguments, std::span<const View> results, Target);
};

// A static one of these adds an op to the list.
struct Declaration {
  explicit Declaration(Op op);
};

// For a class that is made from the arguments, and has `plan()` and `run(results, target)`.
template <class Call>
Declaration declare(const char* name, int outputs, int states = 0) {
  return Declaration({name, outputs, states, [](Arguments a) { return Call(a).plan(); },
                      [](Arguments a, std::span<const View> results, Target target) { Call(a).run(results, target); }});
}

const std::vector<Op>& declared_ops();
const Op& find_op(std::string_view name);

// Checks that the arrays share a device, that states have memory of their own, and that the results, of which the last
// may be missing, are as planned.
void check_op(const Op& op, std::span<const View> arrays, std::span<const Result> plan, std::span<const View> results);

// Checks likewise, and runs the op.
void run_op(const Op& op, std::span<const View> arrays, std::span<const int64_t> integers, std::span<const Result> plan,
            std::span<const View> results, void* stream);

}  // namespace nybble
