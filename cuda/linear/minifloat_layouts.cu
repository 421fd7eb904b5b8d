#include "linear/launcher.cuh"

namespace nybble::NYBBLE_TIER {

NYBBLE_MINIFLOAT_LAYOUTS(NYBBLE_INSTANTIATE)

}  // namespace nybble::NYBBLE_TIER
