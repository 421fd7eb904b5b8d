#include "linear/launcher.cuh"

namespace nybble::NYBBLE_TIER {

NYBBLE_DENSE_LAYOUTS(NYBBLE_INSTANTIATE)

}  // namespace nybble::NYBBLE_TIER
