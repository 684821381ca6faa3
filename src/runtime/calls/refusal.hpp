// How a call that this rank cannot make is reported, to its caller and to the peers.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "runtime/health/messages.hpp"
#include "shuttle/communicator.hpp"

namespace shuttle::runtime {

struct Activity {
  std::string name;                        // As errors give it.
  std::optional<Collective> collective{};  // The call in which peers would wait for this rank.
};

/// Tells the peers, if they count on the call, and returns the caller's error. If the communicator
/// has failed, no peer is waiting, and this throws that failure.
inline Error refuse(Communicator& communicator, const Activity& activity, std::string_view reason,
                    Stream stream) {
  if (activity.collective) communicator.refuse(reason, {.stream = stream}, *activity.collective);
  const int rank = communicator.rank();
  return {ErrorCode::kInvalidArgument, rank, message(rank, activity.name, reason)};
}

}  // namespace shuttle::runtime
