// The watchdog's loop, and how it reports a failure or ends the process.
#include "runtime/health/watchdog.hpp"

#include <sysexits.h>
#include <unistd.h>

#include <cstdio>
#include <thread>

#include "common/environment.hpp"
#include "runtime/health/dump.hpp"
#include "runtime/health/messages.hpp"

namespace shuttle::runtime {
namespace {

using namespace std::chrono_literals;
using protocol::Mask;

constexpr auto kLongestDelivery = 5s;
constexpr auto kLongestFlush = 3s;

void print(const std::string& line) { std::ignore = std::fputs((line + "\n").c_str(), stderr); }

/// For the caller's code, which may never return. Unlike that of `std::async`, this future does not
/// wait for it when it is destroyed.
template <typename Action>
std::future<void> start_detached(Action action) {
  std::packaged_task<void()> task(std::move(action));
  std::future<void> done = task.get_future();
  std::thread(std::move(task)).detach();
  return done;
}

}  // namespace

Watchdog::Watchdog(const transport::Bootstrap& bootstrap, const protocol::GroupContext& context,
                   const Options& options)
    : context_(context),
      dump_folder_(path_variable("SHUTTLE_DUMP_DIR")),
      on_fault_(options.on_fault),
      before_exit_(options.before_exit),
      heartbeat_(bootstrap),
      blame_tracker_(context_, heartbeat_),
      warned_(context.ranks),
      masks_(context.ranks),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {
  if (heartbeat_.spans_hosts()) bootstrap.run([] {});  // No rank leaves while another looks for it.
}

void Watchdog::watch(const std::stop_token& stop) {
  for (int peer = 0; peer < context_.ranks && context_.local_rank() == 0; ++peer) {
    if (heartbeat_.reaches(peer)) continue;
    print(describe_missing_heartbeat(context_.rank, peer));
    break;
  }
  const std::stop_callback waker(stop, [&] { heartbeat_.wake(); });
  protocol::HostStatus& host_status = *context_.host_status;
  while (!stop.stop_requested()) {
    report_ended_if_aborted();
    blame_tracker_.tick();
    const bool failed = host_status.failed.reached(1);
    if (!failed) {
      const std::scoped_lock lock(mutex_);
      waits_ = blame_tracker_.waits();
    }
    if (!failed) warn_of_waits();
    if (!failed) warn_of_gate();
    report_losses();
    const auto error = host_status.halted.reached(1) ? failure_of(context_) : std::nullopt;
    if (error && host_status.aborted.read() == 0) {
      end_process(*error,
                  "a graph's replay cannot raise this; to poll for faults instead, set "
                  "SHUTTLE_EXIT_ON_GRAPH_FAULT=0");
    }
    if (failed) save_failure();
    deliver_error();
  }
  // If the process is exiting, a stage may still wait for a blame, or hold its stream.
  host_status.aborted.write(1);
  host_status.released.write(1);
}

void Watchdog::note_closing() {
  blame_tracker_.note_closing();
  if (context_.host_status->failed_or_aborted()) blame_tracker_.report_ended();
}

/// Lets an eager call's stream go on once the caller knows that the call has failed.
void Watchdog::deliver_error() {
  protocol::HostStatus& host_status = *context_.host_status;
  const std::uint64_t held = host_status.held.read();
  const auto error =
      held != 0 && host_status.released.read() == 0 ? failure_of(context_) : std::nullopt;
  if (!error) return;
  if (!delivery_.valid()) {
    const std::uint64_t latest = host_status.launches.read();  // The kernel had only its low bits.
    const std::uint64_t launch = latest - static_cast<std::uint32_t>(latest - (held - 1));
    delivery_ = start_detached([on_fault = on_fault_, error, launch] { on_fault(*error, launch); });
    delivery_start_ = blame_tracker_.running();
  }
  const char* const remedy = "; to poll for faults instead, set SHUTTLE_ASYNC_ERRORS=0";
  if (delivery_.wait_for(BlameTracker::kTick) != std::future_status::ready) {
    if (blame_tracker_.running() - delivery_start_ < kLongestDelivery) return;
    end_process(*error, concat("the caller could not be told of this in time", remedy));
  }
  try {
    delivery_.get();
  } catch (const std::exception& obstacle) {
    end_process(*error, concat("the caller could not be told of this: ", obstacle.what(), remedy));
  }
  host_status.released.write(1);
}

/// After an abort, answers peers that this rank has ended. A stage that is waiting sends an abort
/// message, which says more, and so gets a head start. But the rank may be idle, or its kernel may
/// find all that it awaits and never check for the abort.
void Watchdog::report_ended_if_aborted() {
  constexpr std::chrono::milliseconds kHeadStart{500};
  if (context_.host_status->aborted.read() == 0) return;
  const auto now = BlameTracker::Clock::now();
  if (!aborted_since_) aborted_since_ = now;
  if (now - *aborted_since_ >= kHeadStart) blame_tracker_.report_ended();
}

void Watchdog::warn_of_waits() {
  const auto now = BlameTracker::Clock::now();
  for (const BlameTracker::Wait& wait : blame_tracker_.waits()) {
    const auto due =
        std::max(wait.since, warned_[wait.peer]) + std::chrono::nanoseconds(context_.warning_ns);
    if (now < due || wait.peer == context_.rank) continue;
    warned_[wait.peer] = now;
    const std::chrono::duration<double> waited = now - wait.since;
    print(describe_wait(context_.rank, wait.peer, wait.wait_report, wait.blame, waited.count()));
  }
}

void Watchdog::warn_of_gate() {
  const auto now = BlameTracker::Clock::now();
  const auto counter = awaited_counter(context_.host_status->gate);
  if (counter && now < gate_quiet_since_ + std::chrono::nanoseconds(context_.warning_ns)) return;
  gate_quiet_since_ = now;
  if (!counter) return;
  print(message(context_.rank, name_of(protocol::Operation::kLowLatencyCombine),
                "warning: still waiting for " + *counter));
}

void Watchdog::report_losses() {
  bool any = false;
  for (int peer = 0; peer < context_.ranks && context_.masks; ++peer) {
    const auto mask = static_cast<Mask>(context_.host_status->masks[peer].read());
    if (std::exchange(masks_[peer], mask) > Mask::kByCaller || mask <= Mask::kByCaller) continue;
    print(describe_loss(context_.rank, peer, mask));
    any = true;
  }
  if (any && dump_folder_) save(*dump_folder_);
}

std::string Watchdog::dump() const {
  const std::scoped_lock lock(mutex_);
  return runtime::dump(context_, waits_);
}

void Watchdog::save_failure() {
  if (!dump_folder_ || !failure_of(context_)) return;
  std::call_once(failure_saved_, [&] { save(*dump_folder_); });
}

void Watchdog::save(const std::string& folder) const {
  try {
    print(message(context_.rank, "dump", "wrote " + save_dump(context_, dump(), folder).string()));
  } catch (const Failure& failure) {
    print(message(context_.rank, "dump", failure.what()));
  }
}

/// It runs no exit handler: CUDA's would wait for the kernel that is waiting for this.
void Watchdog::end_process(const Error& error, const std::string& why) {
  print(error.what());
  print(message(context_.rank, "ending the process, so that nothing uses the failed call's results",
                why));
  std::call_once(failure_saved_,
                 [&] { save(dump_folder_.value_or(variable("TMPDIR").value_or("/tmp"))); });
  // Either can wait for a lock that the caller's thread holds.
  const auto end = std::chrono::steady_clock::now() + kLongestFlush;
  const auto callers_files = start_detached(before_exit_ ? before_exit_ : [] {});
  start_detached([] { std::ignore = std::fflush(nullptr); }).wait_until(end);
  callers_files.wait_until(end);
  std::this_thread::sleep_for(200ms);  // For the abort message to reach all nodes.
  ::_exit(EX_SOFTWARE);
}

}  // namespace shuttle::runtime
