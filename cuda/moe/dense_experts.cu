#include "moe/launcher.cuh"

namespace nybble::NYBBLE_TIER {

NYBBLE_DENSE_LAYOUTS(NYBBLE_INSTANTIATE_EXPERTS)

}  // namespace nybble::NYBBLE_TIER
