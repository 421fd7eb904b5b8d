#pragma once

#include <stdexcept>

namespace nybble {

// Python sees this as a TypeError, and std::invalid_argument as a ValueError.
struct TypeError : std::runtime_error {
  using runtime_error::runtime_error;
};

}  // namespace nybble
