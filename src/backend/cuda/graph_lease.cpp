#include "backend/cuda/graph_lease.hpp"

#include <atomic>
#include <utility>

#include "memory/cuda_driver.hpp"

namespace shuttle::cuda_backend {
namespace {

struct Lease {
  std::shared_ptr<void> resources;
  Lease* next = nullptr;
};

// A list without a lock or a destructor: CUDA may add to it while the process ends.
std::atomic<Lease*> ended_leases = nullptr;

void end_lease(void* object) {
  auto* lease = static_cast<Lease*>(object);
  lease->next = ended_leases.load();
  while (!ended_leases.compare_exchange_weak(lease->next, lease)) {
  }
}

}  // namespace

void lease_to_graph(cudaStream_t stream, std::shared_ptr<void> resources) {
  constexpr const char* kAction = "attach the communicator to the graph being captured";
  cudaStreamCaptureStatus status{};
  cudaGraph_t graph = nullptr;
  transport::require(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph), kAction);

  auto lease = std::make_unique<Lease>(std::move(resources));
  cudaUserObject_t object = nullptr;
  transport::require(
      cudaUserObjectCreate(&object, lease.get(), end_lease, 1, cudaUserObjectNoDestructorSync),
      kAction);
  std::ignore = lease.release();  // It is the object's now.
  const cudaError_t retained = cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove);
  if (retained != cudaSuccess) cudaUserObjectRelease(object);
  transport::require(retained, kAction);
}

void release_ended_leases() noexcept {
  for (Lease* lease = ended_leases.exchange(nullptr); lease != nullptr;) {
    delete std::exchange(lease, lease->next);
  }
}

}  // namespace shuttle::cuda_backend
