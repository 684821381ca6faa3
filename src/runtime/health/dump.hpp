// What a rank can tell of its last calls, from the flight recorder's copy in its HostStatus.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "runtime/health/blame.hpp"
#include "shuttle/error.hpp"

namespace shuttle::runtime {

/// The rank's failure, if it has one, ending with its last calls.
std::optional<Error> failure_of(const protocol::GroupContext& context);

/// JSON, as `docs/failures.md` describes it.
std::string dump(const protocol::GroupContext& context, std::span<const BlameTracker::Wait> waits);

/// Replaces the rank's file in that folder, and returns its path. Throws a Failure.
std::filesystem::path save_dump(const protocol::GroupContext& context, const std::string& text,
                                const std::filesystem::path& folder);

}  // namespace shuttle::runtime
