shuttle_compile_together(shuttle proxy pending_writes.cpp proxy.cpp)
