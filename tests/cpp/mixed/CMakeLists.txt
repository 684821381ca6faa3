add_library(mixed_rounds OBJECT)
shuttle_compile_together(mixed_rounds mixed mixed_group.cpp ../support/device.cpp)
target_include_directories(mixed_rounds PRIVATE ..)
target_link_libraries(mixed_rounds PUBLIC shuttle::shuttle Threads::Threads)
shuttle_warnings(mixed_rounds)

add_executable(mixed_group)
target_link_libraries(mixed_group PRIVATE mixed_rounds)
add_test(NAME mixed_group COMMAND mixed_group)
set_tests_properties(mixed_group PROPERTIES TIMEOUT 120)

if(SHUTTLE_CUDA)
  target_compile_definitions(mixed_rounds PRIVATE SHUTTLE_TESTS_CUDA)
  target_link_libraries(mixed_rounds PUBLIC CUDA::cudart_static)

  # On a GPU this one must fail: the release that ends a low-latency send has only device scope.
  # These two objects take the place of those in the library.
  set(kernels ${PROJECT_SOURCE_DIR}/src/backend/cuda/kernels/one_node)
  add_executable(mixed_group_weakened EXCLUDE_FROM_ALL
    ${kernels}/combine_send.cu ${kernels}/dispatch_send.cu)
  target_include_directories(mixed_group_weakened PRIVATE .. ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(mixed_group_weakened PRIVATE
    SHUTTLE_TEST_FAULTS="support/one_fault.hpp"
    SHUTTLE_PLANTED_FAULT="device_scope_across_ranks")
  target_compile_options(mixed_group_weakened PRIVATE --expt-relaxed-constexpr)
  target_link_libraries(mixed_group_weakened PRIVATE mixed_rounds)
endif()
