if(SHUTTLE_CUDA)
  shuttle_compile_together(shuttle cuda
    executor.cpp
    gpu_interface.cpp
    gpus.cpp
    graph_lease.cpp
    launcher.cpp
    nvtx.cpp
    stream_order.cpp)
  add_subdirectory(kernels)
else()
  target_sources(shuttle PRIVATE absent.cpp)
endif()
