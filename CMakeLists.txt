cmake_minimum_required(VERSION 3.26)  # 3.25.1, which Debian 12 has, silently compiles CUDA as C++17
project(nybble LANGUAGES CXX)

set(NYBBLE_ARCHS "auto" CACHE STRING "Tiers to build: auto, all, none, or a list such as sm_90a,sm_80")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)
include(cmake/Packages.cmake)
include(cmake/Tiers.cmake)

nybble_choose_toolchain(tiers nvcc_origin "${NYBBLE_ARCHS}")
if(tiers)
  if(nvcc_origin STREQUAL "pypi")
    nybble_use_nvcc_from_pypi()
  endif()
  enable_language(CUDA)
endif()
message(STATUS "nybble: building tiers [${tiers}]")

set(generated "${CMAKE_CURRENT_BINARY_DIR}/generated")
file(MAKE_DIRECTORY "${generated}")
add_custom_command(OUTPUT "${generated}/tables.h" DEPENDS cmake/tables.py VERBATIM
                   COMMAND Python::Interpreter "${PROJECT_SOURCE_DIR}/cmake/tables.py" "${generated}/tables.h")
add_custom_target(tables DEPENDS "${generated}/tables.h")
include_directories(cuda "${generated}")

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS cpp/*.cpp)
nanobind_add_module(_core STABLE_ABI NB_STATIC NOMINSIZE ${host_sources})
add_dependencies(_core tables)
nybble_find_in_package(tvm_ffi tvm_ffi include/dlpack/dlpack.h)
nybble_find_in_package(jaxlib jaxlib include/xla/ffi/api/ffi.h)
target_include_directories(_core PRIVATE cpp)
target_include_directories(_core SYSTEM PRIVATE "${tvm_ffi}/include" "${jaxlib}/include")
target_precompile_headers(_core PRIVATE cpp/op.h)
set_target_properties(_core PROPERTIES UNITY_BUILD OFF)  # the files of the ops reuse private names
# Without contraction, here and in cuda/weights/jobs.cu, the host and the GPU round alike.
target_compile_options(_core PRIVATE -Wall -ffp-contract=off -fno-strict-aliasing)
set_source_files_properties(cuda/weights/jobs.cu PROPERTIES COMPILE_OPTIONS -fmad=false)
# The module carries its own cudart and templates, which must not meet a framework's.
file(CONFIGURE OUTPUT "${generated}/exports.map" CONTENT "{ global: PyInit__core; local: *; };")
target_link_options(_core PRIVATE "LINKER:--version-script=${generated}/exports.map")

set(tier_list "")
foreach(tier IN LISTS tiers)
  nybble_add_tier(${tier})
  target_link_libraries(_core PRIVATE nybble_${tier})
  string(APPEND tier_list "NYBBLE_BUILT(${tier})\n")
endforeach()
file(CONFIGURE OUTPUT "${generated}/built_tiers.inc" CONTENT "${tier_list}")

install(TARGETS _core LIBRARY DESTINATION nybble)
