# The other kernels in a file can change a kernel's machine code, through inlining and the alignment
# of shared memory. Each file gives the same code as its kernels alone do.
target_sources(shuttle PRIVATE
  one_node/balance.cu
  one_node/combine_send.cu
  one_node/combine_terms.cu
  one_node/control.cu
  one_node/deliver.cu
  one_node/dispatch_send.cu
  one_node/layout.cu
  one_node/masking.cu
  one_node/plan.cu
  one_node/receives.cu
  one_node/rows.cu)

target_sources(shuttle_across_nodes PRIVATE across_nodes/low_latency.cu across_nodes/throughput.cu)
