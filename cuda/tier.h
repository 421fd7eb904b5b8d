// The whole interface between the host code and a tier's static library.
#pragma once

#include "attention/attention.h"
#include "attention/compress.h"
#include "attention/indexer.h"
#include "attention/listed.h"
#include "attention/paged.h"
#include "calibration/calibration.h"
#include "collectives/collectives.h"
#include "heads/head_linear.h"
#include "hyper/hyper.h"
#include "linear/linear.h"
#include "linear/mixed.h"
#include "moe/moe.h"
#include "ngram/ngram.h"
#include "recurrent/recurrent.h"
#include "rows/layer_norm.h"
#include "sampling/sampling.h"
#include "weights/quantize.h"

namespace nybble {

namespace megakernel {
struct Launch;
}

struct Stream {
  int device;
  void* handle;
};

// X(name, Params) for each `void name(const Params&, Stream)` that a tier defines. The fields of Tier, the declarations
// in launch.h and the table in tier.cu all come from this list.
//
// Launchers enqueue work without waiting for it. They throw std::runtime_error if CUDA refuses, or TypeError for a
// dtype that the tensor cores lack.
#define NYBBLE_LAUNCHERS(X)                      \
  X(row_peaks, RowPeaks)                         \
  X(dequantize, DequantizeParams)                \
  X(gather_weight_rows, GatherWeightParams)      \
  X(gather_rows, GatherParams)                   \
  X(stage_input, StageParams)                    \
  X(run_linear, LinearParams)                    \
  X(attention, AttentionParams)                  \
  X(causal_conv, ConvParams)                     \
  X(delta_rule, DeltaRuleParams)                 \
  X(delta_steps, DeltaStepsParams)               \
  X(route, RouteParams)                          \
  X(moe_sort, SortParams)                        \
  X(moe_combine, CombineParams)                  \
  X(add_to_experts, AddendParams)                \
  X(sigmoid_gate, GateParams)                    \
  X(grouped_linear, GroupedLinearParams)         \
  X(run_moe, MoeParams)                          \
  X(convert_rows, RowsParams)                    \
  X(quantize_rows, QuantizeRowsParams)           \
  X(glu, GluParams)                              \
  X(soft_cap, SoftCapParams)                     \
  X(rms_norm, NormParams)                        \
  X(sandwich_norm, SandwichParams)               \
  X(rotate_and_cache, RotaryParams)              \
  X(cache_latents, LatentParams)                 \
  X(paged_attention, PagedParams)                \
  X(activate_low_rank, LowRankParams)            \
  X(mix_streams, MixParams)                      \
  X(mhc, MhcParams)                              \
  X(top_k, TopKParams)                           \
  X(indexed_logits, IndexedParams)               \
  X(adjust_logits, AdjustParams)                 \
  X(sample, SampleParams)                        \
  X(race, RaceParams)                            \
  X(logprobs, LogprobsParams)                    \
  X(update_tail, TailParams)                     \
  X(all_reduce, AllReduceParams)                 \
  X(all_reduce_norm, AllReduceNormParams)        \
  X(sharded_rms_norm, ShardedNormParams)         \
  X(all_gather, AllGatherParams)                 \
  X(all_argmax, AllArgmaxParams)                 \
  X(listed_attention, ListedParams)              \
  X(compress_kv, CompressParams)                 \
  X(layer_norm, LayerNormParams)                 \
  X(head_linear, HeadLinearParams)               \
  X(select_keys, SelectKeysParams)               \
  X(ngram_gate, NgramGateParams)                 \
  X(dilated_conv, DilatedConvParams)             \
  X(mixed_linear, MixedParams)                   \
  X(elementwise, calibration::ElementwiseParams) \
  X(matmul, calibration::MatmulParams)           \
  X(cholesky, calibration::CholeskyParams)       \
  X(cholesky_solve, calibration::SolveParams)    \
  X(search_scales, calibration::SearchParams)    \
  X(round_columns, calibration::RoundParams)

struct Tier {
  const char* name;
  int oldest, newest;  // compute capabilities that can run it, as 10 * major + minor
  int cuda_version;    // that compiled it, as 1000 * major + 10 * minor
  Dtype native;        // bf16, or fp16 where the tensor cores take nothing else
  bool has_fp4;
  int linear_tiles;
  int (*capability)(int device);
  int (*current_device)();
  bool (*prefers_fp8)(LayoutId, int64_t tokens);

  void (*decode)(const megakernel::Launch&, int blocks, Stream);
  void (*quantize)(const QuantizeParams&, size_t bytes, Stream);
  void (*read)(const void* memory, size_t bytes, Stream);
  void (*copy)(void* to, const void* from, size_t bytes, Stream);

#define NYBBLE_FIELD(name, Params) void (*name)(const Params&, Stream);
  NYBBLE_LAUNCHERS(NYBBLE_FIELD)
#undef NYBBLE_FIELD
};

}  // namespace nybble
