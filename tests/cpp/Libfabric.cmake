# These tests reach below the public API.
add_executable(libfabric_tests nics_test.cpp proxy_test.cpp stuck_proxy_test.cpp)
target_include_directories(libfabric_tests PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(libfabric_tests PRIVATE shuttle::shuttle GTest::gtest_main Threads::Threads)
shuttle_warnings(libfabric_tests)
if(SHUTTLE_HAS_LIBFABRIC)
  target_sources(libfabric_tests PRIVATE
    libfabric/choice_test.cpp
    libfabric/strict_provider.cpp
    libfabric/strict_test.cpp
    libfabric_test.cpp)
  target_include_directories(libfabric_tests SYSTEM PRIVATE ${SHUTTLE_LIBFABRIC_HEADERS})
endif()
target_compile_options(libfabric_tests PRIVATE -O0)
shuttle_compile_together(libfabric_tests all ".")

add_test(NAME libfabric_tests COMMAND libfabric_tests)
set_tests_properties(libfabric_tests PROPERTIES TIMEOUT 300)
