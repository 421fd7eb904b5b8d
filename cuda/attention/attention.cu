#include "attention/flash.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

template <class C>
void launch_attention(const AttentionParams& p, Stream stream) {
  const int64_t blocks = Tiling<C::kRows>{p.sequences, p.group}.tiles(p.sequences.is_ragged()) * p.kv_heads;
  const Grid grid = {.blocks = blocks, .threads = C::kThreads, .shared_bytes = C::kBytes, .overlaps = Arch::kClusters};
  if (blocks) launch_kernel<attention_kernel<C>>("attention", p, grid, stream);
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
