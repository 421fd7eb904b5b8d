// clang-format off
#include "device.h"
#include "runtime.cuh"
// clang-format on

#include <stdexcept>

#include "formats/visit.cuh"
#include "moe/launcher.cuh"

namespace nybble::NYBBLE_TIER {

// As in linear.cpp, only a few layouts are compiled.
template <class L>
  requires(L::kId != LayoutId::bf16 && L::kId != NativeLayout::kId && L::kId != LayoutId::e2m1_e4m3_16 &&
           L::kId != LayoutId::e4m3_fp32_128 && L::kId != LayoutId::int4_128 && L::kId != LayoutId::q6_k &&
           L::kId != LayoutId::iq3_s)
void launch_experts(const ExpertGemm&, Stream) {
  throw std::runtime_error("left out of the emulator");
}

}  // namespace nybble::NYBBLE_TIER

#include "moe/choice.cu"
#include "moe/layer.cu"
#include "moe/routing.cu"
