// The whole interface between the host code and a tier's static library.
#pragma once

#include "attention/attention.h"
#include "attention/paged.h"
#include "collectives/collectives.h"
#include "hyper/hyper.h"
#include "linear/linear.h"
#include "megakernel/plan.h"
#include "moe/moe.h"
#include "prefill/prefill.h"
#include "recurrent/recurrent.h"
#include "sampling/sampling.h"
#include "weights/pack.h"
#include "weights/quantize.h"

namespace nybble {

struct Stream {
  int device;
  void* handle;
};

// Launchers enqueue work without waiting for it, and throw std::runtime_error if CUDA refuses, or TypeError for a
// dtype that the tensor cores lack.
struct Tier {
  const char* name;
  int oldest, newest;  // compute capabilities that can run it, as 10 * major + minor
  int cuda_version;    // that compiled it, as 1000 * major + 10 * minor
  Dtype native;        // bf16, or fp16 where the tensor cores take nothing else
  bool has_fp4;
  int (*capability)(int device);
  int (*current_device)();

  void (*pack)(const PackParams&, Stream);
  void (*decode)(const megakernel::Launch&, int blocks, Stream);
  void (*prefill)(const megakernel::Prefill&, Stream);
  void (*read)(const void* memory, size_t bytes, Stream);
  void (*copy)(void* to, const void* from, size_t bytes, Stream);

  void (*row_peaks)(const RowPeaks&, Stream);
  void (*quantize)(const QuantizeParams&, size_t bytes, Stream);
  void (*dequantize)(const DequantizeParams&, Stream);

  void (*stage_input)(const StageParams&, Stream);
  void (*linear)(const LinearParams&, Stream);
  bool (*prefers_fp8)(LayoutId, int64_t tokens);
  int linear_tiles;

  void (*attention)(const AttentionParams&, Stream);
  void (*causal_conv)(const ConvParams&, Stream);
  void (*delta_rule)(const DeltaRuleParams&, Stream);

  void (*route)(const RouteParams&, Stream);
  void (*moe_sort)(const SortParams&, Stream);
  void (*moe_combine)(const CombineParams&, Stream);
  void (*sigmoid_gate)(const GateParams&, Stream);
  void (*grouped_linear)(const GroupedLinearParams&, Stream);
  void (*moe)(const MoeParams&, Stream);

  void (*convert_rows)(const RowsParams&, Stream);
  void (*quantize_rows)(const QuantizeRowsParams&, Stream);
  void (*rms_norm)(const NormParams&, Stream);
  void (*rotate_and_cache)(const RotaryParams&, Stream);
  void (*cache_latents)(const LatentParams&, Stream);
  void (*paged_attention)(const PagedParams&, Stream);
  void (*delta_steps)(const DeltaStepsParams&, Stream);
  void (*activate_low_rank)(const LowRankParams&, Stream);
  void (*mix_streams)(const MixParams&, Stream);
  void (*mhc)(const MhcParams&, Stream);
  void (*top_k)(const TopKParams&, Stream);
  void (*indexed_logits)(const IndexedParams&, Stream);
  void (*sample)(const SampleParams&, Stream);
  void (*update_tail)(const TailParams&, Stream);

  void (*all_reduce)(const AllReduceParams&, Stream);
  void (*all_reduce_norm)(const AllReduceNormParams&, Stream);
  void (*sharded_rms_norm)(const ShardedNormParams&, Stream);
  void (*all_gather)(const AllGatherParams&, Stream);
  void (*all_argmax)(const AllArgmaxParams&, Stream);
};

}  // namespace nybble
