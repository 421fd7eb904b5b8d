// A typed, strided view of someone else's memory.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>

#include <string>
#include <vector>

namespace nybble {

struct View {
  void* data;
  DLDataType dtype;
  DLDevice device;
  std::vector<int64_t> shape, strides;  // strides count elements
  nanobind::object owner;

  // Borrows a DLPack capsule, versioned or not. It stays unconsumed, so its producer's destructor frees it.
  static View from_capsule(nanobind::capsule capsule);

  // A contiguous array at an address on a GPU.
  static View from_address(uintptr_t address, std::vector<int64_t> shape, const std::string& dtype, int device);

  std::string dtype_name() const;
};

}  // namespace nybble
