target_sources(shuttle PRIVATE service_thread.cpp)
