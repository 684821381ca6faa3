# The kernels for groups that span nodes have a target of their own. Only its device code is kept:
# it is linked into images, which the library holds as data and loads when it needs one. So the
# kernels for one node stay free of calls, and a port's library is never linked on the host.
#
# Each GPU-initiated port has an image: the same kernels, linked with its device code. Any image
# also serves the ports that have a proxy.

# The linker makes machine code only.
block(PROPAGATE shuttle_image_architectures)
  set(architectures ${CMAKE_CUDA_ARCHITECTURES})
  if(architectures MATCHES "^(all|all-major|native)$")
    string(TOUPPER ${architectures} keyword)
    string(REPLACE - _ keyword ${keyword})
    set(architectures ${CMAKE_CUDA_ARCHITECTURES_${keyword}})
  endif()
  list(TRANSFORM architectures REPLACE "-(real|virtual)$" "")
  list(REMOVE_DUPLICATES architectures)
  set(shuttle_image_architectures ${architectures})
endblock()

# Adds a target whose objects go into images.
function(shuttle_device_objects target)
  add_library(${target} OBJECT ${ARGN})
  list(TRANSFORM shuttle_image_architectures APPEND -real OUTPUT_VARIABLE architectures)
  set_target_properties(${target} PROPERTIES
    CUDA_SEPARABLE_COMPILATION ON CUDA_ARCHITECTURES "${architectures}")
  target_include_directories(${target} PRIVATE
    ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  # A function that is not inlined must fit the registers of a block of 1024 threads. A kernel's own
  # launch bounds override the limit.
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr -lineinfo -maxrregcount=64)
  shuttle_warnings(${target})
endfunction()

shuttle_device_objects(shuttle_across_nodes)

# Asks for the image `shuttle_kernels_<name>`. `source` defines protocol::gpu_port, and is compiled
# by the target shuttle_<name>_device. Any further arguments are the device libraries that it calls.
function(shuttle_gpu_port name source)
  shuttle_device_objects(shuttle_${name}_device ${source})
  set_property(TARGET shuttle_${name}_device PROPERTY SHUTTLE_DEVICE_LIBRARIES ${ARGN})
  set_property(TARGET shuttle_across_nodes APPEND PROPERTY SHUTTLE_GPU_PORTS ${name})
  target_compile_definitions(shuttle_across_nodes PRIVATE SHUTTLE_GPU_PORTS)
endfunction()

function(shuttle_link_kernel_image name file)
  set(targets shuttle_across_nodes)
  set(inputs $<TARGET_OBJECTS:shuttle_across_nodes>)
  if(TARGET shuttle_${name}_device)
    get_property(libraries TARGET shuttle_${name}_device PROPERTY SHUTTLE_DEVICE_LIBRARIES)
    list(APPEND targets shuttle_${name}_device)
    list(APPEND inputs $<TARGET_OBJECTS:shuttle_${name}_device> ${libraries})
  endif()
  list(TRANSFORM shuttle_image_architectures REPLACE "^.+$" "-gencode=arch=compute_\\0,code=sm_\\0"
    OUTPUT_VARIABLE options)
  if(CMAKE_CUDA_HOST_COMPILER)
    list(APPEND options "-ccbin=${CMAKE_CUDA_HOST_COMPILER}")
  endif()
  if(SHUTTLE_WERROR)
    list(APPEND options -Xnvlink=-Werror)
  endif()
  find_program(SHUTTLE_BIN2C bin2c HINTS "${CUDAToolkit_BIN_DIR}" REQUIRED)
  set(image "${CMAKE_CURRENT_BINARY_DIR}/${file}")
  # Host code does not show what is used: the kernels and a port's state are found by name.
  add_custom_command(OUTPUT "${image}.cpp" BYPRODUCTS "${image}.fatbin"
    COMMAND "${CMAKE_CUDA_COMPILER}" -dlink -fatbin ${options} -Xnvlink=-ignore-host-info
            -Xfatbin=-compress-all ${inputs} -o "${image}.fatbin"
    COMMAND "${SHUTTLE_BIN2C}" --name shuttle_kernels_${name} --type longlong
            "${image}.fatbin" > "${image}.cpp"
    DEPENDS ${targets} ${inputs}
    COMMENT "Linking the kernels for several nodes (${name})"
    COMMAND_EXPAND_LISTS VERBATIM)
  target_sources(shuttle PRIVATE "${image}.cpp")
endfunction()

# Call it after all ports, in the folder that made the library. A proxy uses the first image.
function(shuttle_link_kernel_images)
  get_property(ports TARGET shuttle_across_nodes PROPERTY SHUTTLE_GPU_PORTS)
  if(NOT ports)
    set(ports proxy)
  endif()
  list(POP_FRONT ports first)
  shuttle_link_kernel_image(${first} kernels_across_nodes)
  foreach(name ${ports})
    shuttle_link_kernel_image(${name} kernels_${name})
  endforeach()
  file(CONFIGURE OUTPUT kernels_for_proxy.cpp CONTENT [[
extern "C" unsigned long long shuttle_kernels_${first}[];
extern "C" const void* const shuttle_kernels_for_proxy = shuttle_kernels_${first};
]])
  target_sources(shuttle PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/kernels_for_proxy.cpp")
endfunction()
