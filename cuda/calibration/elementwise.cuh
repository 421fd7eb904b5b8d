// Kernels with a thread for each element of a matrix.
#pragma once

#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {

constexpr int kElementThreads = 256;

template <class Job>
struct ElementJob {
  Job job;
  int rows, columns;
};

template <class Job>
__global__ void element_kernel(const __grid_constant__ ElementJob<Job> p) {
  const int64_t element = int64_t{blockIdx.x} * kElementThreads + threadIdx.x, row = element / p.columns;
  if (row < p.rows) p.job(int(row), int(element - row * p.columns));
}

// Calls job(row, column) for each element of `shape`.
template <class Job>
void for_each_element(const char* name, const calibration::Matrix& shape, const Job& job, Stream stream) {
  if (const int64_t blocks = ceil_div<int64_t>(int64_t{shape.rows} * shape.columns, kElementThreads))
    launch_kernel<element_kernel<Job>>(name, {job, shape.rows, shape.columns}, {blocks, kElementThreads}, stream);
}

}  // namespace nybble::NYBBLE_TIER
