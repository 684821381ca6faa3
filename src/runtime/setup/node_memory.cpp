#include "runtime/setup/node_memory.hpp"

namespace shuttle::runtime {

NodeMemory share_node_memory(const transport::Bootstrap& bootstrap, transport::MemorySystem& device,
                             transport::MemorySystem& host, transport::PeerMappingRequest request,
                             std::size_t host_segment_bytes, bool peer_access) {
  std::string obstacle = "peer_access (SHUTTLE_PEER_ACCESS) is off";
  if (peer_access) {
    try {
      return {transport::connect(bootstrap, device, request), ""};
    } catch (const transport::NoPeerAccess& failure) {
      if (request.allow_fabric) throw;  // Several hosts have no host memory in common.
      obstacle = concat("rank ", failure.culprit(), ": ", failure.what());
    }
  }
  request.segment_bytes = host_segment_bytes;
  // Results in a heap there would make the experts' kernels read across the link.
  request.heap_bytes = 0;
  return {transport::connect(bootstrap, host, request), obstacle};
}

}  // namespace shuttle::runtime
