#include <runtime.cuh>  // by the search path, on which the emulator puts its own first

#define NYBBLE_QUOTE_TEXT(text) #text
#define NYBBLE_QUOTE(macro) NYBBLE_QUOTE_TEXT(macro)

namespace nybble::NYBBLE_TIER {

Tier tier() {
  return {
      .name = NYBBLE_QUOTE(NYBBLE_TIER),
      .oldest = NYBBLE_TIER_OLDEST,
      .newest = NYBBLE_TIER_NEWEST,
      .cuda_version = CUDART_VERSION,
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
  };
}

}  // namespace nybble::NYBBLE_TIER
