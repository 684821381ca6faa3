# Apart from the rest, since a test links its own build of it.
target_sources(shuttle PRIVATE executor.cpp)
shuttle_compile_together(shuttle cpu encode.cpp sum.cpp)
