// clang-format off
#include "device.h"
#include "runtime.cuh"
// clang-format on

#include <stdexcept>

#include "linear/launcher.cuh"

namespace nybble::NYBBLE_TIER {

// A layout takes seconds to compile, so GEMMs have only enough of them to take every path through Dequantizer. The
// others differ in their traits alone, which `dequantize` runs on the host.
#define LEAVE_OUT(name, ...)                                                     \
  template <>                                                                    \
  void launch_linear<layouts::name>(const LinearParams&, LinearChoice, Stream) { \
    throw std::runtime_error("left out of the emulator");                        \
  }
// clang-format off
#if NYBBLE_TIER_VERSION >= 80  // the older tiers' engine needs it
LEAVE_OUT(fp16)
#endif
LEAVE_OUT(fp32) LEAVE_OUT(e2m1_fp16_16) LEAVE_OUT(e4m3_e8m0_32) LEAVE_OUT(int4_32)
LEAVE_OUT(int4_fp32_32) LEAVE_OUT(int8_fp32_32) LEAVE_OUT(q4_1) LEAVE_OUT(q5_0) LEAVE_OUT(q5_1) LEAVE_OUT(tq2_0)
LEAVE_OUT(q3_k) LEAVE_OUT(q5_k) LEAVE_OUT(iq4_nl) LEAVE_OUT(iq3_xxs) LEAVE_OUT(iq2_s) LEAVE_OUT(iq2_xs)
LEAVE_OUT(iq2_xxs) LEAVE_OUT(iq1_s) LEAVE_OUT(tq1_0) LEAVE_OUT(e2m1_fp16_128) LEAVE_OUT(int4_fp32_128)
LEAVE_OUT(int4_zeros_32) LEAVE_OUT(q1_0)
// clang-format on

}  // namespace nybble::NYBBLE_TIER

#include "linear/linear.cu"
#include "linear/stage.cu"
