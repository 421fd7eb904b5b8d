// The kernels, compiled for the CPU and called through ctypes.
#include "device.h"
#include "megakernel/kernel.cuh"
#include "weights/pack.cuh"

using namespace nybble;

extern "C" void decode(const megakernel::Launch* launch, int blocks) {
  emulator::launch(blocks, megakernel::kThreads, shared_bytes(*launch), [&] { NYBBLE_TIER::decode_kernel(*launch); });
}

extern "C" void pack(const void* source, int64_t dtype, int64_t rows, int64_t columns, int64_t row_stride,
                     int64_t column_stride, uint16_t* target, int64_t first_row, int64_t row_step) {
  const PackParams p = {source, Dtype(dtype), rows, columns, row_stride, column_stride, target, first_row, row_step};
  emulator::launch(2, 32, 0, [&] { NYBBLE_TIER::pack_kernel(p); });
}
