function(shuttle_benchmark name)
  add_executable(${name} ${name}.cpp ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name} PRIVATE shuttle::shuttle Threads::Threads)
  shuttle_warnings(${name})
  if(SHUTTLE_CUDA)
    target_compile_definitions(${name} PRIVATE SHUTTLE_BENCHMARKS_CUDA)
    target_link_libraries(${name} PRIVATE CUDA::cudart_static)
  endif()
endfunction()

shuttle_benchmark(scale_model)
set(scale_page -DPROGRAM=$<TARGET_FILE:scale_model> -DPAGE=${PROJECT_SOURCE_DIR}/docs/scale.md
  -P ${CMAKE_CURRENT_SOURCE_DIR}/ScalePage.cmake)
add_test(NAME scale_model COMMAND ${CMAKE_COMMAND} ${scale_page})
add_custom_target(scale_page COMMAND ${CMAKE_COMMAND} -DUPDATE=ON ${scale_page} VERBATIM)

shuttle_benchmark(proxy_rate)
if(SHUTTLE_CUDA)
  target_sources(proxy_rate PRIVATE commands.cu)
  target_compile_options(proxy_rate PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
endif()
add_test(NAME proxy_rate COMMAND proxy_rate --tokens 4096 --sms 2 --repeats 1)

find_library(SHUTTLE_LIBFABRIC_LIBRARY fabric HINTS "${SHUTTLE_LIBFABRIC_HEADERS}/.."
  PATH_SUFFIXES lib lib64 DOC "libfabric, which only the tcp_rate benchmark links")
if(SHUTTLE_HAS_LIBFABRIC AND SHUTTLE_LIBFABRIC_LIBRARY)
  shuttle_benchmark(tcp_rate plain_writer.cpp)
  target_include_directories(tcp_rate SYSTEM PRIVATE ${SHUTTLE_LIBFABRIC_HEADERS})
  target_link_libraries(tcp_rate PRIVATE ${SHUTTLE_LIBFABRIC_LIBRARY})
  add_test(NAME tcp_rate COMMAND tcp_rate --ranks-per-node 2 --tokens 64 --repeats 1)
else()
  add_test(NAME tcp_rate COMMAND ${CMAKE_COMMAND} -E echo "Skipped: it needs libfabric-dev")
  set_tests_properties(tcp_rate PROPERTIES SKIP_REGULAR_EXPRESSION Skipped)
endif()

set_tests_properties(scale_model proxy_rate tcp_rate PROPERTIES TIMEOUT 300)
