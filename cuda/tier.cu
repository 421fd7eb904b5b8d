#include "launch.cuh"

#define NYBBLE_QUOTE_TEXT(text) #text
#define NYBBLE_QUOTE(macro) NYBBLE_QUOTE_TEXT(macro)

namespace nybble::NYBBLE_TIER {

Tier tier() {
  return {
      .name = NYBBLE_QUOTE(NYBBLE_TIER),
      .oldest = NYBBLE_TIER_VERSION,
      .newest = NYBBLE_TIER_NEWEST,
      .pack = pack,
      .decode = decode,
      .read = read,
  };
}

}  // namespace nybble::NYBBLE_TIER
