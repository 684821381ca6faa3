target_sources(shuttle PRIVATE wire.cpp)
