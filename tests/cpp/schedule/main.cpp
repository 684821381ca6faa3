// Runs the protocol's stages under seeded schedules. Each seed gives a scenario, which runs once
// undisturbed, and once more with a rank stopped at any of the steps that it took the first time.
//
// Usage: schedules FIRST_SEED SEEDS [FAULT]
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <string>
#include <string_view>
#include <vector>

#include "schedule/faults.hpp"
#include "schedule/host.hpp"

namespace shuttle::test::schedule {
namespace {

std::string heading;  // Of a failure. It is ready beforehand, for the signal handler.

struct Tally {
  int schedules = 0;
  int stops = 0;
  int with_faults = 0;
  int with_masks = 0;
  std::int64_t steps = 0;
};

[[noreturn]] void report(std::string_view reason) {
  for (const std::string_view part : {std::string_view(heading), reason, std::string_view("\n")}) {
    std::ignore = ::write(STDERR_FILENO, part.data(), part.size());
  }
  std::_Exit(EXIT_FAILURE);
}

/// A broken protocol can follow a wild index, or spin without a step.
void report_signals() {
  static std::array<std::byte, 1 << 16> stack;
  const stack_t spare{.ss_sp = stack.data(), .ss_flags = 0, .ss_size = stack.size()};
  ::sigaltstack(&spare, nullptr);
  struct sigaction action{};
  action.sa_handler = [](int signal) { report(signal == SIGALRM ? "it spins" : "it crashed"); };
  action.sa_flags = SA_ONSTACK;
  for (const int signal : {SIGSEGV, SIGBUS, SIGFPE, SIGABRT, SIGALRM}) {
    ::sigaction(signal, &action, nullptr);
  }
}

/// Whether some rank told its host that it awaited the stopped one, or a header or a packet that
/// lands there. The watchdogs can name nobody else.
bool is_suspected(const Group& group, int stopped) {
  for (const auto& context : group.contexts) {
    for (int peer = 0; peer < context.ranks && context.rank != stopped; ++peer) {
      const auto wait_report =
          std::bit_cast<protocol::WaitReport>(context.host_status->wait_reports[peer].read());
      const bool packet = context.rails && protocol::is_low_latency(wait_report.operation) &&
                          wait_report.phase == protocol::Phase::kRows;
      const bool lands = (packet || wait_report.phase == protocol::Phase::kHeader) &&
                         context.local_peer(context.local_rank_of(peer)) == stopped;
      if (wait_report.centiseconds > 0 && (peer == stopped || lands)) return true;
    }
  }
  return false;
}

/// Returns the steps that each rank took.
std::vector<std::int64_t> run_schedule(const Scenario& scenario, const Stop& stop, Tally& tally) {
  heading =
      concat("seed ", scenario.seed, " failed, in schedule ", ++tally.schedules, " of this run (",
             scenario.describe(),
             stop.rank < 0 ? "" : concat(", rank ", stop.rank, " stopped at step ", stop.step),
             "); rerun it with `schedules ", scenario.seed, " 1",
             planted < 0 ? "" : concat(" ", kFaults[planted]), "`\n");
  constexpr int kLongestSeconds = 60;
  ::alarm(kLongestSeconds);

  Scheduler scheduler(~scenario.seed, scenario.ranks, stop);
  Group group(scenario, scheduler);
  run_hosts(scheduler, scenario.ranks, [&](int rank) {
    try {
      Host(scenario, scheduler, group, rank).run();
    } catch (const std::exception& error) {
      fail(error.what());
    }
  });

  const auto has_fault = [](const auto& context) { return context.host_status->failed.reached(1); };
  const auto gave_up = [&](const auto& context) {
    return context.rank != stop.rank && has_fault(context);
  };
  if (stop.wake_ns == UINT64_MAX && std::ranges::any_of(group.contexts, gave_up) &&
      !is_suspected(group, stop.rank)) {
    report("no rank named the stopped one");
  }
  tally.with_masks += scenario.masks ? 1 : 0;
  tally.stops += scheduler.has_stopped_a_rank() ? 1 : 0;
  tally.with_faults += std::ranges::any_of(group.contexts, has_fault) ? 1 : 0;
  std::vector<std::int64_t> steps(scenario.ranks);
  for (int rank = 0; rank < scenario.ranks; ++rank) {
    steps[rank] = scheduler.steps_of(rank);
    tally.steps += steps[rank];
  }
  return steps;
}

void run_seed(std::uint64_t seed, Tally& tally) {
  const Scenario scenario(seed);
  const std::vector<std::int64_t> steps = run_schedule(scenario, {}, tally);

  Random random(seed << 32U);
  Stop stop{.rank = random.between(0, scenario.ranks - 1)};
  stop.step = random.between(0, static_cast<int>(steps[stop.rank]) - 1);
  stop.writes = random.pick({Stop::Writes::kNone, Stop::Writes::kSome, Stop::Writes::kAll});
  if (random.percent(70)) {  // It wakes around the others' deadlines.
    const int tenths = random.percent(60) ? random.between(15, 22) : random.between(5, 40);
    stop.wake_ns = kTimeoutNanos / 10 * tenths;
    stop.wake_steps = random.between(0, random.pick({0, 30, 300, 3000}));
  }
  run_schedule(scenario, stop, tally);
}

int run(const std::vector<std::string>& arguments) {
  if (arguments.size() == 3) {
    planted = static_cast<int>(std::ranges::find(kFaults, arguments[2]) - kFaults.begin());
  }
  const auto is_number = [](const std::string& text) {
    return !text.empty() && text.size() < 10 && text.find_first_not_of("0123456789") == text.npos;
  };
  if (arguments.size() < 2 || arguments.size() > 3 || !is_number(arguments[0]) ||
      !is_number(arguments[1]) || planted == std::ssize(kFaults)) {
    report("usage: schedules FIRST_SEED SEEDS [FAULT], with a fault from Schedules.cmake");
  }
  report_signals();
  Tally tally;
  const int first = std::stoi(arguments[0]);
  for (int i = 0; i < std::stoi(arguments[1]); ++i) run_seed(first + i, tally);
  std::puts(concat(tally.schedules, " schedules of ", tally.steps, " steps passed; ",
                   tally.with_masks, " had masks, ", tally.stops, " stopped a rank, and ",
                   tally.with_faults, " ended in a fault")
                .c_str());
  return EXIT_SUCCESS;
}

}  // namespace

void fail(const std::string& reason) { report(reason); }

}  // namespace shuttle::test::schedule

int main(int count, char** arguments) {
  return shuttle::test::schedule::run({arguments + 1, arguments + count});
}
