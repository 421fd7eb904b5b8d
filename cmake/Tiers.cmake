# One static library per tier, all from the same sources.

# Each has the code to generate, the version whose features it uses, the oldest and newest compute capabilities that
# run it, and any definitions. toolchain.py chooses among them.
set(NYBBLE_TIER_sm_120f sm_120f 120 120 129)
set(NYBBLE_TIER_sm_90a sm_90a 90 90 90)
set(NYBBLE_TIER_sm_80 sm_80+compute_80 80 80 9999)
set(NYBBLE_TIER_sm_75 sm_75+compute_75 75 75 9999)
set(NYBBLE_TIER_sm_70 sm_70+compute_70 70 70 9999)

# Only for tests: sm_120f on Hopper, with its one new instruction emulated.
set(NYBBLE_TIER_sm_120f_emulated sm_90 120 90 90 NYBBLE_EMULATE_FP4)

# Turns the value of NYBBLE_ARCHS into a list of tiers, best first, and says whether nvcc is `installed` or from `pypi`.
function(nybble_choose_toolchain tiers origin request)
  execute_process(COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/cmake/toolchain.py" "${request}"
                          "${CMAKE_CUDA_COMPILER}"
                  OUTPUT_VARIABLE chosen ERROR_VARIABLE remark RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "${remark}")
  elseif(remark)
    message(WARNING "${remark}")
  endif()
  list(POP_FRONT chosen first)
  set(${origin} ${first} PARENT_SCOPE)
  set(${tiers} "${chosen}" PARENT_SCOPE)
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

# The decode kernel switches over all layouts for each chunk, and a tree of comparisons takes 200 clocks. Its
# instantiations must round alike, which they would not if the compiler chose what to fuse.
set_source_files_properties(cuda/megakernel/launch.cu PROPERTIES COMPILE_OPTIONS "--jump-table-density=50;-fmad=false")
