#include "tiers.h"

#include <cstdlib>
#include <stdexcept>

namespace nybble {

#define NYBBLE_BUILT(name) \
  namespace name {         \
  Tier tier();             \
  }
#include "built_tiers.inc"
#undef NYBBLE_BUILT

const std::vector<Tier>& built_tiers() {
  static const std::vector<Tier> tiers = {
#define NYBBLE_BUILT(name) name::tier(),
#include "built_tiers.inc"
#undef NYBBLE_BUILT
  };
  return tiers;
}

const Tier& choose_tier(int capability, const std::string& forced) {
  std::string built;
  for (const Tier& tier : built_tiers()) {
    if (tier.oldest <= capability && capability <= tier.newest && (forced.empty() || forced == tier.name)) return tier;
    built += (built.empty() ? "" : ", ") + std::string(tier.name);
  }
  const std::string gpu =
      "a GPU of compute capability " + std::to_string(capability / 10) + "." + std::to_string(capability % 10);
  const std::string have = " (built: " + (built.empty() ? "none" : built) + ")";
  if (!forced.empty())
    throw std::runtime_error("NYBBLE_TIER=" + forced + " is no built tier that runs on " + gpu + have + "; unset it");
  if (capability < 80) throw std::runtime_error("nybble cannot use " + gpu + ": it needs 8.0 or newer; use the CPU");
  throw std::runtime_error("no tier was built for " + gpu + have + "; reinstall nybble with NYBBLE_ARCHS=all");
}

static const Tier* overriding_tier;

void override_tier(const Tier* tier) { overriding_tier = tier; }

const Tier& any_tier() {
  if (built_tiers().empty())
    throw std::runtime_error("nybble was built for the CPU; reinstall it with NYBBLE_ARCHS=all");
  return built_tiers().front();
}

const Tier& tier_for(int device) {
  if (overriding_tier) return *overriding_tier;
  const char* forced = std::getenv("NYBBLE_TIER");
  return choose_tier(any_tier().capability(device), forced ? forced : "");
}

}  // namespace nybble
