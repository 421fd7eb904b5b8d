// Activations, or their SwiGLU, as the codes and scales that other libraries' GEMMs take.
#include "rows/rounding.cuh"
#include "rows/thread_groups.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

class QuantizedRow {
 public:
  NYBBLE_DEVICE QuantizedRow(const QuantizeRowsParams& p, int row, int row_bytes)
      : p_(p), codes_(ptx::opaque(p.codes + int64_t{row} * row_bytes)), row_bytes_(row_bytes) {
    groups_ = p.group_size ? (p.source.columns + p.group_size - 1) >> __popc(p.group_size - 1) : 1;
    if (p.layout == ScaleLayout::kRows) {
      first_ = int64_t{row} * groups_;
      return;
    }
    const int64_t matrix = row / p.source.by_matrix, within = row - matrix * p.matrix_rows,
                  padded = round_up(groups_, 4);
    if (p.layout == ScaleLayout::kTiles)
      first_ = matrix * round_up(p.matrix_rows, 128) * padded + tiled_scale_at(within, 0, 128 * padded);
    if (p.layout == ScaleLayout::kColumns) first_ = matrix * p.matrix_rows * groups_ + within;
    if (p.layout == ScaleLayout::kExponents) first_ = matrix * p.matrix_rows * padded + 4 * within;
  }

  template <int kWords>
  NYBBLE_DEVICE void put_codes(int at, Words<kWords> codes) const {
    if (row_bytes_ % (4 * kWords) == 0) {
      *reinterpret_cast<Words<kWords>*>(codes_ + at) = codes;
      return;
    }
#pragma unroll
    for (int i = 0; i < 4 * kWords; ++i)
      if (at + i < row_bytes_) codes_[at + i] = codes.at[i / 4] >> i % 4 * 8;
  }

  NYBBLE_DEVICE void put_scale(unsigned group, uint32_t byte) const {
    p_.scales[first_ + (p_.layout == ScaleLayout::kTiles ? group / 4 * 512 + group % 4 : group)] = byte;
  }

  NYBBLE_DEVICE void put_scale(unsigned group, float scale) const {
    if (p_.layout == ScaleLayout::kExponents) {
      p_.scales[first_ + int64_t{group / 4} * 4 * p_.matrix_rows + group % 4] = bit_cast<uint32_t>(scale) >> 23;
    } else {
      reinterpret_cast<float*>(
          p_.scales)[first_ + int64_t{group} * (p_.layout == ScaleLayout::kRows ? 1 : p_.matrix_rows)] = scale;
    }
  }

 private:
  const QuantizeRowsParams& p_;
  uint8_t* codes_;
  int row_bytes_, groups_;
  int64_t first_;
};

template <Rounding kFormat>
NYBBLE_DEVICE void quantize_bytes(const QuantizeRowsParams& p, const ThreadGroup& thread_group, auto& x) {
  constexpr bool kFp8 = kFormat == Rounding::kFp8;
  auto scale_of = [&](float peak) {
    const float scale = peak / (kFp8 ? kLargestE4M3 : 127);
    const float bounded =
        ptx::max_or_nan(scale > p.largest_scale ? p.largest_scale : scale, kFp8 ? 1.0f / (448 * 512) : 0x1p-23f);
    return p.power_of_two ? E8M0::value(exponent_above(bounded)) : bounded;
  };
  const QuantizedRow y(p, thread_group.row, p.source.columns);
  float factor = 1;
  if (!p.group_size) {
    const float scale = p.given.given ? p.given(0) : scale_of(x.peak(thread_group));
    if (thread_group.leads() && (!p.given.given || thread_group.row == 0)) y.put_scale(0, scale);
    factor = 1 / scale;
  }
  thread_group.for_each([&](int column, bool live) {
    const Vec8 values = x[column];
    if (p.group_size) {
      const float scale = scale_of(values.peak(p.group_size / 8));
      if (live && !(column & (p.group_size - 1))) y.put_scale(column >> __popc(p.group_size - 1), scale);
      factor = __frcp_rn(scale);
    }
    if (live) y.put_codes(column, kFp8 ? e4m3_codes(values * factor) : int8_codes(values * factor));
  });
}

NYBBLE_DEVICE void quantize_q8_1(const QuantizeRowsParams& p, const ThreadGroup& thread_group, auto& x) {
  uint32_t* blocks = reinterpret_cast<uint32_t*>(p.codes) + int64_t{thread_group.row} * (p.source.columns / 32 * 9);
  thread_group.for_each([&](unsigned column, bool live) {
    const Vec8 values = x[column];
    const Q8Eight part = Q8Eight::of(values);
    const float mean = warp_sum(values.dot(values.map([](float) { return 1.0f / 32; })), 4);  // a sum could overflow
    const float sum = clip(32 * mean, part.limit);
    if (!live) return;
    uint32_t* block = blocks + column / 32 * 9;
    if (column % 32 == 0) block[0] = Fp16::pack(part.step, sum);
    block[1 + column % 32 / 4] = part.codes.at[0], block[2 + column % 32 / 4] = part.codes.at[1];
  });
}

NYBBLE_DEVICE void quantize_mxfp8(const QuantizeRowsParams& p, const ThreadGroup& thread_group, auto& x) {
  const QuantizedRow y(p, thread_group.row, p.source.columns);
  thread_group.for_each([&](unsigned column, bool live) {
    const Mxfp8Eight part = Mxfp8Eight::of(x[column]);
    if (live) y.put_codes(column, part.codes);
    if (live && column % 32 == 0) y.put_scale(column / 32, part.scale);
  });
}

NYBBLE_DEVICE void quantize_nvfp4(const QuantizeRowsParams& p, const ThreadGroup& thread_group, auto& x) {
  const QuantizedRow y(p, thread_group.row, p.source.columns / 2);
  const float scale = p.given.given ? p.given(0) : scale_for(x.peak(thread_group), kLargestE4M3 * kLargestE2M1),
              factor = 1 / scale;
  if (thread_group.leads() && (!p.given.given || thread_group.row == 0)) p.global_scales[thread_group.row] = scale;
  // Instructions are the limit, so a thread takes a whole group and works out its scale once.
#pragma unroll 1
  for (int column = thread_group.first + thread_group.rank * 16; column < thread_group.end && thread_group.is_real;
       column += thread_group.size * 16) {
    const Vec8 low = x[column], high = x[column + 8];
    const uint32_t step = Nvfp4Eight::scale_of(larger_magnitude(low.peak(), high.peak()) * factor);
    y.put_codes(column / 2,
                Words<2>{Nvfp4Eight::of(low, factor, step).codes, Nvfp4Eight::of(high, factor, step).codes});
    y.put_scale(column / 16, step);
  }
}

template <Rounding kFormat, bool kPairs>
__global__ void __launch_bounds__(kMostRowThreads)
    quantize_rows_kernel(const __grid_constant__ WithThreadGroups<QuantizeRowsParams> p) {
  const ThreadGroup thread_group(p.thread_groups, p.rows, p.source.columns);
  if (p.given.given && threadIdx.x == 0) ptx::prefetch_to_l2(p.given.data);
  SourceRow<kPairs, /*kSaturates=*/true> x(p.source, thread_group.row, thread_group);
  if constexpr (kFormat == Rounding::kNvfp4) {
    quantize_nvfp4(p, thread_group, x);
  } else if constexpr (kFormat == Rounding::kMxfp8) {
    quantize_mxfp8(p, thread_group, x);
  } else if constexpr (kFormat == Rounding::kQ8_1) {
    quantize_q8_1(p, thread_group, x);
  } else {
    quantize_bytes<kFormat>(p, thread_group, x);
  }
}

// With no rows, the given scale is all that there is to write.
__global__ void echo_scale_kernel(const __grid_constant__ QuantizeRowsParams p) {
  *(p.format == Rounding::kNvfp4 ? p.global_scales : reinterpret_cast<float*>(p.scales)) = p.given(0);
}

}  // namespace

void quantize_rows(const QuantizeRowsParams& p, Stream stream) {
  if (!p.rows && p.given.given) return launch_kernel<echo_scale_kernel>("quantize_activations", p, {1, 32}, stream);
  if (p.padded_scale_bytes) zero_memory(p.scales, p.padded_scale_bytes, stream);
  using enum Rounding;
  const bool reduces = !p.given.given && (!p.group_size || p.format == kNvfp4);
  RowWork work = work_on(p.source, p.source.columns, reduces, greatest(p.group_size / 8, 4));
  // Instructions are the limit of these, and not memory, so more pieces share a thread's setup.
  if (p.source.counts.data || (p.format == kNvfp4 && !work.keeps)) work.pieces *= 2;
  if (p.format == kNvfp4) work.least_pieces = 2;
  auto attempt = [&]<Rounding kFormat>() {
    if (p.format != kFormat) return;
    if (has_pairs(p.source))
      return launch_thread_groups<quantize_rows_kernel<kFormat, true>>("quantize_activations", p, work, stream);
    launch_thread_groups<quantize_rows_kernel<kFormat, false>>("quantize_activations", p, work, stream);
  };
  [&]<Rounding... kFormat>() {
    (attempt.template operator()<kFormat>(), ...);
  }.template operator()<kFp8, kMxfp8, kNvfp4, kInt8, kQ8_1>();
}

}  // namespace nybble::NYBBLE_TIER
