# These tests reach below the public API.
add_executable(libfabric_tests)
shuttle_compile_together(libfabric_tests net
  memory/gpu_share_test.cpp
  memory/links_test.cpp
  net/disconnects_test.cpp
  net/ip_test.cpp
  net/nics_test.cpp
  net/nvshmem/queue_pair_test.cpp
  net/proxy_test.cpp
  net/registry_test.cpp
  net/signal_count_test.cpp
  net/striped_carrier_test.cpp
  net/stuck_proxy_test.cpp)
target_include_directories(libfabric_tests PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(libfabric_tests PRIVATE shuttle::shuttle GTest::gtest_main Threads::Threads)
shuttle_warnings(libfabric_tests)
add_library(fake_nvml MODULE memory/fake_nvml.cpp)
shuttle_warnings(fake_nvml)
add_dependencies(libfabric_tests fake_nvml)
target_compile_definitions(libfabric_tests PRIVATE SHUTTLE_FAKE_NVML="$<TARGET_FILE:fake_nvml>")
if(SHUTTLE_HAS_LIBFABRIC)
  shuttle_compile_together(libfabric_tests net
    net/libfabric/choice_test.cpp
    net/libfabric/strict_provider.cpp
    net/libfabric/strict_test.cpp
    net/libfabric/tcp_test.cpp)
  target_include_directories(libfabric_tests SYSTEM PRIVATE ${SHUTTLE_LIBFABRIC_HEADERS})
endif()
if(SHUTTLE_CUDA AND SHUTTLE_NVSHMEM_HEADERS)
  shuttle_compile_together(libfabric_tests net net/nvshmem/startup_test.cpp)
  target_include_directories(libfabric_tests SYSTEM PRIVATE ${SHUTTLE_NVSHMEM_HEADERS}
    ${PROJECT_SOURCE_DIR}/src/net/nvshmem/rdma_core ${CUDAToolkit_INCLUDE_DIRS})
endif()
target_compile_options(libfabric_tests PRIVATE -O0)

add_test(NAME libfabric_tests COMMAND libfabric_tests)
set_tests_properties(libfabric_tests PROPERTIES TIMEOUT 300)
