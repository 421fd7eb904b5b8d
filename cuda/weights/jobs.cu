// Runs the jobs of blocks.h and quantize.h on the GPU.
#include "runtime.cuh"
#include "weights/quantize.h"

namespace nybble::NYBBLE_TIER {
namespace {

constexpr int kJobThreads = 128;

template <class Job>
__global__ void job_kernel(const Job job) {
  const int64_t item = int64_t{blockIdx.x} * kJobThreads + threadIdx.x;
  if (item < job.items()) job(item);
}

template <class Job>
void run(const char* name, const Job& job, Stream stream) {
  if (!job.items()) return;
  launch_kernel<job_kernel<Job>>(name, job, {ceil_div<int64_t>(job.items(), kJobThreads), kJobThreads}, stream);
}

}  // namespace

void row_peaks(const RowPeaks& job, Stream stream) { run("quantize", job, stream); }

void quantize(const QuantizeParams& p, size_t bytes, Stream stream) {
  zero_memory(p.w.data, bytes, stream);
  visit_quantizer(p, [&](const auto& job) { run("quantize", job, stream); });
}

void gather_weight_rows(const GatherWeightParams& p, Stream stream) {
  visit_layout(p.table.w.layout, [&]<class L>(L) { run("gather_rows", GatherWeightRows<L>{p}, stream); });
}

void dequantize(const DequantizeParams& p, Stream stream) {
  visit_layout(p.w.layout, [&]<class L>(L) { run("dequantize", Dequantize<L, Bf16>{p}, stream); });
}

}  // namespace nybble::NYBBLE_TIER
