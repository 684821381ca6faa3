# A clean run under ThreadSanitizer means something only if a broken protocol would not be clean.
# This builds the example with a signal that does not release.
#
# The CPU's executor is the only source that posts signals. Its object here takes the place of the
# one in the library.
add_executable(relaxed_signal
  ${PROJECT_SOURCE_DIR}/examples/round_trip.cpp
  ${PROJECT_SOURCE_DIR}/src/backend/cpu/executor.cpp)
target_include_directories(relaxed_signal PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(relaxed_signal PRIVATE
  SHUTTLE_TEST_FAULTS="support/one_fault.hpp"
  SHUTTLE_PLANTED_FAULT="signal_without_release")
target_link_libraries(relaxed_signal PRIVATE shuttle::shuttle Threads::Threads)

add_test(NAME relaxed_signal_is_caught COMMAND relaxed_signal)
set_tests_properties(relaxed_signal_is_caught PROPERTIES
  ENVIRONMENT TSAN_OPTIONS=halt_on_error=1
  PASS_REGULAR_EXPRESSION "ThreadSanitizer: data race"
  TIMEOUT 120)
