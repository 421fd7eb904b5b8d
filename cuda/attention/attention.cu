#include <algorithm>

#include "attention/flash.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

// TMA takes only strides that are positive.
flash::Launch with_maps(const AttentionParams& p, int device) {
  flash::Launch launch = {p};
  const int tokens = p.page_size ? p.page_size : p.keys, outer = p.page_size ? p.page_table.limit : p.sequences.count;
  if (!Arch::kWgmma || tokens < kPagedKeys || outer < 1) return launch;
  const DeviceScope scope(device);
  for (const int values : {0, 1}) {
    const Heads<const uint16_t>& array = values ? p.v : p.k;
    const int64_t strides[] = {array.token_stride, p.kv_heads > 1 ? array.head_stride : 8,
                               outer > 1 ? array.sequence_stride : 8};
    if (std::ranges::min(strides) <= 0) return launch;
    encode_tensor_map(&launch.maps[values], {.data = array.data,
                                             .sizes = {round_up(p.head_dim, 8) / 4, tokens, p.kv_heads, outer},
                                             .strides = {2 * strides[0], 2 * strides[1], 2 * strides[2]},
                                             .box = {16, kPagedKeys, 1, 1},
                                             .swizzled = true});
  }
  launch.has_maps = true;
  return launch;
}

template <class C>
void launch_attention(const AttentionParams& p, Stream stream) {
  const int64_t blocks = Tiling<C::kRows>{p.sequences, p.group}.tiles(p.sequences.is_ragged()) * p.kv_heads;
  const Grid grid = {.blocks = blocks, .threads = C::kThreads, .shared_bytes = C::kBytes, .overlaps = Arch::kClusters};
  if (blocks) launch_kernel<attention_kernel<C>>("attention", with_maps(p, stream.device), grid, stream);
}

template <class T, bool kPaged = false, bool kOptions = false>
void pad_head_dim(const AttentionParams& p, Stream stream) {
  if (p.head_dim <= 64) return launch_attention<flash::Config<T, 64, kPaged, kOptions>>(p, stream);
  if (p.head_dim <= 128) return launch_attention<flash::Config<T, 128, kPaged, kOptions>>(p, stream);
  launch_attention<flash::Config<T, kMaxAttentionDim, kPaged, kOptions>>(p, stream);
}

}  // namespace

void attention(const AttentionParams& p, Stream stream) {
  if (p.options.any())
    return visit_operands("paged_attention", p.dtype, [&]<class T>(T) { pad_head_dim<T, true, true>(p, stream); });
  if (p.page_size)
    return visit_operands("paged_attention", p.dtype, [&]<class T>(T) { pad_head_dim<T, true>(p, stream); });
  visit_operands("attention", p.dtype, [&]<class T>(T) { pad_head_dim<T>(p, stream); });
}

}  // namespace nybble::NYBBLE_TIER
