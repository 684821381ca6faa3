// Puts what the stages recorded into words.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "protocol/state/context.hpp"
#include "shuttle/error.hpp"
#include "shuttle/types.hpp"

namespace shuttle::runtime {

const char* name_of(Type type);
const char* name_of(ErrorCode code);
const char* name_of(protocol::Operation operation);

/// "shuttle: rank 3: dispatch: <text>"
std::string message(int rank, std::string_view activity, std::string_view text);

/// As much of `text` as a refusal carries.
protocol::Reason to_reason(std::string_view text);

Error describe(int rank, const protocol::Fault& fault, const protocol::Reason& reason);
/// For an abort that no stage has seen.
Error describe_abort(int rank);
/// "counter 3 of its gate, ...", if a gated combine has waited long for one.
std::optional<std::string> awaited_counter(protocol::GateReport& gate);
// Warnings.
std::string describe_wait(int rank, int peer, const protocol::WaitReport& wait_report,
                          const protocol::Blame& blame, double seconds);
std::string describe_loss(int rank, int peer, protocol::Mask why);
std::string describe_missing_heartbeat(int rank, int peer);

}  // namespace shuttle::runtime
