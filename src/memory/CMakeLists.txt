shuttle_compile_together(shuttle memory host_memory.cpp host_pages.cpp peer_mapping.cpp)
if(SHUTTLE_CUDA)
  shuttle_compile_together(shuttle memory cuda_driver.cpp cuda_memory.cpp pinned_memory.cpp)
endif()
