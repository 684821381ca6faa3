if(SHUTTLE_CUDA AND SHUTTLE_NVSHMEM)
  shuttle_compile_together(shuttle nvshmem
    environment.cpp
    library.cpp
    mtu.cpp
    plan.cpp
    port.cpp
    world.cpp)
  target_include_directories(shuttle SYSTEM PRIVATE "${nvshmem_headers}")
  target_link_libraries(shuttle PRIVATE ${CMAKE_DL_LIBS})
else()
  target_sources(shuttle PRIVATE absent.cpp)
endif()
