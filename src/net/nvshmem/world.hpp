// The one NVSHMEM that a process can have, which its communicators share.
//
// It runs for one group until the process ends, and gives no memory back: a closed port's memory
// goes to a later port. Releasing either is collective, whereas ports close one by one. Nor would
// it help to wait for the next start-up. NVSHMEM 3.4 keeps descriptors of unregistered memory,
// which thus stays allocated, and a process that has started it twice can crash when it exits.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "net/nvshmem/plan.hpp"
#include "net/nvshmem/queue_pair.hpp"

namespace shuttle::transport::nvshmem {

/// Symmetric memory that the rank's local peers have mapped too.
struct Slab {
  std::vector<Region> regions;  // By local rank.
  std::byte* symmetric = nullptr;
  std::size_t bytes = 0;
  std::weak_ptr<void> user;
};

/// One start-up's exclusive use of the world. The constructor, `join`, `expect_deadlines` and
/// `take` are collective, and throw the same StartupFailure on every rank.
class Session {
 public:
  /// Changes nothing, and throws if the world is taken by someone who cannot share it.
  Session(const Bootstrap& bootstrap, const PortRequest& request);

  /// Starts NVSHMEM for this group, unless it already runs.
  void join();
  /// Fails the start-up if some rank's kernels cannot poll its NIC's queues.
  void expect_deadlines() const;
  /// A slab whose first `bytes` are zeros. It is `user`'s until that ends, which must be after
  /// its last kernel.
  const Slab& take(std::size_t bytes, const std::shared_ptr<void>& user);

  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] QueuePairs queue_pairs() const;
  [[nodiscard]] bool has_ibgda() const;
  [[nodiscard]] std::string describe() const;

 private:
  struct World;

  void check_fit(const Plan& current) const;
  [[nodiscard]] Slab* find_unused(std::size_t bytes) const;
  Slab& allocate(std::size_t bytes);
  void together(const char* action, std::function<void()> work);

  const Bootstrap& bootstrap_;
  const PortRequest& request_;
  Plan plan_;
  World& world_;
  std::unique_lock<std::mutex> lock_;
};

}  // namespace shuttle::transport::nvshmem
