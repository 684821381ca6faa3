// Writes a rank's flight recorder, waits and fault as JSON, and as the end of an error message.
#include "runtime/health/dump.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <iomanip>
#include <ranges>
#include <vector>

#include "common/failure.hpp"
#include "runtime/health/messages.hpp"

namespace shuttle::runtime {
namespace {

using Context = protocol::GroupContext;
using protocol::FlightRecorder;
using protocol::Operation;

constexpr int kDumpVersion = 1;

/// Oldest first.
std::vector<FlightRecorder::Entry> calls_of(const Context& context) {
  std::vector<FlightRecorder::Entry> calls;
  for (int slot = 0; slot < FlightRecorder::kSlots; ++slot) {
    const FlightRecorder::Entry entry = context.host_status->flight_recorder.read(slot);
    if (entry.epoch != 0) calls.push_back(entry);
  }
  std::ranges::sort(calls, {}, &FlightRecorder::Entry::sequence);
  return calls;
}

const char* kind_of(Operation operation) {
  return operation == Operation::kPlan ? "plan" : name_of(operation);
}

std::string last_calls(const Context& context) {
  constexpr std::ptrdiff_t kShown = 3;
  const auto calls = calls_of(context);
  std::string text;
  for (const auto& call : calls | std::views::drop(std::max(std::ssize(calls), kShown) - kShown)) {
    text += concat(text.empty() ? " Last calls: #" : "; #", call.sequence, " ",
                   kind_of(call.call_record.operation), " of ", call.call_record.tokens, " x ",
                   call.call_record.hidden);
    const auto waited = [&](int peer) {
      return context.host_status->flight_recorder.microseconds_waited(call, peer);
    };
    const int slowest = std::ranges::max(std::views::iota(0, context.ranks), {}, waited);
    if (waited(slowest) >= 1000)
      text += concat(", ", waited(slowest) / 1000, " ms for rank ", slowest);
  }
  return text.empty() ? text : text + ".";
}

/// The bytes of the UTF-8 character that `text` starts with, or 0 if it starts with none.
std::size_t character_bytes(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  const auto bytes = static_cast<std::size_t>(std::countl_one(lead));
  if (bytes == 0) return 1;
  if (lead < 0xc2 || lead > 0xf4 || bytes > text.size()) return 0;
  const auto continues = [](char byte) { return (byte & 0xc0) == 0x80; };
  return std::ranges::all_of(text.substr(1, bytes - 1), continues) ? bytes : 0;
}

/// A JSON string. The text may quote a peer or the environment, and so hold any bytes.
std::string json_text(std::string_view text) {
  std::string json = "\"";
  while (!text.empty()) {
    const std::size_t bytes = character_bytes(text);
    const int first = static_cast<unsigned char>(text[0]);
    if (bytes == 0 || first < ' ' || first == '"' || first == '\\') {
      json += concat("\\u", std::hex, std::setw(4), std::setfill('0'), bytes == 0 ? 0xfffd : first);
    } else {
      json += text.substr(0, bytes);
    }
    text.remove_prefix(std::max<std::size_t>(bytes, 1));
  }
  return json + '"';
}

/// The text that `write` gives for each item, unless it is empty, with commas between.
std::string listed(const auto& items, auto write, const char* comma = ", ") {
  std::string list;
  for (const auto& item : items) {
    const std::string text = write(item);
    if (!text.empty()) list += (list.empty() ? "" : comma) + text;
  }
  return list;
}

std::string json_call(const Context& context, const FlightRecorder::Entry& call) {
  const std::string waits = listed(std::views::iota(0, context.ranks), [&](int peer) {
    const std::uint64_t waited =
        context.host_status->flight_recorder.microseconds_waited(call, peer);
    return waited == 0 ? "" : concat('"', peer, "\": ", waited);
  });
  const protocol::CallRecord& call_record = call.call_record;
  return concat(R"({"sequence": )", call.sequence, R"(, "call": ")", kind_of(call_record.operation),
                R"(", "tokens": )", call_record.tokens, R"(, "hidden": )", call_record.hidden,
                R"(, "dtype": ")", name_of(call_record.type), R"(", "experts": )",
                call_record.experts, R"(, "topk": )", call_record.topk, R"(, "started_us": )",
                call.started_ns / 1000, R"(, "waited_us": {)", waits, "}}");
}

std::string seconds(auto duration) {
  return concat(std::fixed, std::setprecision(3), std::chrono::duration<double>(duration).count());
}

std::string json_wait(const BlameTracker::Wait& wait) {
  constexpr std::array kPhases{"header", "rows", "credit", "done", "delivery", "proxy"};
  return concat(R"({"rank": )", wait.peer, R"(, "call": ")", kind_of(wait.wait_report.operation),
                R"(", "phase": ")", kPhases.at(static_cast<std::size_t>(wait.wait_report.phase)),
                R"(", "seconds": )", seconds(BlameTracker::Clock::now() - wait.since), "}");
}

std::string json_fault(const Context& context) {
  const auto error = failure_of(context);
  if (!error) return "null";
  return concat(R"({"code": ")", name_of(error->code()), R"(", "culprit": )", error->culprit(),
                R"(, "message": )", json_text(error->what()), "}");
}

std::string group_of(const Context& context) {
  return concat(std::hex, std::setw(16), std::setfill('0'), context.identity);
}

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace

std::optional<Error> failure_of(const Context& context) {
  protocol::HostStatus& host_status = *context.host_status;
  if (host_status.failed.reached(1)) {
    const auto counter = awaited_counter(host_status.gate);
    protocol::Fault fault = host_status.fault;
    // A peer that timed out first knew only that this rank was late.
    if (counter && fault.cause == protocol::Cause::kTimeout && fault.culprit == context.rank)
      fault.phase = protocol::Phase::kGate;
    const Error error = describe(context.rank, fault, host_status.reason);
    return Error(error.code(), error.culprit(),
                 concat(error.what(), counter ? " This rank was waiting for " + *counter + "." : "",
                        last_calls(context)));
  }
  if (host_status.aborted.read() != 0) return describe_abort(context.rank);
  return std::nullopt;
}

std::string dump(const Context& context, std::span<const BlameTracker::Wait> waits) {
  const std::string calls = listed(
      calls_of(context), [&](const auto& call) { return "\n  " + json_call(context, call); }, ",");
  const std::string masked = listed(std::views::iota(0, context.ranks), [&](int peer) {
    return context.host_status->masks[peer].read() == 0 ? "" : std::to_string(peer);
  });
  return concat(R"({"version": )", kDumpVersion, R"(, "group": ")", group_of(context),
                R"(", "rank": )", context.rank, R"(, "ranks": )", context.ranks,
                R"(, "ranks_per_node": )", context.local_ranks(),
                ",\n \"host\": ", json_text(host_name()), R"(, "pid": )", ::getpid(),
                R"(, "time": )", seconds(std::chrono::system_clock::now().time_since_epoch()),
                ",\n \"calls\": [", calls, "],\n \"waiting\": [", listed(waits, json_wait),
                "],\n \"masked\": [", masked, "],\n \"fault\": ", json_fault(context), "}\n");
}

std::filesystem::path save_dump(const Context& context, const std::string& text,
                                const std::filesystem::path& folder) {
  std::filesystem::path path =
      folder / concat("shuttle-", group_of(context), "-rank", context.rank, ".json");
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  // The folder may be everybody's, so the file is made anew, for its user alone, and then renamed.
  std::string draft = path.string() + ".XXXXXX";
  const transport::FileDescriptor file(::mkostemp(draft.data(), O_CLOEXEC));
  if (file && ::write(file.get(), text.data(), text.size()) == std::ssize(text) &&
      ::rename(draft.c_str(), path.c_str()) == 0) {
    return path;
  }
  const int cause = errno;
  if (file) ::unlink(draft.c_str());
  throw Failure(
      concat("cannot write ", path.string(), ": ", std::generic_category().message(cause)),
      "set SHUTTLE_DUMP_DIR to a folder that can be written");
}

}  // namespace shuttle::runtime
