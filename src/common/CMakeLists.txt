shuttle_compile_together(shuttle common environment.cpp service_thread.cpp)
