// A weight among an op's arguments.
#pragma once

#include "op.h"

namespace nybble {

struct LayoutInfo {
  const char* name;
  int columns, block_bytes, scale_bytes;  // of a block; scale_bytes of one row of it
  int code_width, code_bytes;
};

LayoutInfo describe_layout(LayoutId id);

LayoutId read_layout(Arguments& arguments);

// The shapes of the `data` and `factors` of weights of this shape, [..., rows, columns].
std::vector<Result> plan_weight(LayoutId layout, const Shape& shape);

WeightView view_weight(LayoutId layout, const View& data, const View& factors, int64_t rows);

// Runs a job of cuda/weights/.
void run_on_host(const auto& job) {
  for (int64_t item = 0, items = job.items(); item < items; ++item) job(item);
}

// In place of a layout: the weight is a plain float32 array on the host, which only a NumPy reference reads.
constexpr int64_t kPlainArray = -1;

// Integers: layout, rows, columns, whether it has an order. Arrays: data, factors, and the order if so.
struct WeightArgument {
  WeightView view;
  Shape shape;
  int64_t stored_columns;
  bool has_order;
  const int32_t* order;  // [stored_columns]

  explicit WeightArgument(Arguments& arguments, bool may_be_plain = false);
};

}  // namespace nybble
