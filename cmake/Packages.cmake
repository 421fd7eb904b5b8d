# Finds what the build takes from Python packages.

# Sets `result` to the folder of `package` that holds `file`. With OPTIONAL, it is empty if there is none.
function(nybble_find_in_package result package file)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(*u.find_spec('${package}').submodule_search_locations, sep=';', end='')"
    OUTPUT_VARIABLE folders ERROR_QUIET)
  foreach(folder IN LISTS folders)
    if(EXISTS "${folder}/${file}")
      set(${result} "${folder}" PARENT_SCOPE)
      return()
    endif()
  endforeach()
  if(NOT "OPTIONAL" IN_LIST ARGN)
    message(FATAL_ERROR "No ${file} in the Python package ${package}: install the build requirements of pyproject.toml")
  endif()
  set(${result} "" PARENT_SCOPE)
endfunction()

function(nybble_use_nvcc_from_pypi)
  nybble_find_in_package(nvidia nvidia cu13/bin/nvcc OPTIONAL)
  if(NOT nvidia)
    message(FATAL_ERROR "No nvcc that fits was found. Put one on the PATH, let pip isolate the build, or set NYBBLE_ARCHS=none")
  endif()
  set(CMAKE_CUDA_COMPILER "${nvidia}/cu13/bin/nvcc" PARENT_SCOPE)
  # nvcc looks for its libraries in lib64, and the wheel has them in lib.
  set(CMAKE_CUDA_FLAGS "$ENV{CUDAFLAGS} -L\"${nvidia}/cu13/lib\"" PARENT_SCOPE)
  link_directories("${nvidia}/cu13/lib")
endfunction()
