#include "ops/weight.h"

namespace nybble {

LayoutInfo describe_layout(LayoutId id) {
  return visit_layout(id, []<class L>(L) -> LayoutInfo {
    return {L::kName, L::kColumns, L::kBlockBytes, L::kScaleBytes, L::Codes::kWidth, sizeof(typename L::Codes::Code)};
  });
}

LayoutId read_layout(Arguments& arguments) { return arguments.choice(LayoutId(int(LayoutId::kCount) - 1)); }

std::vector<Result> plan_weight(LayoutId layout, const Shape& shape) {
  const LayoutInfo info = describe_layout(layout);
  const int64_t tiles = ceil_div<int64_t>(shape.end()[-2], kTileRows);
  Shape data(shape.begin(), shape.end() - 2), factors = data;
  data.append({tiles, ceil_div<int64_t>(shape.back(), info.columns), info.block_bytes});
  factors.append({tiles * kTileRows, 2});
  return {{kUint8, data}, {kFloat32, factors}};
}

WeightView view_weight(LayoutId layout, const View& data, const View& factors, int64_t rows) {
  const int64_t matrices = data.shape.size() == 4 ? data.shape[0] : 1;
  return {layout, data.as<uint8_t>(), factors.as<RowFactors>(), matrices, rows, data.shape.end()[-2]};
}

WeightArgument::WeightArgument(Arguments& arguments, bool may_be_plain) {
  if (may_be_plain && arguments.next_integer() == kPlainArray) {
    for (int i = 0; i < 4; ++i) arguments.integer();
    const View& matrix = arguments.array();
    if (matrix.on_gpu() || matrix.element != kFloat32 || matrix.shape.size() < 2 || !matrix.size())
      fail<TypeError>("a weight that is a plain array must be a float32 matrix on the CPU; else make a Weight of it");
    shape = matrix.shape, stored_columns = shape.back(), has_order = false, order = nullptr;
    view = {LayoutId::fp32, nullptr, nullptr, shape.size() > 2 ? shape[0] : 1, shape.end()[-2], 0};
    return;
  }
  const LayoutId layout = read_layout(arguments);
  const int64_t rows = arguments.integer(), columns = arguments.integer();
  has_order = arguments.integer();
  const View &data = arguments.array(), &factors = arguments.array();
  const View* order_array = has_order ? &arguments.array() : nullptr;

  // Frameworks can cast or slice the arrays of a pytree, so they are not taken on trust.
  auto need = [](bool fits) {
    if (!fits) fail("the arrays inside a Weight have been changed; they must keep their dtypes, shapes and strides");
  };
  const LayoutInfo info = describe_layout(layout);
  const size_t rank = data.shape.size();
  need((rank == 3 || rank == 4) && rows > 0 && columns > 0 && rows < 1 << 30 && columns < 1 << 30);
  shape = {data.shape.begin(), data.shape.end() - 3};
  shape.append({rows, columns});
  view = view_weight(layout, data, factors, rows);
  stored_columns = view.blocks * info.columns;
  order = has_order ? order_array->as<int32_t>() : nullptr;
  need(data.element == kUint8 && data.is_contiguous() && data.shape.back() == info.block_bytes);
  need(data.shape[rank - 3] == view.tiles() && reinterpret_cast<uintptr_t>(data.data) % 16 == 0);
  need(factors.element == kFloat32 && factors.is_contiguous() && reinterpret_cast<uintptr_t>(factors.data) % 16 == 0);
  need(factors.size() == view.matrices * view.tiles() * kTileRows * 2);
  need(has_order
           ? order_array->element == kInt32 && order_array->size() == stored_columns && order_array->is_contiguous()
           : stored_columns == round_up<int64_t>(columns, info.columns));
}

}  // namespace nybble
