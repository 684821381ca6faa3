// The host's own waits for the network, from a communicator's start to its end.
#pragma once

#include <vector>

#include "backend/executor.hpp"

namespace shuttle::runtime {

/// For a port without a proxy; every rank calls it at once. Throws a Failure if a peer's connect
/// check does not arrive.
void check_connections(const protocol::GroupContext& context, backend::Executor& executor);

/// Waits until the puts of this rank's calls have landed, or their peers have ended or missed the
/// deadline, so that the process can end at once. Returns the stages that record each of the last.
/// The calls must have ended, and `last` is the kind of the last.
std::vector<protocol::MaskArgs> await_delivery_on_host(const protocol::GroupContext& context,
                                                       backend::Executor& executor,
                                                       protocol::Operation last);

/// Waits, for some seconds at most, until what passes through this rank's port has landed. A graph
/// may keep the port open until the process ends, so its own closing comes too late for that.
/// `unreceived` says that there are calls which it only sent.
void drain_network(const protocol::GroupContext& context, backend::Executor& executor,
                   bool unreceived) noexcept;

}  // namespace shuttle::runtime
