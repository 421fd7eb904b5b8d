#pragma once

#include <nanobind/nanobind.h>

namespace nybble {

// Gives Python the decode plan's constants, its enums, and its structs as descriptions of NumPy dtypes.
void bind_plan(nanobind::module_ plan);

}  // namespace nybble
