# Finds NVSHMEM in NVSHMEM_HOME or among Python's packages, and sets `nvshmem_headers` and
# `nvshmem_archive`. -DSHUTTLE_NVSHMEM=ON insists on it, and OFF leaves it out.

# Sets `result` to the folder of NVIDIA's PyPI package, as `python` sees it, if that package is for
# this release of CUDA. Device code cannot be linked across releases.
function(shuttle_nvshmem_package result python)
  execute_process(
    COMMAND "${python}" -c "import importlib.metadata as m, sys; \
print(m.distribution(sys.argv[1]).locate_file('nvidia/nvshmem'))"
            nvidia-nvshmem-cu${CUDAToolkit_VERSION_MAJOR}
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

function(shuttle_find_nvshmem)
  if(NVSHMEM_HOME)
    set(home "${NVSHMEM_HOME}")
  else()
    set(home "$ENV{NVSHMEM_HOME}")
  endif()
  foreach(python IN ITEMS ${Python_EXECUTABLE} python3)
    if(NOT home)
      shuttle_nvshmem_package(home "${python}")
    endif()
  endforeach()

  find_file(archive libnvshmem_device.a PATHS "${home}/lib" "${home}/lib64"
    NO_DEFAULT_PATH NO_CACHE)
  set(version_header "${home}/include/non_abi/nvshmem_version.h")
  if(NOT home OR NOT archive OR NOT EXISTS "${version_header}")
    return()
  endif()
  file(STRINGS "${version_header}" lines REGEX "define NVSHMEM_VENDOR_(MAJOR|MINOR)_VERSION")
  string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
  list(JOIN numbers . version)
  if(version VERSION_GREATER_EQUAL 3.4)
    set(nvshmem_headers "${home}/include" PARENT_SCOPE)
    set(nvshmem_archive "${archive}" PARENT_SCOPE)
  endif()
endfunction()

shuttle_find_nvshmem()
# Left out of the cache unless it is given, so that the next build notices a new installation.
if(NOT DEFINED SHUTTLE_NVSHMEM)
  if(nvshmem_archive)
    set(SHUTTLE_NVSHMEM ON)
  else()
    set(SHUTTLE_NVSHMEM OFF)
  endif()
endif()

if(NOT SHUTTLE_NVSHMEM)
  message(STATUS "Building without NVSHMEM")
  unset(nvshmem_headers)
  unset(nvshmem_archive)
elseif(nvshmem_archive)
  message(STATUS "Building with NVSHMEM: ${nvshmem_archive}")
else()
  message(FATAL_ERROR "SHUTTLE_NVSHMEM is on, but NVSHMEM 3.4 or later was not found. Install "
    "nvidia-nvshmem-cu${CUDAToolkit_VERSION_MAJOR} with pip, or set NVSHMEM_HOME to its folder.")
endif()
set(SHUTTLE_NVSHMEM_HEADERS "${nvshmem_headers}" CACHE INTERNAL "For scripts/tidy")
