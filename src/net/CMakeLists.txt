target_sources(shuttle PRIVATE registry.cpp)
shuttle_compile_together(shuttle nics ip.cpp nics.cpp)

# Builds a port from its sources, and defines SHUTTLE_PORT_<NAME> for its entry in registry.cpp.
function(shuttle_port name)
  shuttle_compile_together(shuttle ${name} ${ARGN})
  string(TOUPPER ${name} macro)
  set_property(SOURCE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/registry.cpp TARGET_DIRECTORY shuttle
    APPEND PROPERTY COMPILE_DEFINITIONS SHUTTLE_PORT_${macro})
endfunction()

# The proxy, and a folder for each port.
file(GLOB lists CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(list ${lists})
  cmake_path(GET list PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
