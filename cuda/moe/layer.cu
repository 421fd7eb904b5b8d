// A layer of experts, as a sequence of launches. Its intermediates have a row for each route.
#include "moe/choice.cuh"
#include "moe/scratch.h"
#include "rows/vec8.cuh"
#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

constexpr int64_t kMostDirectWeights = 500'000'000;  // beyond this the sort has paid for itself
constexpr int64_t kMostDirectBytes = 80'000'000;     // likewise, for weights so wide that memory is the limit

ExpertInput input_from(const Destination& y, int rows, int columns) {
  return {static_cast<uint8_t*>(y.data), y.dtype, y.stride, rows, round_up(columns, 8), y.row_scales, y.packs};
}

ExpertInput input_from(const Strided& x, int rows, int columns) {
  return {static_cast<const uint8_t*>(x.data), x.dtype, 2 * x.row_stride, rows, columns};
}

Destination staging(uint8_t* memory, Dtype dtype, int columns, bool packs = false) {
  const int width = staged_width(columns);
  const int64_t stride = packs ? width / 128 * sizeof(Fp4Block) : 2 * width;
  return {.data = memory, .dtype = dtype, .stride = stride, .columns = width, .packs = packs};
}

// `spare` has room for x in the weight's own order of columns.
void multiply(ExpertGemm p, uint8_t* spare, Stream stream) {
  const Stack& w = p.projection.w;
  if (w.ordered_columns && p.x.rows) {
    stage_input({.x = reinterpret_cast<const uint16_t*>(p.x.data),
                 .dtype = p.x.dtype,
                 .tokens = p.x.rows,
                 .columns = p.x.columns,
                 .token_dims = 1,
                 .token_strides = {p.x.stride / 2},
                 .column_stride = 1,
                 .order = w.order,
                 .width = w.ordered_columns,
                 .staged = spare},
                stream);
    p.x.data = spare, p.x.columns = w.ordered_columns, p.x.stride = 2 * w.ordered_columns;
  }
  visit_layout(w.layout, [&]<class L>(L) { launch_experts<L>(p, stream); });
}

// Where no one GEMM can apply the activation, gate and up wait in float32.
void project(ExpertGemm p, GluParams activation, uint8_t* scratch, const ProjectionScratch& at, Stream stream) {
  if (!p.projection.is_unfused()) return multiply(p, scratch + at.ordered, stream);
  const auto [w, up, pairing, limit] = p.projection;
  const int outputs = p.projection.outputs(), half = round_up(outputs, 8);
  const Strided both = {scratch + at.unfused, Dtype::kFloat32, 2 * half, 1};
  const Strided second = both.from(0, pairing == Pairing::kApart ? half : outputs);
  const Destination y = p.y;
  auto part = [&](const Stack& stack, const Strided& to) {
    p.projection = {stack}, p.y = {const_cast<void*>(to.data), to.dtype, 4 * to.row_stride, stack.rows};
    multiply(p, scratch + at.ordered, stream);
  };
  part(w, both);
  if (pairing == Pairing::kApart) part(up, second);
  const bool is_reversed = pairing == Pairing::kUpFirst;
  activation.gate = is_reversed ? second : both, activation.up = is_reversed ? both : second;
  activation.limit = limit, activation.experts = p.assignment.ids;
  activation.rows = p.assignment.rows, activation.columns = outputs, activation.y = y;
  glu(activation, stream);
}

struct Unassigned {
  const int32_t* offsets;
  int experts, rows;
  Destination y;
};

__global__ void clear_kernel(const __grid_constant__ Unassigned p) {
  ptx::follow_previous_kernel();
  const int row = blockIdx.x * 8 + threadIdx.x / 32;
  if (row >= p.rows || (row >= p.offsets[0] && row < p.offsets[p.experts])) return;
  for (int column = threadIdx.x % 32 * 8; column < p.y.columns; column += 32 * 8) Vec8{}.store(p.y, row, column);
}

class Pass {
 public:
  Pass(const MoeParams& p, Stream stream)
      : p_(p), stream_(stream), at_(p, p.tokens), top_k_(p.ids.columns), routes_(p.tokens * top_k_) {}

  void run() const {
    const ExpertInput x = input();
    Assignment assignment = {.rows = routes_, .ids = p_.ids, .scatters = true};
    if (sorts()) {
      moe_sort({p_.ids, routes_, 1, place<int32_t>(at_.offsets), place<int32_t>(at_.sources)}, stream_);
      assignment.offsets = place<int32_t>(at_.offsets), assignment.sources = place<int32_t>(at_.sources);
    }
    const ExpertInput h = gate_and_up(x, assignment);
    if (!sorts()) return multiply({{p_.down}, h, assignment, p_.y, nullptr, p_.weights}, place(at_.ordered_h), stream_);

    Destination y = staging(place(at_.y), p_.x.dtype, p_.down.rows);
    float* scales = p_.fp8_experts ? place<float>(at_.y_scales) : nullptr;
    if (scales) y.stride /= 2;
    multiply({{p_.down}, h, assignment, y, scales}, place(at_.ordered_h), stream_);
    moe_combine({{y.data, y.dtype, y.columns, 1}, scales, p_.ids, true, p_.weights, p_.tokens, p_.y}, stream_);
  }

 private:
  template <class T = uint8_t>
  T* place(int64_t offset) const {
    return reinterpret_cast<T*>(p_.scratch + offset);
  }

  // The direct kernels dequantize an expert once for each of its routes.
  bool sorts() const {
    if (p_.fp8_experts || p_.path != MoePath::kAuto) return p_.fp8_experts || p_.path == MoePath::kSorted;
    const int64_t weights = int64_t{3} * p_.down.rows * p_.gate_up.outputs(), affordable = kMostDirectWeights / weights;
    const int bytes_each = visit_layout(p_.down.layout, []<class L>(L) { return L::Codes::kRowBytes / L::kColumns; });
    if (routes_ * weights * bytes_each > kMostDirectBytes) return true;
    return p_.tokens > 1 && routes_ > least<int64_t>(least(p_.down.experts / 2, 128), affordable);
  }

  bool takes_fp4(const Stack& w) const {
    return Arch::kFp4 && p_.rounding == Rounding::kNvfp4 && w.layout == LayoutId::e2m1_e4m3_16 && !w.ordered_columns &&
           sorts();
  }

  Destination rounded(int64_t at, int columns, bool packs, const GivenScales& scales, int64_t scales_at) const {
    Destination y = staging(place(at), p_.x.dtype, columns, packs);
    if (p_.rounding != Rounding::kNone)
      y.rounding = p_.rounding, y.scales = scales, y.row_scales = place<float>(scales_at);
    return y;
  }

  ExpertInput input() const {
    const int hidden = p_.down.rows, repeats = MoeScratch::repeats(p_), rows = p_.tokens * repeats;
    if (!MoeScratch::stages_x(p_)) return input_from(p_.x, rows, hidden);
    const bool packs = takes_fp4(p_.gate_up.w) && (p_.gate_up.pairing != Pairing::kApart || takes_fp4(p_.gate_up.up));
    const Destination y = rounded(at_.staged, hidden, packs, p_.x_scales, at_.x_scales);
    convert_rows({{.x = p_.x, .columns = hidden}, p_.packed, rows, Divisor(repeats), p_.ids, y}, stream_);
    return input_from(y, rows, hidden);
  }

  ExpertInput gate_and_up(const ExpertInput& x, Assignment assignment) const {
    const int width = p_.gate_up.outputs();
    const Destination plain = staging(place(at_.h), x.dtype, width);
    const Destination h = rounded(at_.rounded_h, width, takes_fp4(p_.down), p_.h_scales, at_.h_scales);
    // A row's own scale would need the whole row, and an epilogue sees 64 columns of it. Nor does it pad to a block.
    const bool rounds_at_once = p_.rounding == Rounding::kNvfp4 && p_.h_scales.given && sorts() &&
                                p_.gate_up.is_fused() && (x.is_fp4 || !h.packs);
    assignment.divisor = Divisor(top_k_ / MoeScratch::repeats(p_));
    project({p_.gate_up, x, assignment, rounds_at_once ? h : plain}, p_.glu, p_.scratch, at_, stream_);
    if (p_.rounding == Rounding::kNone) return input_from(plain, routes_, width);
    if (!rounds_at_once) convert_rows({{.x = strided(plain), .columns = width}, {}, routes_, {}, p_.ids, h}, stream_);
    return input_from(h, routes_, width);
  }

  const MoeParams& p_;
  Stream stream_;
  MoeScratch at_;
  int top_k_, routes_;
};

}  // namespace

void grouped_linear(const GroupedLinearParams& p, Stream stream) {
  const ProjectionScratch at(p);
  ExpertInput x = input_from(p.x, p.x_rows, p.x_columns);
  if (!p.x.is_aligned(p.x_columns)) {
    const Destination staged = staging(p.scratch + at.staged, p.x.dtype, p.x_columns);
    convert_rows({.source = {.x = p.x, .columns = p.x_columns}, .rows = p.x_rows, .y = staged}, stream);
    x = input_from(staged, p.x_rows, p.x_columns);
  }
  project({p.projection, x, p.assignment, p.y}, {}, p.scratch, at, stream);
  const int rows = p.assignment.rows;
  const Grid grid = {.blocks = ceil_div(rows, 8), .threads = 8 * 32, .overlaps = Arch::kClusters};
  launch_kernel<clear_kernel>("grouped_linear", Unassigned{p.assignment.offsets, p.projection.w.experts, rows, p.y},
                              grid, stream);
}

void run_moe(const MoeParams& p, Stream stream) {
  const int chunk = MoeScratch::chunk(p);
  for (int first = 0; first < p.tokens; first += chunk) {
    MoeParams part = p;
    part.tokens = least(chunk, p.tokens - first), part.packed.first_row = first;
    part.x = p.x.from(first), part.ids = p.ids.from(first), part.weights = p.weights.from(first);
    part.y.data = static_cast<uint8_t*>(p.y.data) + first * p.y.stride;
    Pass(part, stream).run();
  }
  if (p.addend.data || p.down_bias.data)
    add_to_experts({p.addend, p.down_bias, p.ids, p.weights, p.tokens, p.y}, stream);
}

}  // namespace nybble::NYBBLE_TIER
