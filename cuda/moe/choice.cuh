// What the launchers of all layouts share.
#pragma once

#include "launch.h"
#include "moe/direct.cuh"
#include "moe/stages.cuh"

namespace nybble::NYBBLE_TIER {

Grid plan_direct(moe::DirectLaunch& launch, int device);
Grid plan_grouped(moe::GroupedLaunch& launch, int thread_groups, int tokens, int block_bytes, int device);

template <class L>
void launch_experts(const ExpertGemm& p, Stream stream);

}  // namespace nybble::NYBBLE_TIER
