find_package(GTest REQUIRED)

add_executable(round_trip ${PROJECT_SOURCE_DIR}/examples/round_trip.cpp)
target_link_libraries(round_trip PRIVATE shuttle::shuttle Threads::Threads)
shuttle_warnings(round_trip)

add_library(references OBJECT)
shuttle_compile_together(references references
  support/balance_reference.cpp
  support/dispatch_reference.cpp
  support/expert_case.cpp
  support/low_latency_reference.cpp
  support/reference.cpp
  support/values.cpp
  support/wire_formats.cpp)
add_library(test_support OBJECT)
shuttle_compile_together(test_support support
  support/balance_calls.cpp
  support/calls.cpp
  support/cluster.cpp
  support/device.cpp
  support/group.cpp
  support/low_latency_calls.cpp)
add_executable(shuttle_tests)
shuttle_compile_together(shuttle_tests throughput
  api/heap_test.cpp
  api/main.cpp
  api/startup_test.cpp
  api/throughput/arguments_test.cpp
  api/throughput/balance_test.cpp
  api/throughput/failure_test.cpp
  api/throughput/property_test.cpp
  api/throughput/rounding_test.cpp
  api/throughput/shapes_test.cpp)
shuttle_compile_together(shuttle_tests low_latency
  api/low_latency/arguments_test.cpp
  api/low_latency/failure_test.cpp
  api/low_latency/gate_test.cpp
  api/low_latency/property_test.cpp
  api/low_latency/rounding_test.cpp
  api/low_latency/shapes_test.cpp)
shuttle_compile_together(shuttle_tests nodes
  api/nodes/eager_test.cpp
  api/nodes/libfabric_test.cpp
  api/nodes/nodes_test.cpp)
foreach(target references test_support shuttle_tests)
  target_include_directories(${target} PRIVATE .)
  target_link_libraries(${target} PRIVATE shuttle::shuttle GTest::gtest Threads::Threads)
  shuttle_warnings(${target})
  # The reference rounds each product before it adds it.
  target_compile_options(${target} PRIVATE -ffp-contract=off)
endforeach()
target_link_libraries(shuttle_tests PRIVATE references test_support)
# The tests' own code is mostly GoogleTest's macros, which take longer to optimise than to run.
target_compile_options(shuttle_tests PRIVATE -O0)
if(SHUTTLE_CUDA)
  target_compile_definitions(test_support PRIVATE SHUTTLE_TESTS_CUDA)
  target_link_libraries(test_support PRIVATE CUDA::cudart_static)
endif()

add_test(NAME round_trip COMMAND round_trip)
add_test(NAME shuttle_tests COMMAND shuttle_tests)
set_tests_properties(round_trip shuttle_tests PROPERTIES TIMEOUT 600)

include(fuzz/Fuzz.cmake)
include(net/Libfabric.cmake)
if(NOT SHUTTLE_SANITIZER)
  include(Mpi.cmake)
  include(schedule/Schedules.cmake)
endif()

if(SHUTTLE_SANITIZER MATCHES "thread")
  # The references have one thread, and instrumenting them would only make the tests slow.
  target_compile_options(references PRIVATE -fno-sanitize=thread)
  include(PlantedFault.cmake)
endif()
