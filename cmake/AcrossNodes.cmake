# The target that compiles the kernels a second time, for groups that span nodes. Only the device
# code is kept: it is linked into one image, which the library holds as data and loads when it is
# needed. So the kernels for one node stay free of calls, and NVSHMEM's host code is never linked.
add_library(shuttle_across_nodes OBJECT)
# Their headers take longer to compile than most kernels, and the linker joins them anyway.
set_target_properties(shuttle_across_nodes PROPERTIES
  CUDA_SEPARABLE_COMPILATION ON UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(shuttle_across_nodes PRIVATE include src)
target_compile_definitions(shuttle_across_nodes PRIVATE SHUTTLE_ACROSS_NODES)
# A function that is not inlined must fit the registers of a block of 1024 threads. A kernel's own
# launch bounds override the limit.
target_compile_options(shuttle_across_nodes PRIVATE
  --expt-relaxed-constexpr -lineinfo -maxrregcount=64)
shuttle_warnings(shuttle_across_nodes)

block()
  set(architectures ${CMAKE_CUDA_ARCHITECTURES})
  if(architectures MATCHES "^(all|all-major|native)$")
    string(TOUPPER ${architectures} keyword)
    string(REPLACE - _ keyword ${keyword})
    set(architectures ${CMAKE_CUDA_ARCHITECTURES_${keyword}})
  endif()
  # The linker makes machine code only.
  list(TRANSFORM architectures REPLACE "-(real|virtual)$" "")
  list(REMOVE_DUPLICATES architectures)
  list(TRANSFORM architectures REPLACE "^.+$" "-gencode=arch=compute_\\0,code=sm_\\0"
    OUTPUT_VARIABLE link_options)
  list(TRANSFORM architectures APPEND -real)
  set_target_properties(shuttle_across_nodes PROPERTIES CUDA_ARCHITECTURES "${architectures}")

  if(CMAKE_CUDA_HOST_COMPILER)
    list(APPEND link_options "-ccbin=${CMAKE_CUDA_HOST_COMPILER}")
  endif()
  if(SHUTTLE_WERROR)
    list(APPEND link_options -Xnvlink=-Werror)
  endif()
  find_program(SHUTTLE_BIN2C bin2c HINTS "${CUDAToolkit_BIN_DIR}" REQUIRED)
  set(objects $<TARGET_OBJECTS:shuttle_across_nodes>)
  set(image "${CMAKE_CURRENT_BINARY_DIR}/kernels_across_nodes")
  # Host code does not show what is used: the kernels and NVSHMEM's state are found by name.
  add_custom_command(OUTPUT "${image}.cpp" BYPRODUCTS "${image}.fatbin"
    COMMAND "${CMAKE_CUDA_COMPILER}" -dlink -fatbin ${link_options} -Xnvlink=-ignore-host-info
            -Xfatbin=-compress-all ${objects} ${nvshmem_archive} -o "${image}.fatbin"
    COMMAND "${SHUTTLE_BIN2C}" --name shuttle_kernels_across_nodes --type longlong
            "${image}.fatbin" > "${image}.cpp"
    DEPENDS shuttle_across_nodes ${objects} ${nvshmem_archive}
    COMMENT "Linking the kernels for several nodes"
    COMMAND_EXPAND_LISTS VERBATIM)
  target_sources(shuttle PRIVATE "${image}.cpp")
endblock()
