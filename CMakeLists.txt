cmake_minimum_required(VERSION 3.25)
project(shuttle VERSION 0.1.0 LANGUAGES CXX)

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  set(has_nvcc ON)
else()
  set(has_nvcc OFF)
endif()

option(SHUTTLE_CUDA "Build the CUDA back end" ${has_nvcc})
option(SHUTTLE_PYTHON "Build the Python extension" OFF)
option(SHUTTLE_TESTS "Build the C++ tests and examples" OFF)
option(SHUTTLE_WERROR "Treat warnings as errors" OFF)
set(SHUTTLE_SANITIZER "" CACHE STRING "A value for -fsanitize=, such as thread or address")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

if(SHUTTLE_CUDA)
  if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # Machine code for A100, H100 and B200; PTX for whatever comes after.
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100)
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  enable_language(CUDA)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's. It would quietly give nvcc C++17.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  find_package(CUDAToolkit REQUIRED)
endif()
find_package(Threads REQUIRED)
include(cmake/Together.cmake)
include(cmake/Warnings.cmake)

if(SHUTTLE_SANITIZER)
  add_compile_options(-fsanitize=${SHUTTLE_SANITIZER} -fno-sanitize-recover=all -g1 -O1)
  # GCC warns that ThreadSanitizer ignores fences; it needs none of the protocol's to see its order.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  add_link_options(-fsanitize=${SHUTTLE_SANITIZER})
endif()

add_library(shuttle STATIC
  src/transport/courier.cpp
  src/transport/domain.cpp
  src/transport/host_memory.cpp
  src/transport/host_pages.cpp
  src/transport/hotline.cpp
  src/transport/network/backlog.cpp
  src/transport/network/proxy.cpp
  src/transport/network/wire.cpp
  src/transport/service.cpp
  src/cpu/executor.cpp
  src/cpu/quantise.cpp
  src/cpu/sum.cpp
  src/runtime/communicator.cpp
  src/runtime/connection.cpp
  src/runtime/dump.cpp
  src/runtime/environment.cpp
  src/runtime/footprint.cpp
  src/runtime/heap.cpp
  src/runtime/inquiry.cpp
  src/runtime/low_latency_tasks.cpp
  src/runtime/messages.cpp
  src/runtime/network_settings.cpp
  src/runtime/nodes.cpp
  src/runtime/rehearsal.cpp
  src/runtime/settings.cpp
  src/runtime/tasks.cpp
  src/runtime/traffic.cpp
  src/runtime/watchdog.cpp)
add_library(shuttle::shuttle ALIAS shuttle)
target_compile_features(shuttle PUBLIC cxx_std_20)
target_include_directories(shuttle PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
target_link_libraries(shuttle PRIVATE Threads::Threads)
# A fused multiply-add would round a weighted sum differently from machine to machine.
target_compile_options(shuttle PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)
shuttle_warnings(shuttle)
include(cmake/Libfabric.cmake)

if(SHUTTLE_CUDA)
  set(shuttle_kernels
    src/cuda/combine.cu
    src/cuda/deliver.cu
    src/cuda/dispatch.cu
    src/cuda/greet.cu
    src/cuda/layout.cu
    src/cuda/low_latency/combine_receive.cu
    src/cuda/low_latency/combine_send.cu
    src/cuda/low_latency/dispatch_receive.cu
    src/cuda/low_latency/dispatch_send.cu
    src/cuda/low_latency/muster.cu
    src/cuda/masks.cu
    src/cuda/plan.cu
    src/cuda/refuse.cu
    src/cuda/spread.cu)
  target_sources(shuttle PRIVATE
    src/transport/cuda_driver.cpp
    src/transport/cuda_memory.cpp
    src/cuda/executor.cpp
    src/cuda/graph_lease.cpp
    src/cuda/kernel_set.cpp
    src/cuda/low_latency/masking.cu
    src/cuda/parts.cu
    src/cuda/range.cpp
    ${shuttle_kernels})
  include(cmake/AcrossNodes.cmake)
  # The protocol uses std::array and std::bit_cast, which are constexpr but not marked for devices.
  target_compile_options(shuttle PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -lineinfo>)
  # Static, so that the library loads where there is no CUDA at all.
  target_link_libraries(shuttle PRIVATE CUDA::cudart_static)
else()
  target_sources(shuttle PRIVATE src/cuda/absent.cpp src/transport/network/nvshmem/absent.cpp)
endif()

shuttle_compile_together(shuttle transport "src/transport/(network/)?[a-z_]+[.]cpp$")
shuttle_compile_together(shuttle libfabric "src/transport/network/libfabric/")
shuttle_compile_together(shuttle nvshmem "src/transport/network/nvshmem/")
shuttle_compile_together(shuttle cuda "src/(cuda/[a-z_]+|transport/cuda_[a-z]+)[.]cpp$")
shuttle_compile_together(shuttle runtime "src/runtime/")
# Apart from the rest, since messages.cpp hides the `name_of` that they call.
shuttle_compile_together(shuttle tasks "src/runtime/(footprint|tasks|low_latency_tasks)[.]cpp$")
# A kernel's neighbours can change its machine code, through macros, inlining and the alignment of
# shared memory. These groups give the same code as their files alone do.
shuttle_compile_together(shuttle rows "src/cuda/(combine|dispatch|spread)[.]cu$")
shuttle_compile_together(shuttle small "src/cuda/(greet|masks|parts|refuse)[.]cu$")
shuttle_compile_together(shuttle receives "src/cuda/low_latency/.*_receive[.]cu$")
shuttle_compile_together(shuttle with_masks "src/cuda/low_latency/(masking|muster)[.]cu$")

if(PROJECT_IS_TOP_LEVEL)
  include(cmake/Install.cmake)
endif()
if(SHUTTLE_PYTHON)
  add_subdirectory(python/binding)
endif()
if(SHUTTLE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  if(NOT SHUTTLE_SANITIZER)
    add_subdirectory(benchmarks)
  endif()
endif()
