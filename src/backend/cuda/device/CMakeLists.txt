if(SHUTTLE_NVSHMEM)
  target_sources(shuttle_across_nodes PRIVATE nvshmem.cu)
  set_source_files_properties(nvshmem.cu TARGET_DIRECTORY shuttle_across_nodes
    PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_compile_definitions(shuttle_across_nodes PRIVATE SHUTTLE_NVSHMEM)
  target_include_directories(shuttle_across_nodes SYSTEM PRIVATE "${nvshmem_headers}")
endif()
