#include "ops/packed.h"

namespace nybble {

Packed read_packed(const Checks& checks, Rounding format, Packing packing, const View& codes, const View& scales,
                   int64_t columns) {
  auto need = [&](const char* name, const View& view, Element element) {
    if (view.element != element)
      checks.fail<TypeError>(name, " is ", view.element.name(), ", but must be ", element.name());
  };
  const bool is_fp4 = format == Rounding::kNvfp4, tiled = packing == Packing::kTiles;
  if (format == Rounding::kNone) checks.fail("a packed x needs a format");
  if (is_fp4 && columns % 2) checks.fail("the weight has ", columns, " inputs, but packed nvfp4 needs an even number");
  need("x.codes", codes, kUint8);
  if (format == Rounding::kQ8_1) {
    if (columns % 32) checks.fail("the weight has ", columns, " inputs, but packed q8_1 needs a multiple of 32");
    checks.shape("x.codes", codes, "[tokens, inputs / 32 * 36]", {-1, columns / 32 * 36});
    return {format, codes.as<uint8_t>(), nullptr, {codes.strides[0], codes.strides[1]}};
  }
  checks.shape("x.codes", codes, is_fp4 ? "[tokens, inputs / 2]" : "[tokens, inputs]", {-1, columns >> is_fp4});
  const int64_t rows = codes.shape[0], groups = ceil_div<int64_t>(columns, is_fp4 ? 16 : 32);
  Packed p = {format, codes.as<uint8_t>(), scales.as<uint8_t>(), {codes.strides[0], codes.strides[1]}, {}, tiled};

  const bool has_row_scales = format == Rounding::kFp8 || format == Rounding::kInt8;
  need("x.scales", scales, has_row_scales ? kFloat32 : kUint8);
  if (has_row_scales) {
    if (tiled) checks.fail("fp8 and int8 scales have no 128x4 layout");
    if (scales.size() == 1 && scales.shape.size() <= 2) return p;
    checks.shape("x.scales", scales, "one scale, [tokens] or [tokens, 1]",
                 scales.shape.size() == 2 ? Shape{rows, 1} : Shape{rows});
    p.scale_strides[0] = 4 * scales.strides[0];
  } else if (tiled) {
    const int64_t size = round_up<int64_t>(rows, 128) * round_up<int64_t>(groups, 4);
    if (scales.size() != size || !scales.is_contiguous())
      checks.fail("x.scales has shape ", scales.shape, ", but in 128x4 tiles must be ", size, " contiguous bytes");
    p.scale_strides[0] = 128 * round_up<int64_t>(groups, 4);
  } else {
    checks.shape("x.scales", scales, is_fp4 ? "[tokens, inputs / 16]" : "[tokens, inputs / 32]", {rows, groups});
    p.scale_strides[0] = scales.strides[0], p.scale_strides[1] = scales.strides[1];
  }
  return p;
}

GivenScales read_scales(const Checks& checks, const char* name, const View& scales, int64_t count,
                        const char* meaning) {
  if (scales.element != kFloat32) checks.fail<TypeError>(name, " is ", scales.element.name(), ", but must be float32");
  if (scales.size() == 1 && scales.shape.size() <= 1) return {true, scales.as<float>(), 0};
  checks.shape(name, scales, meaning, {count});
  return {true, scales.as<float>(), scales.strides[0]};
}

}  // namespace nybble
