#include "net/nvshmem/step.hpp"

#include <algorithm>
#include <cstdint>
#include <future>
#include <thread>

#include "net/nvshmem/library.hpp"
#include "net/port.hpp"

namespace shuttle::transport::nvshmem {

void run_step(const Bootstrap& bootstrap, const char* action, std::chrono::nanoseconds limit,
              std::function<void()> work, std::chrono::nanoseconds interval) {
  std::packaged_task<void()> task(std::move(work));
  const std::shared_future<void> outcome = task.get_future();
  bootstrap.run([&] { std::thread(std::move(task)).detach(); });

  // Every rank decides by what was gathered, so all make the same number of all-gathers.
  enum class Step : std::uint8_t { kOverdue, kRunning, kEnded };
  const auto ends = [&] { return outcome.wait_for(interval) == std::future_status::ready; };
  std::vector<Step> steps;
  std::chrono::nanoseconds waited{};
  do {
    waited += interval;
    try {
      steps = bootstrap.gather([&] {
        if (!ends()) return waited < limit ? Step::kRunning : Step::kOverdue;
        outcome.get();
        return Step::kEnded;
      });
    } catch (const StartupFailure& failure) {
      // No other port may start beside a thread that still waits in NVSHMEM for the failed rank.
      if (std::ranges::count(bootstrap.gather([&] { return ends() ? 1 : 0; }), 0) == 0) throw;
      throw PortHung(failure.culprit(),
                     concat(failure.what(), "; or set SHUTTLE_NETWORK=libfabric"));
    }
  } while (std::ranges::min(steps) == Step::kRunning);
  const auto overdue = std::ranges::find(steps, Step::kOverdue);
  if (overdue == steps.end()) return;
  const Failure failure = refusal(
      concat("NVSHMEM did not ", action, " within ",
             std::chrono::duration_cast<std::chrono::seconds>(limit).count(), " s"),
      "look for a rank's error with NVSHMEM_DEBUG=INFO, check NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME, "
      "set SHUTTLE_TOPOLOGY=rails if only rails connect");
  throw PortHung(static_cast<int>(overdue - steps.begin()), failure.what());
}

}  // namespace shuttle::transport::nvshmem
