#include <runtime.cuh>  // by the search path, on which the emulator puts its own first
#include <string>

#include "errors.h"
#include "formats/native.cuh"

#define NYBBLE_QUOTE_TEXT(text) #text
#define NYBBLE_QUOTE(macro) NYBBLE_QUOTE_TEXT(macro)

namespace nybble::NYBBLE_TIER {

void refuse_bf16(const char* op) {
  throw TypeError(std::string(op) + ": the activations are bfloat16, but the tensor cores of the tier sm_" +
                  std::to_string(Arch::kVersion) + " take only float16; cast them first");
}

Tier tier() {
  return {
      .name = NYBBLE_QUOTE(NYBBLE_TIER),
      .oldest = NYBBLE_TIER_OLDEST,
      .newest = NYBBLE_TIER_NEWEST,
      .cuda_version = CUDART_VERSION,
      .native = Arch::kNative,
      .has_fp4 = Arch::kFp4,
      .capability = capability,
      .current_device = current_device,
      .pack = pack,
      .decode = decode,
      .prefill = prefill,
      .read = read,
      .copy = copy_memory,
      .row_peaks = row_peaks,
      .quantize = quantize,
      .dequantize = dequantize,
      .stage_input = stage_input,
      .linear = run_linear,
      .prefers_fp8 = prefers_fp8,
      .linear_tiles = linear_tiles(),
      .attention = attention,
      .causal_conv = causal_conv,
      .delta_rule = delta_rule,
      .route = route,
      .moe_sort = moe_sort,
      .moe_combine = moe_combine,
      .sigmoid_gate = sigmoid_gate,
      .grouped_linear = grouped_linear,
      .moe = run_moe,
      .convert_rows = convert_rows,
      .quantize_rows = quantize_rows,
      .rms_norm = rms_norm,
      .rotate_and_cache = rotate_and_cache,
      .cache_latents = cache_latents,
      .paged_attention = paged_attention,
      .delta_steps = delta_steps,
      .activate_low_rank = activate_low_rank,
      .mix_streams = mix_streams,
      .mhc = mhc,
      .top_k = top_k,
      .indexed_logits = indexed_logits,
      .sample = sample,
      .update_tail = update_tail,
      .all_reduce = all_reduce,
      .all_reduce_norm = all_reduce_norm,
      .sharded_rms_norm = sharded_rms_norm,
      .all_gather = all_gather,
      .all_argmax = all_argmax,
  };
}

}  // namespace nybble::NYBBLE_TIER
