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

// The tier for a GPU, which the environment variable NYBBLE_TIER can force.
const Tier& tier_for(int device);

// For questions that all tiers answer alike.
const Tier& any_tier();

// Makes `tier` the one for every GPU, or ends that if it is null. The tests put their emulator here.
void override_tier(const Tier* tier);

}  // namespace nybble
