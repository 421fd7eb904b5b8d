#include "tiers.h"

#include <cstdlib>
#include <span>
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

static const Tier& choose_among(std::span<const Tier> tiers, int capability, const std::string& forced) {
  constexpr int kVolta = 70, kTuring = 75;
  std::string built, usable;
  bool forced_is_built = false;
  for (const Tier& tier : tiers) {
    const bool runs = tier.oldest <= capability && capability <= tier.newest;
    if (runs && (forced.empty() || forced == tier.name)) return tier;
    forced_is_built |= forced == tier.name;
    built += (built.empty() ? "" : ", ") + std::string(tier.name);
    if (runs) usable += (usable.empty() ? "" : " or ") + std::string(tier.name);
  }
  const std::string gpu =
      "a GPU of compute capability " + std::to_string(capability / 10) + "." + std::to_string(capability % 10);
  const std::string have = " (built: " + (built.empty() ? "none" : built) + ")";
  if (capability < kVolta)
    throw std::runtime_error("nybble cannot use " + gpu + ": it needs 7.0 or newer; use the device 'cpu'");
  if (usable.empty())  // then unsetting NYBBLE_TIER would not help
    throw std::runtime_error("no tier was built for " + gpu + have + "; reinstall nybble with NYBBLE_ARCHS=all" +
                             (capability < kTuring ? " and CUDACXX naming nvcc 12.9, since nvcc 13 omits sm_70" : ""));
  throw std::runtime_error("NYBBLE_TIER=" + forced +
                           (forced_is_built ? " cannot run on " + gpu : " was not built" + have) +
                           "; unset it, or set it to " + usable);
}

const Tier& choose_tier(int capability, const std::string& forced) {
  return choose_among(built_tiers(), capability, forced);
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
