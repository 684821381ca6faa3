add_subdirectory(health)
add_subdirectory(setup)
add_subdirectory(calls)
shuttle_compile_together(shuttle runtime communicator.cpp heap.cpp)
