# The other kernels in a unit can change a kernel's machine code, through macros, inlining and the
# alignment of shared memory. These groups give the same code as their files alone do.
shuttle_compile_together(shuttle rows combine.cu dispatch.cu spread.cu)
shuttle_compile_together(shuttle small add_parts.cu connect_check.cu masks.cu refuse.cu)
shuttle_compile_together(shuttle receives
  low_latency/combine_receive.cu
  low_latency/dispatch_receive.cu)
shuttle_compile_together(shuttle with_masks low_latency/masking.cu low_latency/membership.cu)
target_sources(shuttle PRIVATE
  deliver.cu
  layout.cu
  low_latency/combine_send.cu
  low_latency/dispatch_send.cu
  plan.cu)

target_sources(shuttle_across_nodes PRIVATE
  combine.cu
  deliver.cu
  dispatch.cu
  connect_check.cu
  layout.cu
  low_latency/combine_receive.cu
  low_latency/combine_send.cu
  low_latency/dispatch_receive.cu
  low_latency/dispatch_send.cu
  low_latency/membership.cu
  masks.cu
  plan.cu
  refuse.cu
  spread.cu)
