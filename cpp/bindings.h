// The parts of nybble._core.
#pragma once

#include <nanobind/nanobind.h>

#include "view.h"

namespace nybble {

// A view that keeps its array alive.
struct Borrowed : View {
  nanobind::object owner;
};

// Gives Python the decode plan's constants, its enums, and its structs as descriptions of NumPy dtypes.
void bind_plan(nanobind::module_ plan);

void bind_ops(nanobind::module_ module);
void bind_ngram(nanobind::module_ module);

void* xla_handler();

}  // namespace nybble
