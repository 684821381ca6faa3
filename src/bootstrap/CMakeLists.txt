target_sources(shuttle PRIVATE fd_exchange.cpp)
