#include "linear/launcher.cuh"

namespace nybble::NYBBLE_TIER {

NYBBLE_NESTED_LAYOUTS(NYBBLE_INSTANTIATE)

}  // namespace nybble::NYBBLE_TIER
