#include "linear/launcher.cuh"

namespace nybble::NYBBLE_TIER {

NYBBLE_INTEGER_LAYOUTS(NYBBLE_INSTANTIATE)

}  // namespace nybble::NYBBLE_TIER
