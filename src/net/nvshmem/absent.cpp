// Takes the NVSHMEM port's place in a build without NVSHMEM, or without CUDA.
#include "net/ports.hpp"

namespace shuttle::transport {
namespace {

constexpr const char* kNotBuilt =
    "this build of Shuttle has no NVSHMEM; install nvidia-nvshmem-cu13 (or -cu12) and build "
    "Shuttle again with CUDA, or set SHUTTLE_NETWORK=libfabric";

}  // namespace

// Both take part in one round, as they do at first in a build with NVSHMEM. Ranks with different
// builds then agree on the error.
Port open_nvshmem(const Bootstrap& bootstrap, const PortRequest& /*request*/) {
  bootstrap.run([] { throw std::runtime_error(kNotBuilt); });
  return {};
}

std::optional<std::string> nvshmem_obstacle(const Bootstrap& bootstrap,
                                            const PortRequest& request) {
  try {
    open_nvshmem(bootstrap, request);
  } catch (const StartupFailure& failure) {
    return concat("rank ", failure.culprit(), ": ", failure.what());
  }
  return std::nullopt;
}

}  // namespace shuttle::transport
