# Finds NVSHMEM in NVSHMEM_HOME or among Python's packages, and sets `nvshmem_headers` and
# `nvshmem_archive`. NVSHMEM_HOME and -DSHUTTLE_NVSHMEM=ON insist on it, and OFF leaves it out.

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

# Sets `nvshmem_problem` if the folder is of no use.
function(shuttle_use_nvshmem home)
  find_file(archive libnvshmem_device.a PATHS "${home}/lib" "${home}/lib64"
    NO_DEFAULT_PATH NO_CACHE)
  find_file(version_header nvshmem_version.h PATHS "${home}/include/c_api" "${home}/include/non_abi"
    NO_DEFAULT_PATH NO_CACHE)
  if(NOT archive)
    set(nvshmem_problem "${home} has no lib/libnvshmem_device.a" PARENT_SCOPE)
    return()
  elseif(NOT version_header)
    set(nvshmem_problem "${home} has no nvshmem_version.h in include/c_api or include/non_abi"
      PARENT_SCOPE)
    return()
  endif()
  file(STRINGS "${version_header}" lines REGEX "define NVSHMEM_VENDOR_(MAJOR|MINOR)_VERSION")
  string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
  list(JOIN numbers . version)
  if(version VERSION_LESS 3.4)
    set(nvshmem_problem "${home} has NVSHMEM ${version}, and Shuttle needs 3.4 or later"
      PARENT_SCOPE)
    return()
  endif()
  set(nvshmem_headers "${home}/include" PARENT_SCOPE)
  set(nvshmem_archive "${archive}" PARENT_SCOPE)
  set(nvshmem_version "${version}" PARENT_SCOPE)
endfunction()

if(NOT NVSHMEM_HOME)
  set(NVSHMEM_HOME "$ENV{NVSHMEM_HOME}")
endif()
set(nvshmem_folder "${NVSHMEM_HOME}")
foreach(python IN ITEMS ${Python_EXECUTABLE} python3)
  if(NOT nvshmem_folder)
    shuttle_nvshmem_package(nvshmem_folder "${python}")
  endif()
endforeach()
if(nvshmem_folder)
  shuttle_use_nvshmem("${nvshmem_folder}")
else()
  set(nvshmem_problem "Python has no package nvidia-nvshmem-cu${CUDAToolkit_VERSION_MAJOR}")
endif()

# Left out of the cache unless it is given, so that the next build notices a new installation.
if(NOT DEFINED SHUTTLE_NVSHMEM)
  if(nvshmem_archive OR NVSHMEM_HOME)
    set(SHUTTLE_NVSHMEM ON)
  else()
    message(WARNING "NVSHMEM is left out, because ${nvshmem_problem}. To hide this, pass "
      "-DSHUTTLE_NVSHMEM=OFF.")
    set(SHUTTLE_NVSHMEM OFF)
  endif()
endif()

if(NOT SHUTTLE_NVSHMEM)
  message(STATUS "Building without NVSHMEM")
  unset(nvshmem_headers)
  unset(nvshmem_archive)
elseif(nvshmem_archive)
  message(STATUS "Building with NVSHMEM ${nvshmem_version}: ${nvshmem_archive}")
elseif(NVSHMEM_HOME)
  message(FATAL_ERROR "NVSHMEM_HOME is of no use: ${nvshmem_problem}. Correct it or unset it, or "
    "pass -DSHUTTLE_NVSHMEM=OFF.")
else()
  message(FATAL_ERROR "SHUTTLE_NVSHMEM is on, but ${nvshmem_problem}. Install "
    "nvidia-nvshmem-cu${CUDAToolkit_VERSION_MAJOR} with pip, or set NVSHMEM_HOME to its folder.")
endif()
set(SHUTTLE_NVSHMEM_HEADERS "${nvshmem_headers}" CACHE INTERNAL "For scripts/tidy")
