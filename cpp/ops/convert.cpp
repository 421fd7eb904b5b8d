// The ops that make weights and take them apart. All run on the host; those that users call run on a GPU too.
#include <cstring>

#include "ops/weight.h"

namespace nybble {
namespace {

Shape without_last(const Shape& shape) { return {shape.begin(), shape.end() - 1}; }

Shape with(Shape shape, std::initializer_list<int64_t> more) {
  shape.append(more);
  return shape;
}

void need(const char* what, const View& array, const Result& expected) {
  if (array.element != expected.element || array.shape != expected.shape || !array.is_contiguous())
    fail(what, " must be contiguous ", expected.element.name(), expected.shape, ", not ", array.element.name(),
         array.shape);
}

// The codes and scales of a weight of this shape, row by row.
std::vector<Result> plan_fields(LayoutId layout, const Shape& rows, int64_t blocks) {
  const LayoutInfo info = describe_layout(layout);
  const Element code = {kDLUInt, static_cast<uint8_t>(8 * info.code_bytes), 1};
  return {{code, with(rows, {blocks * info.columns / info.code_width})},
          {kUint8, with(rows, {blocks, info.scale_bytes})}};
}

// Calls visit(BlockRow, its codes, the bytes of its scales) for each row of each block.
template <class L>
void for_each_block_row(const WeightView& w, const View& codes, const View& scales, auto visit) {
  for (int64_t row = 0, at = 0; row < w.matrices * w.rows; ++row)
    for (int64_t block = 0; block < w.blocks; ++block, ++at)
      visit(BlockRow<L>(w, row / w.rows, row % w.rows, block),
            codes.as<typename L::Codes::Code>() + at * BlockRow<L>::kCodes, scales.as<uint8_t>() + at * L::kScaleBytes);
}

// (codes, scales, multipliers; layout) -> data, factors
const Declaration pack({
    .name = "pack",
    .outputs = 2,
    .plan =
        [](Arguments a) {
          const LayoutId layout = read_layout(a);
          const View &codes = a.array(), &scales = a.array(), &multipliers = a.array();
          const Shape& rows = multipliers.shape;
          if (codes.on_gpu() || rows.empty() || rows.size() > 2 || scales.shape.size() < 2)
            fail("pack takes the fields of a matrix, or of a stack of them, on the host");
          const int64_t blocks = scales.shape.end()[-2];
          const auto fields = plan_fields(layout, rows, blocks);
          need("codes", codes, fields[0]), need("scales", scales, fields[1]);
          need("multipliers", multipliers, {kFloat32, rows});
          return plan_weight(layout, with(rows, {blocks * describe_layout(layout).columns}));
        },
    .run =
        [](Arguments a, std::span<const View> results, Target) {
          const LayoutId layout = read_layout(a);
          const View &codes = a.array(), &scales = a.array(), &multipliers = a.array();
          const WeightView w = view_weight(layout, results[0], results[1], multipliers.shape.back());
          std::memset(w.data, 0, results[0].size());
          visit_layout(layout, [&]<class L>(L) {
            for_each_block_row<L>(w, codes, scales, [](const BlockRow<L> row, const auto* from, const uint8_t* bytes) {
              for (int i = 0; i < row.kCodes; ++i) row.put(i, from[i]);
              std::memcpy(static_cast<void*>(&row.scales()), bytes, L::kScaleBytes);
            });
            run_on_host(SetFactors<L>{w, multipliers.as<float>()});
          });
        },
});

// (weight) -> codes, scales
const Declaration unpack({
    .name = "unpack",
    .outputs = 2,
    .plan =
        [](Arguments a) {
          const WeightArgument w(a);
          return plan_fields(w.view.layout, without_last(w.shape), w.view.blocks);
        },
    .run =
        [](Arguments a, std::span<const View> results, Target target) {
          const WeightView w = WeightArgument(a).view;
          if (target.tier) fail("unpack takes a weight on the host");
          visit_layout(w.layout, [&]<class L>(L) {
            for_each_block_row<L>(w, results[0], results[1], [](const BlockRow<L> row, auto* to, uint8_t* bytes) {
              for (int i = 0; i < row.kCodes; ++i) to[i] = row.get(i);
              std::memcpy(bytes, &row.scales(), L::kScaleBytes);
            });
          });
        },
});

// (weight; the 16-bit type through which the host dequantizes, which does not change the result) -> float32
const Declaration dequantize({
    .name = "dequantize",
    .outputs = 1,
    .plan = [](Arguments a) { return std::vector<Result>{{kFloat32, WeightArgument(a).shape}}; },
    .run =
        [](Arguments a, std::span<const View> results, Target target) {
          const WeightArgument w(a);
          const DequantizeParams p = {w.view, w.order, w.shape.back(), results[0].as<float>()};
          if (target.tier) return target.tier->dequantize(p, target.stream);
          const bool fp16 = a.choice(Dtype::kFloat16) == Dtype::kFloat16;
          visit_layout(p.w.layout, [&]<class L>(L) {
            fp16 ? run_on_host(Dequantize<L, Fp16>{p}) : run_on_host(Dequantize<L, Bf16>{p});
          });
        },
});

Matrices read_matrices(const View& view) {
  if (!view.element.as_float())
    fail<TypeError>("quantize: the matrix is ", view.element.name(), ", but must be bfloat16, float16 or float32");
  const size_t rank = view.shape.size();
  if ((rank != 2 && rank != 3) || !view.size())
    fail("quantize: the matrix has shape ", view.shape, ", but needs [N, K] or [E, N, K], none of them 0");
  const auto size = view.shape.end(), stride = view.strides.end();
  return {
      view.data, *view.element.as_float(), rank == 3 ? size[-3] : 1, size[-2], size[-1], view.strides[0], stride[-2],
      stride[-1]};
}

// (matrix) -> the largest magnitude in each row, or infinity for a NaN
const Declaration row_peaks({
    .name = "row_peaks",
    .outputs = 1,
    .plan =
        [](Arguments a) {
          const View& matrix = a.array();
          read_matrices(matrix);
          return std::vector<Result>{{kFloat32, without_last(matrix.shape)}};
        },
    .run =
        [](Arguments a, std::span<const View> results, Target target) {
          const RowPeaks job = {read_matrices(a.array()), results[0].as<float>()};
          target.tier ? target.tier->row_peaks(job, target.stream) : run_on_host(job);
        },
});

// (matrix, multipliers; layout, group size) -> data, factors
const Declaration quantize({
    .name = "quantize",
    .outputs = 2,
    .plan =
        [](Arguments a) {
          const LayoutId layout = read_layout(a);
          const View& matrix = a.array();
          const int64_t group_size = a.integer();
          read_matrices(matrix);
          need("multipliers", a.array(), {kFloat32, without_last(matrix.shape)});
          bool takes = false;
          visit_quantizer({{}, nullptr, group_size, {layout, nullptr, nullptr, 0, 0, 0}}, [&](const auto& job) {
            if constexpr (requires { job.takes_group_size(); }) takes = job.takes_group_size();
          });
          if (!takes) fail("no quantizer writes ", describe_layout(layout).name, " with groups of ", group_size);
          return plan_weight(layout, matrix.shape);
        },
    .run =
        [](Arguments a, std::span<const View> results, Target target) {
          const LayoutId layout = read_layout(a);
          const Matrices source = read_matrices(a.array());
          const QuantizeParams p = {source, a.array().as<float>(), a.integer(),
                                    view_weight(layout, results[0], results[1], source.rows)};
          if (target.tier) return target.tier->quantize(p, results[0].size(), target.stream);
          std::memset(p.w.data, 0, results[0].size());
          visit_quantizer(p, [](const auto& job) { run_on_host(job); });
        },
});

}  // namespace
}  // namespace nybble
