shuttle_compile_together(shuttle stage_arguments
  balance_args.cpp local_args.cpp low_latency_args.cpp throughput_args.cpp)
shuttle_compile_together(shuttle tensor_calls balance.cpp inputs.cpp low_latency.cpp throughput.cpp)
