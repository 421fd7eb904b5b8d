# One static library per tier, all from the same sources.

# Best first. Each has the code to generate, the version whose features it uses, the oldest and newest compute
# capabilities that run it, and any definitions.
set(NYBBLE_ALL_TIERS sm_120f sm_90a sm_80 sm_75 sm_70)
set(NYBBLE_TIER_sm_120f sm_120f 120 120 129)
set(NYBBLE_TIER_sm_90a sm_90a 90 90 90)
set(NYBBLE_TIER_sm_80 sm_80+compute_80 80 80 9999)
set(NYBBLE_TIER_sm_75 sm_75+compute_75 75 75 9999)
set(NYBBLE_TIER_sm_70 sm_70+compute_70 70 70 9999)

# Only for tests: sm_120f on Hopper, with its one new instruction emulated.
set(NYBBLE_TEST_TIERS sm_120f_emulated)
set(NYBBLE_TIER_sm_120f_emulated sm_90 120 90 90 NYBBLE_EMULATE_FP4)

# Turns the value of NYBBLE_ARCHS into a list of tiers, best first.
function(nybble_resolve_tiers result request)
  string(REGEX REPLACE "[, ]+" ";" wanted "${request}")
  if(request STREQUAL "none")
    set(wanted "")
  elseif("all" IN_LIST wanted)
    list(REMOVE_ITEM wanted all)
    list(APPEND wanted ${NYBBLE_ALL_TIERS})
  elseif(request STREQUAL "auto" OR request STREQUAL "")
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE found ERROR_QUIET)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" wanted "${found}")
    list(TRANSFORM wanted REPLACE "^9\\.0$" sm_90a)
    list(TRANSFORM wanted REPLACE "^12\\..$" sm_120f)
    list(TRANSFORM wanted REPLACE "^7\\.5$" sm_75)
    list(TRANSFORM wanted REPLACE "^7\\..$" sm_70)
    list(TRANSFORM wanted REPLACE "^[0-9].*" sm_80)
    if(NOT wanted)
      set(wanted sm_80)
    endif()
  endif()

  set(tiers "")
  foreach(tier IN LISTS NYBBLE_ALL_TIERS NYBBLE_TEST_TIERS)
    if(tier IN_LIST wanted)
      list(APPEND tiers ${tier})
      list(REMOVE_ITEM wanted ${tier})
    endif()
  endforeach()
  if(wanted)
    message(FATAL_ERROR "NYBBLE_ARCHS has '${wanted}'. Use auto, all, none, or some of: ${NYBBLE_ALL_TIERS}")
  endif()
  set(${result} ${tiers} PARENT_SCOPE)
endfunction()

# Leaves out of the list what the compiler does not know.
function(nybble_drop_unknown_tiers list)
  macro(drop tier compiler)
    if(${tier} IN_LIST ${list})
      message(WARNING "nybble: ${tier} is left out, since it needs ${compiler} and this is ${CMAKE_CUDA_COMPILER_VERSION}. "
                      "To build it, set CUDACXX to the nvcc of CUDA 12.9, which knows every tier")
      list(REMOVE_ITEM ${list} ${tier})
    endif()
  endmacro()
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
    drop(sm_70 "nvcc 12")
  elseif(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.9)
    drop(sm_120f "nvcc 12.9 or newer")
  endif()
  set(${list} "${${list}}" PARENT_SCOPE)
endfunction()

function(nybble_add_tier tier)
  list(POP_FRONT NYBBLE_TIER_${tier} code version oldest newest)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/cuda/*.cu")
  add_library(nybble_${tier} STATIC ${sources})
  set_target_properties(nybble_${tier} PROPERTIES CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY Static)
  # nvcc spends three seconds on its own headers for each file, so CMAKE_UNITY_BUILD makes one file of each folder.
  set_target_properties(nybble_${tier} PROPERTIES UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS sources)
    string(REGEX MATCH "([^/]+)/[^/]+$" _ "${source}")
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${CMAKE_MATCH_1})
  endforeach()
  add_dependencies(nybble_${tier} tables)
  target_compile_definitions(nybble_${tier} PRIVATE NYBBLE_TIER=${tier} NYBBLE_TIER_VERSION=${version}
                             NYBBLE_TIER_OLDEST=${oldest} NYBBLE_TIER_NEWEST=${newest} ${NYBBLE_TIER_${tier}})
  # By flags, since only the newest CMake knows the name of a family such as 120f.
  string(REGEX MATCH "[0-9]+[a-z]?" virtual ${code})
  string(REPLACE "+" "," code ${code})
  target_compile_options(nybble_${tier} PRIVATE -arch=compute_${virtual} -code=${code} -Xfatbin=-compress-all
                         -Wno-deprecated-gpu-targets)
endfunction()

# The decode kernel switches over all layouts for each chunk, and a tree of comparisons takes 200 clocks.
set_source_files_properties(cuda/megakernel/launch.cu PROPERTIES COMPILE_OPTIONS --jump-table-density=50)
