shuttle_compile_together(shuttle proxy disconnects.cpp pending_writes.cpp proxy.cpp)
