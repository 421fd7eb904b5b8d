// The tiers that were built, and the choice among them.
#pragma once

#include <string>
#include <vector>

#include "tier.h"

namespace nybble {

// Best first.
const std::vector<Tier>& built_tiers();

// The tier named `forced`, or if that is empty the best for a compute capability of 10 * major + minor.
const Tier& choose_tier(int capability, const std::string& forced);

}  // namespace nybble
