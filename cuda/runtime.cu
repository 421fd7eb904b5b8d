#include <cuda.h>

#include <atomic>
#include <stdexcept>
#include <string>

#include "runtime.cuh"

namespace nybble::NYBBLE_TIER {
namespace {

void check(cudaError_t error, const char* what) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  if (error == cudaErrorInsufficientDriver || error == cudaErrorUnsupportedPtxVersion)
    throw std::runtime_error("the NVIDIA driver is older than CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
                             std::to_string(CUDART_VERSION % 1000 / 10) +
                             ", which built nybble; update it, or build with an older toolkit");
  throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(error));
}

// Every launch asks, so the answers are kept.
template <cudaDeviceAttr kAttribute>
int device_attribute(int device) {
  thread_local int known_device = -1, value;
  if (device != known_device) {
    known_device = -1;
    check(cudaDeviceGetAttribute(&value, kAttribute, device), "asking about the GPU");
    known_device = device;
  }
  return value;
}

}  // namespace

int current_device() {
  int device;
  check(cudaGetDevice(&device), "finding the current GPU");
  return device;
}

int multiprocessors(int device) { return device_attribute<cudaDevAttrMultiProcessorCount>(device); }

int capability(int device) {
  return 10 * device_attribute<cudaDevAttrComputeCapabilityMajor>(device) +
         device_attribute<cudaDevAttrComputeCapabilityMinor>(device);
}

DeviceScope::DeviceScope(int device) : device_(device), previous_(current_device()) {
  if (previous_ != device_) check(cudaSetDevice(device_), "selecting the GPU");
}

DeviceScope::~DeviceScope() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

void zero_memory(void* memory, size_t bytes, Stream stream) {
  const DeviceScope scope(stream.device);
  check(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(stream.handle)), "clearing memory");
}

void copy_memory(void* to, const void* from, size_t bytes, Stream stream) {
  const DeviceScope scope(stream.device);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, static_cast<cudaStream_t>(stream.handle)),
        "copying");
}

void encode_tensor_map(void* map, const TensorShape& t) {
  // Looked up through the runtime, so that the module does not link the driver.
  static const auto encode = [] {
    void* address = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &address, 12000, cudaEnableDefault), "the driver");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(address);
  }();
  const cuuint32_t steps[] = {1, 1, 1, 1};
  auto attempt = [&] {
    return encode(static_cast<CUtensorMap*>(map), CU_TENSOR_MAP_DATA_TYPE_UINT64, 4, const_cast<void*>(t.data),
                  reinterpret_cast<const cuuint64_t*>(t.sizes), reinterpret_cast<const cuuint64_t*>(t.strides),
                  reinterpret_cast<const cuuint32_t*>(t.box), steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  t.swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = attempt();
  // The runtime gives a new thread its context only at the first call that needs one.
  if (result == CUDA_ERROR_INVALID_CONTEXT && cudaSetDevice(current_device()) == cudaSuccess) result = attempt();
  if (result != CUDA_SUCCESS)
    throw std::runtime_error("the driver refused a tensor map: error " + std::to_string(result));
}

void Kernel::launch(const char* name, const void* params, Grid grid, Stream stream) {
  const DeviceScope scope(stream.device);
  // Only the megakernel takes what the GPU at hand has.
  if (grid.shared_bytes > Arch::kSharedBytes && !grid.cooperative)
    throw std::logic_error(std::string(name) + " asked for more shared memory than its tier may");
  const std::atomic_ref devices(prepared);
  if (const uint64_t bit = stream.device < 64 ? 1ull << stream.device : 0; grid.shared_bytes && !(devices & bit)) {
    const int limit = device_attribute<cudaDevAttrMaxSharedMemoryPerBlockOptin>(stream.device);
    check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, limit), name);
    devices |= bit;
  }
  cudaLaunchAttribute attributes[3];
  unsigned count = 0;
  auto add = [&](cudaLaunchAttributeID id) -> auto& { return (attributes[count++] = {id}).val; };
  if (grid.cooperative) add(cudaLaunchAttributeCooperative).cooperative = 1;
  if (grid.overlaps) add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
  if (grid.cluster > 1)
    add(cudaLaunchAttributeClusterDimension).clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config = {dim3(grid.blocks),
                                     dim3(grid.threads),
                                     static_cast<size_t>(grid.shared_bytes),
                                     static_cast<cudaStream_t>(stream.handle),
                                     attributes,
                                     count};
  void* arguments[] = {const_cast<void*>(params)};
  check(cudaLaunchKernelExC(&config, function, arguments), name);
}

}  // namespace nybble::NYBBLE_TIER
