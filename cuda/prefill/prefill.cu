// Runs the decode plan's phases on many tokens, over the same weights, caches and state.
#include <stdexcept>

#include "moe/scratch.h"
#include "prefill/rows.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

using namespace megakernel;

class Pass {
 public:
  Pass(const Prefill& call, Stream stream) : call_(call), stream_(stream) {}

  void run() {
    for (int i = 0; i < call_.phase_count; ++i) {
      const Phase& phase = call_.phases[i];
      const Route& route = call_.routes[i];
      if (phase.kind == Kind::kEmbed) {
        launch<embed_kernel>(EmbedRows{phase.embed, call_.prompt, call_.residual, route.output}, 1);
      } else if (phase.kind == Kind::kProduct && phase.product.epilogue >= Epilogue::kPickedSwiglu) {
        if (phase.product.epilogue == Epilogue::kPickedSum) mix_experts(i);
      } else if (phase.kind == Kind::kProduct) {
        // The parts of a matrix of several layouts follow each other, and share their input.
        if (route.input.data != call_.routes[i - 1].input.data) prologue(phase.product, route);
        product(phase.product, route);
      } else if (phase.kind == Kind::kMerge) {
        attend(phase.attention, route.side, route.output);
      } else if (phase.kind == Kind::kDelta) {
        recall(phase.delta, route);
      }
    }
  }

 private:
  template <auto kKernel>
  void launch(const auto& params, int blocks_per_token, int shared_bytes = 0) const {
    const Grid grid = {.blocks = int64_t{call_.tokens} * blocks_per_token,
                       .threads = kRowThreads,
                       .shared_bytes = shared_bytes,
                       .overlaps = Arch::kClusters};
    launch_kernel<kKernel>("prefill", params, grid, stream_);
  }

  void prologue(const Product& p, const Route& r) const {
    if (p.prologue == Prologue::kNorm)
      launch<norm_kernel>(NormRows{call_.residual, r.input, r.between, p.norm, p.columns, p.eps}, 1, 16);
    if (p.prologue == Prologue::kGated)
      launch<gate_kernel>(GateRows{r.input, r.side, r.between, p.norm, p.columns, p.norm_width, p.eps},
                          ceil_div(p.columns, kRowThreads * 8));
  }

  // The filter and SiLU of Epilogue::kPublish are left to whoever reads the result.
  void product(const Product& p, const Route& route) {
    const Rows x = p.prologue == Prologue::kPlain ? route.input : route.between;
    LinearParams l = {};
    l.w = {
        LayoutId{p.layout}, const_cast<uint8_t*>(p.weights), const_cast<RowFactors*>(p.factors), 1, p.rows, p.blocks};
    l.x_dtype = Arch::kNative;
    l.x = x.data, l.x_stride = 2 * x.stride, l.x_pieces = ceil_div(p.columns, 64), l.tokens = call_.tokens;
    l.y = route.output.data, l.y_dtype = route.output.dtype, l.y_stride = route.output.stride, l.outputs = p.rows;
    if (p.epilogue == Epilogue::kSwiglu) l.outputs = l.up_offset = p.rows / 2, l.interleaved = true;
    if (p.epilogue == Epilogue::kLogits) {
      l.y = call_.logits, l.y_dtype = Dtype::kFloat32, l.y_stride = p.rows;
      if (!call_.all_logits) l.x = x.data + (call_.tokens - 1) * x.stride, l.tokens = 1;
    }
    if (const bool is_scaled = x.dtype != Arch::kNative; p.order || is_scaled) {
      const int width = p.order ? p.blocks * Codes::kColumns : x.stride;
      float* scales = is_scaled ? reinterpret_cast<float*>(call_.spare + int64_t{2} * width * l.tokens) : nullptr;
      stage_input({.x = static_cast<const uint16_t*>(l.x),
                   .dtype = x.dtype,
                   .tokens = l.tokens,
                   .columns = p.columns,
                   .token_dims = 1,
                   .token_strides = {x.stride},
                   .column_stride = 1,
                   .order = p.order,
                   .staging = is_scaled ? Staging::kScaledToFp16 : Staging::kCopy,
                   .width = width,
                   .staged = call_.spare,
                   .token_scales = scales},
                  stream_);
      l.x = call_.spare, l.x_stride = 2 * width, l.x_pieces = width / 64, l.token_scales = scales;
    }
    if (p.filter.filtered_rows) filter_ = &p;
    run_linear(l, stream_);
  }

  // All of a layer's routed experts, at the last of their phases. Any shared expert's is the one before theirs.
  void mix_experts(int last) const {
    const Product &gate_up = call_.phases[last - 1].product, &down = call_.phases[last].product;
    const Router& router = call_.phases[down.picked.phase].router;
    auto strided = [](Rows rows) { return Strided{rows.data, rows.dtype, rows.stride, 1}; };
    auto stack = [&](const Product& p, int rows, int step) {
      return Stack{LayoutId{p.layout}, p.weights, p.factors,     router.experts, rows,
                   p.picked.blocks,    step,      p.picked.tiles};
    };
    const Strided logits = strided(call_.routes[down.picked.phase].input);
    const int64_t list_bytes = round_up(4 * call_.tokens * router.top_k, 256);
    auto* ids = reinterpret_cast<int32_t*>(call_.spare);
    auto* weights = reinterpret_cast<float*>(call_.spare + list_bytes);
    route({logits, {}, call_.tokens, router.experts, router.top_k, false, router.renormalize != 0, ids, weights},
          stream_);

    const Rows output = call_.routes[last].output;
    const Stack gate = stack(gate_up, down.picked.width, 2);
    const MoeParams moe = {.x = strided(call_.routes[last - 1].between),
                           .tokens = call_.tokens,
                           .ids = {ids, false, router.top_k, 1, router.top_k, router.experts},
                           .weights = {weights, Dtype::kFloat32, router.top_k, 1},
                           .gate_up = {gate, gate.from_tile(1), Pairing::kTwins, INFINITY},
                           .down = stack(down, down.rows, 1),
                           .y = {output.data, Dtype::kBfloat16, 2 * output.stride, down.rows},
                           .chunk = call_.tokens,
                           .scratch = call_.spare + 2 * list_bytes};
    if (2 * list_bytes + MoeScratch(moe, moe.tokens).bytes > call_.spare_bytes)
      throw std::logic_error("the prefill's plan left too little scratch for experts");
    run_moe(moe, stream_);
    if (router.gate_offset)
      sigmoid_gate({.y = strided(call_.routes[last - 2].output),
                    .x = logits.from(0, router.gate_offset),
                    .addend = strided(output),
                    .tokens = call_.tokens,
                    .out = moe.y},
                   stream_);
  }

  void attend(const Attention& p, Rows qkv, Rows output) const {
    const int heads = p.key_offset / p.query_stride, caches = heads / p.group;
    uint8_t* first = call_.caches + p.first_cache * call_.cache_bytes;
    const int64_t cache_bytes = call_.cache_bytes, half_page = p.head_dim << p.page_shift;
    launch<rotate_kernel>(RotateRows{p, qkv, first, cache_bytes, caches, call_.position},
                          ceil_div(heads + 2 * caches, kRowThreads / 32));
    const auto* keys = reinterpret_cast<const uint16_t*>(first);
    attention({.q = {qkv.data, 0, qkv.stride, p.query_stride},
               .k = {keys, 0, 2 * half_page, cache_bytes / 2},
               .v = {keys + half_page, 0, 2 * half_page, cache_bytes / 2},
               .gate = {p.query_stride > p.head_dim ? qkv.data + p.head_dim : nullptr, 0, qkv.stride, p.query_stride},
               .y = {output.data, 0, output.stride, p.head_dim},
               .dtype = Arch::kNative,
               .sequences = 1,
               .queries = call_.tokens,
               .keys = call_.position + call_.tokens,
               .kv_heads = caches,
               .group = p.group,
               .head_dim = p.head_dim,
               .scale = p.scale / kLog2E,
               .causal = true,
               .page_shift = p.page_shift},
              stream_);
  }

  void recall(const Delta& p, const Route& route) const {
    const Rows in = route.input, qkv = route.between;
    const int keys = p.key_heads * p.key_dim;
    causal_conv({.x = {in.data, 0, in.stride},
                 .y = {qkv.data, 0, qkv.stride},
                 .dtype = Arch::kNative,
                 .sequences = 1,
                 .tokens = call_.tokens,
                 .channels = filter_->filter.filtered_rows,
                 .taps = kTaps,
                 .weight = filter_->taps,
                 .weight_dtype = Dtype::kFloat32,
                 .weight_strides = {kTaps, 1},
                 .history = call_.state + filter_->filter.history,
                 .history_stride = kTaps,
                 .silu = true},
                stream_);
    delta_rule({.q = {qkv.data, 0, qkv.stride, p.key_dim},
                .k = {qkv.data + keys, 0, qkv.stride, p.key_dim},
                .v = {qkv.data + 2 * keys, 0, qkv.stride, p.value_dim},
                .log_decay = {in.data + p.a_offset, 0, in.stride, 1},
                .beta = {in.data + p.b_offset, 0, in.stride, 1},
                .log_decay_dtype = Arch::kNative,
                .beta_dtype = Arch::kNative,
                .decay = p.decay,
                .y = {route.output.data, 0, route.output.stride, p.value_dim},
                .y_dtype = Arch::kNative,
                .state = call_.state + p.state,
                .sequences = 1,
                .tokens = call_.tokens,
                .key_heads = p.key_heads,
                .value_heads = p.value_heads,
                .key_dim = p.key_dim,
                .value_dim = p.value_dim,
                .tiled = p.tiled != 0,
                .normalize = true,
                .scale = 1 / std::sqrt(static_cast<float>(p.key_dim)),
                .scratch = call_.spare},
               stream_);
  }

  const Prefill& call_;
  Stream stream_;
  const Product* filter_ = nullptr;  // the latest product that has one
};

}  // namespace

void prefill(const Prefill& call, Stream stream) { Pass(call, stream).run(); }

}  // namespace nybble::NYBBLE_TIER
