# Fuzz targets for what peers send. They need AddressSanitizer to see an access out of range, and so
# are only in that build. There ctest runs them on seeded inputs. For libFuzzer:
#
#   CXX=clang++-19 cmake -B build/fuzz -DSHUTTLE_CUDA=OFF -DSHUTTLE_TESTS=ON \
#     -DSHUTTLE_SANITIZER=address,undefined -DSHUTTLE_LIBFUZZER=ON
#   cmake --build build/fuzz --target fuzz_messages
#   build/fuzz/tests/cpp/fuzz_messages -max_total_time=60
option(SHUTTLE_LIBFUZZER "Build the fuzz_* programs; needs a recent Clang" OFF)
if(NOT SHUTTLE_SANITIZER MATCHES "address")
  if(SHUTTLE_LIBFUZZER)
    message(FATAL_ERROR "SHUTTLE_LIBFUZZER needs -DSHUTTLE_SANITIZER=address,undefined")
  endif()
  return()
endif()

add_library(fuzz_targets OBJECT
  fuzz/clock.cpp
  fuzz/fence.cpp
  fuzz/heartbeat.cpp
  fuzz/messages.cpp
  fuzz/rejections.cpp
  fuzz/scenario.cpp
  fuzz/startup.cpp)
target_include_directories(fuzz_targets PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fuzz_targets PUBLIC shuttle::shuttle Threads::Threads)
# Compiling takes longer than the seeded runs.
set_target_properties(fuzz_targets PROPERTIES UNITY_BUILD ON)
target_compile_options(fuzz_targets PUBLIC -O0)
# See clock.cpp and fence.cpp.
foreach(symbol _ZNSt6chrono3_V212steady_clock3nowEv poll sched_yield nanosleep bind connect sendto)
  target_link_options(fuzz_targets INTERFACE LINKER:--wrap=${symbol})
endforeach()
shuttle_warnings(fuzz_targets)

add_executable(seeded_fuzz fuzz/main.cpp)
target_link_libraries(seeded_fuzz PRIVATE fuzz_targets)
shuttle_warnings(seeded_fuzz)

add_test(NAME rejections COMMAND seeded_fuzz rejections)
add_test(NAME fuzz_heartbeat COMMAND seeded_fuzz heartbeat 1 300)
add_test(NAME fuzz_messages COMMAND seeded_fuzz messages 1 400)
add_test(NAME fuzz_startup COMMAND seeded_fuzz startup 1 200)
set_tests_properties(rejections fuzz_heartbeat fuzz_messages fuzz_startup
  PROPERTIES TIMEOUT 120)

if(SHUTTLE_LIBFUZZER)
  target_compile_options(shuttle PRIVATE -fsanitize=fuzzer-no-link)
  target_compile_options(fuzz_targets PRIVATE -fsanitize=fuzzer-no-link)
  foreach(name fuzz_heartbeat fuzz_messages fuzz_startup)
    add_executable(${name} fuzz/libfuzzer.cpp)
    target_compile_definitions(${name} PRIVATE SHUTTLE_FUZZ_TARGET=${name})
    target_link_libraries(${name} PRIVATE fuzz_targets)
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  endforeach()
endif()
