shuttle_compile_together(shuttle calls low_latency.cpp throughput.cpp)
