// What launchers describe their work with, and the launchers that each tier defines.
#pragma once

#include "tier.h"

namespace nybble {

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
  bool cooperative = false;
  bool overlaps = false;  // it may start before the previous kernel ends: see ptx/cluster.cuh
};

// Four dimensions of 8-byte elements, the fastest first, for Hopper's copy engine.
struct TensorShape {
  const void* data;
  int64_t sizes[4];
  int64_t strides[3];  // in bytes
  int32_t box[4];
  bool swizzled;  // rows of 128 bytes, as wgmma reads them
};

namespace NYBBLE_TIER {

void pack(const PackParams&, Stream);
void decode(const megakernel::Launch&, int blocks, Stream);
void prefill(const megakernel::Prefill&, Stream);
void read(const void* memory, size_t bytes, Stream);
void row_peaks(const RowPeaks&, Stream);
void quantize(const QuantizeParams&, size_t bytes, Stream);
void dequantize(const DequantizeParams&, Stream);
void stage_input(const StageParams&, Stream);
void run_linear(const LinearParams&, Stream);
bool prefers_fp8(LayoutId, int64_t tokens);
int linear_tiles();
void attention(const AttentionParams&, Stream);
void causal_conv(const ConvParams&, Stream);
void delta_rule(const DeltaRuleParams&, Stream);
void route(const RouteParams&, Stream);
void moe_sort(const SortParams&, Stream);
void moe_combine(const CombineParams&, Stream);
void sigmoid_gate(const GateParams&, Stream);
void grouped_linear(const GroupedLinearParams&, Stream);
void run_moe(const MoeParams&, Stream);
void convert_rows(const RowsParams&, Stream);
void quantize_rows(const QuantizeRowsParams&, Stream);
void rms_norm(const NormParams&, Stream);
void rotate_and_cache(const RotaryParams&, Stream);
void cache_latents(const LatentParams&, Stream);
void paged_attention(const PagedParams&, Stream);
void delta_steps(const DeltaStepsParams&, Stream);
void activate_low_rank(const LowRankParams&, Stream);
void mix_streams(const MixParams&, Stream);
void mhc(const MhcParams&, Stream);
void top_k(const TopKParams&, Stream);
void indexed_logits(const IndexedParams&, Stream);
void sample(const SampleParams&, Stream);
void update_tail(const TailParams&, Stream);
void all_reduce(const AllReduceParams&, Stream);
void all_reduce_norm(const AllReduceNormParams&, Stream);
void sharded_rms_norm(const ShardedNormParams&, Stream);
void all_gather(const AllGatherParams&, Stream);
void all_argmax(const AllArgmaxParams&, Stream);

}  // namespace NYBBLE_TIER
}  // namespace nybble
