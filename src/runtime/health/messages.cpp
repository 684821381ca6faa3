// The texts of errors and warnings.
#include "runtime/health/messages.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "common/failure.hpp"
#include "protocol/state/sequence.hpp"
#include "protocol/throughput/balance/arguments.hpp"

namespace shuttle::runtime {
namespace {

using protocol::Cause;
using protocol::Fault;
using protocol::Field;
using protocol::Operation;
using protocol::PeerState;
using protocol::Phase;

constexpr const char* kFinal = "This communicator cannot be used again.";

template <typename Enum, std::size_t kCount>
const char* pick(Enum value, const std::array<const char*, kCount>& names) {
  const auto index = static_cast<std::size_t>(value);
  return index < kCount ? names[index] : "unknown";
}

const char* awaited(Phase phase) {
  return pick(phase, std::array{"to enter the call", "to send its rows", "to take this rank's rows",
                                "to finish the call", "to take this rank's writes from the network",
                                "to run its proxy thread, or its NIC"});
}

const char* name_of(Field field) {
  return pick(field, std::array{"call number", "call", "handle", "dtype", "hidden size",
                                "scale dtype", "scales per token", "number of experts", "top-k",
                                "row order", "alignment", "weights argument", "token capacity",
                                "wire format", "need for gradients", "partial_sums option"});
}

/// Some calls keep other things in a field.
const char* name_in(Operation operation, Field field) {
  using protocol::throughput::BalanceHeader;
  if (is_low_latency(operation) && field == Field::kWeights) return "token_scales argument";
  if (operation != Operation::kBalance) return name_of(field);
  if (field == BalanceHeader::kReplicas) return "number of replicas";
  if (field == BalanceHeader::kMinRows) return "min_rows argument";
  return field == BalanceHeader::kMaxRows ? "max_rows argument" : name_of(field);
}

std::string value_of(Field field, std::int64_t value) {
  switch (field) {
    case Field::kOperation:
      return pick(value,
                  std::array{"layout", "a new dispatch", "dispatch by a handle", "combine",
                             "a balance plan", "low-latency dispatch", "low-latency combine"});
    case Field::kType:
    case Field::kScaleType:
      return value < 0 ? "none" : runtime::name_of(static_cast<Type>(value));
    case Field::kOrder:
      return value == 0 ? "rank-major" : "expert-major";
    case Field::kWireFormat:
      return static_cast<std::size_t>(value) < protocol::kFormatCount
                 ? protocol::kFormats.at(value).words
                 : "unknown";
    case Field::kPartialSums:
      return pick(value, std::array{"on", "on in ranks only", "off"});
    case Field::kWeights:
      return value == 0 ? "absent" : "given";
    case protocol::throughput::BalanceHeader::kMaxRows:
      return value < 0 ? "absent" : std::to_string(value);
    default:
      return std::to_string(value);
  }
}

std::string mismatch(const Fault& fault) {
  if (fault.field == Field::kSequence) {
    const auto last = [](std::int64_t sequence) {
      return runtime::name_of(protocol::last_refused(sequence));
    };
    return concat("the ranks have refused different calls: the last was a ", last(fault.value),
                  " on rank ", fault.culprit, " and a ", last(fault.expected), " on rank ",
                  fault.other_rank, "; make the same calls on every rank");
  }
  if (fault.field == Field::kBackward) {
    const bool odd_one_needs = fault.value != 0;
    return concat("an input requires gradients on rank ",
                  odd_one_needs ? fault.culprit : fault.other_rank, " but none does on rank ",
                  odd_one_needs ? fault.other_rank : fault.culprit,
                  ", and the backward pass is collective; call requires_grad_() on x there, or use "
                  "torch.no_grad() on every rank");
  }
  if (fault.operation == Operation::kBalance &&
      fault.field == protocol::throughput::BalanceHeader::kChecksum) {
    return concat(
        "the checksum of the experts' tensors is not the same on ranks ", fault.culprit, " and ",
        fault.other_rank,
        "; give them the same names, order, dtypes, shapes and strides on every rank, and "
        "let the same ones require gradients");
  }
  if (fault.field == Field::kHandle) {
    return concat("the handle of rank ", fault.culprit,
                  " is from another dispatch than that of rank ", fault.other_rank,
                  "; pass the handle of the same dispatch on every rank");
  }
  return concat("the ", name_in(fault.operation, fault.field), " is ",
                value_of(fault.field, fault.value), " on rank ", fault.culprit, " but ",
                value_of(fault.field, fault.expected), " on rank ", fault.other_rank,
                "; make the same calls, with the same shapes, on every rank");
}

/// "waited 5 s for rank 2 to send its rows", perhaps by way of another.
std::string wait_of(int rank, const Fault& fault, const std::string& how_long) {
  return concat(
      fault.reporter == rank ? "" : concat("rank ", fault.reporter, " "), "waited ", how_long,
      fault.other_rank == fault.culprit ? "" : concat("for rank ", fault.other_rank, ", and that "),
      "for rank ", fault.culprit, " ", awaited(fault.phase));
}

std::string timeout(int rank, const Fault& fault) {
  if (fault.phase == Phase::kGate) {
    return concat("rank ", fault.culprit, " waited ", static_cast<double>(fault.value) / 1e9,
                  " s for a counter of its gate, and timed out; check the kernel that writes its"
                  " combine's input");
  }
  const std::string wait =
      wait_of(rank, fault, concat(static_cast<double>(fault.value) / 1e9, " s ")) +
      ", and timed out";
  switch (fault.peer_state) {
    case PeerState::kSilent:
      return concat("rank ", fault.culprit, " is unresponsive: ", wait,
                    "; check whether its process is stopped, or its host is down or cut off");
    case PeerState::kWaiting:
      return concat(wait,
                    "; it is waiting too, so check the network between them, and that all ranks "
                    "make the same calls");
    default:
      return concat(wait, "; check that rank ", fault.culprit,
                    " makes the same calls, or raise the timeout (SHUTTLE_TIMEOUT)");
  }
}

std::string text_of(const protocol::Reason& reason) {
  const auto* start = reinterpret_cast<const char*>(reason.data());
  return {start, ::strnlen(start, sizeof(reason))};
}

std::pair<ErrorCode, std::string> explain(int rank, const Fault& fault,
                                          const protocol::Reason& reason) {
  const int culprit = fault.culprit;
  switch (fault.cause) {
    case Cause::kTimeout:
      return {ErrorCode::kTimeout, timeout(rank, fault)};
    case Cause::kEnded:
      return {ErrorCode::kTimeout,
              concat("rank ", culprit, " has died or closed its communicator, or was aborted: ",
                     wait_of(rank, fault, ""), "; see what it last reported")};
    case Cause::kCorrupt:
      return {ErrorCode::kSystem, concat("rank ", culprit,
                                         " sent an offset or a count that is out of range; look "
                                         "there for a stray write to its memory, or to a handle")};
    case Cause::kAborted:
      return {ErrorCode::kAborted,
              concat("rank ", culprit,
                     " was aborted or interrupted; make a new communicator to go on")};
    case Cause::kBadId:
      return {ErrorCode::kBadExpertId,
              concat("token ", fault.token, " of rank ", culprit, " has expert id ", fault.value,
                     " in slot ", fault.slot, "; use ids from 0 to ", fault.expected - 1,
                     ", or -1 for none")};
    case Cause::kNewId:
      return {ErrorCode::kBadExpertId,
              concat("token ", fault.token, " of rank ", culprit, " has expert id ", fault.value,
                     " in slot ", fault.slot,
                     ", to which it was not dispatched; pass the ids of the dispatch, or -1")};
    case Cause::kTooManyExperts:
      return {ErrorCode::kBadExpertId,
              concat("token ", fault.token, " of rank ", culprit, " has ", fault.value,
                     " experts in routing_map; route a token to at most ", fault.expected)};
    case Cause::kOutOfOrder:
      return {ErrorCode::kInvalidArgument,
              concat("graph replays on rank ", culprit,
                     " put more than two calls in flight, or received one that was not; replay "
                     "sends and receives in the order of their capture")};
    case Cause::kMismatch:
      return {ErrorCode::kMismatch, mismatch(fault)};
    case Cause::kCapacity:
      if (fault.operation == Operation::kCombine) {
        return {ErrorCode::kCapacity,
                concat("rank ", culprit, " has ", fault.expected,
                       " rows to return but its input has room for ", fault.value,
                       "; pass at least the rows up to the last that holds a token")};
      }
      return {ErrorCode::kCapacity,
              concat("rank ", culprit, " has ", fault.expected, " rows to receive but room for ",
                     fault.value, "; raise its max_rows (num_worst_tokens, num_permuted_tokens)")};
    case Cause::kRefused:
      return {ErrorCode::kInvalidArgument,
              concat("rank ", culprit, " refused its call: ", text_of(reason))};
    case Cause::kStaleHandle:
      break;
  }
  return {ErrorCode::kInvalidArgument,
          concat("the handle of rank ", culprit,
                 " is not from a dispatch that it completed in this group; run the hook of that "
                 "dispatch first, if it has one, or"
                 " dispatch again for a new handle")};
}

}  // namespace

const char* name_of(Type type) {
  return pick(type, std::array{"bfloat16", "float16", "float32", "float8_e4m3", "float8_e5m2",
                               "int32", "int64", "bytes"});
}

const char* name_of(ErrorCode code) {
  return pick(code, std::array{"invalid_argument", "bad_expert_id", "mismatch", "capacity",
                               "timeout", "system", "aborted"});
}

const char* name_of(Operation operation) {
  // To a user, planning is the start of a dispatch.
  return pick(operation, std::array{"layout", "dispatch", "dispatch", "combine", "balance",
                                    "low-latency dispatch", "low-latency combine"});
}

std::string message(int rank, std::string_view activity, std::string_view text) {
  return concat("shuttle: rank ", rank, ": ", activity, ": ", text);
}

protocol::Reason to_reason(std::string_view text) {
  protocol::Reason reason{};
  std::size_t length = std::min(text.size(), sizeof(reason));
  // Never end inside a UTF-8 character.
  while (length > 0 && length < text.size() && (text[length] & 0xc0) == 0x80) --length;
  std::copy_n(text.begin(), length, reinterpret_cast<char*>(reason.data()));
  return reason;
}

Error describe(int rank, const Fault& fault, const protocol::Reason& reason) {
  const auto [code, text] = explain(rank, fault, reason);
  return {code, fault.culprit, message(rank, name_of(fault.operation), concat(text, ". ", kFinal))};
}

Error describe_abort(int rank) {
  const auto [code, text] = explain(rank, {.cause = Cause::kAborted, .culprit = rank}, {});
  return {code, rank, message(rank, "abort", concat(text, ". ", kFinal))};
}

std::string describe_wait(int rank, int peer, const protocol::WaitReport& wait_report,
                          const protocol::Blame& blame, double seconds) {
  std::string text = concat("warning: still waiting, after ", std::round(seconds * 10) / 10,
                            " s, for rank ", peer, " ", awaited(wait_report.phase));
  if (blame.peer_state == PeerState::kSilent) {
    text += concat("; rank ", blame.culprit, " is unresponsive");
  } else if (blame.settled() && blame.culprit != peer) {
    text += concat("; rank ", blame.culprit, " is the one that is late");
  }
  return message(rank, name_of(wait_report.operation), text);
}

std::optional<std::string> awaited_counter(protocol::GateReport& gate) {
  const auto awaited = std::bit_cast<protocol::GateReport::Awaited>(gate.awaited.read());
  if (awaited.counter == 0) return std::nullopt;
  const auto terms = std::bit_cast<protocol::GateReport::Terms>(gate.terms.read());
  const int counter = awaited.counter - 1;
  return concat("counter ", counter, " of its gate, for local expert ", counter / terms.blocks,
                ", which is ", awaited.value, " and must become ", terms.target);
}

std::string describe_loss(int rank, int peer, protocol::Mask why) {
  const char* reason =
      pick(why, std::array{"", "", "has died, closed or failed", "missed the deadline",
                           "is out of step with this rank"});
  return message(rank, "masks",
                 concat("warning: rank ", peer, " ", reason, "; going on without its experts"));
}

std::string describe_missing_heartbeat(int rank, int peer) {
  return message(rank, "start-up",
                 concat("warning: the host of rank ", peer,
                        " cannot be asked, so its death would be noticed only at the timeout; "
                        "allow UDP over IPv4 between the ranks"));
}

}  // namespace shuttle::runtime
