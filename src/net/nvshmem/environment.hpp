// NVSHMEM takes its settings from environment variables alone. The user's always win.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "net/nvshmem/plan.hpp"

namespace shuttle::transport::nvshmem {

std::optional<std::string> variable(const char* name);
/// As NVSHMEM reads a Boolean variable.
bool switched_on(const char* name, bool if_unset = false);

bool user_chooses_nic();
/// The unit of symmetric memory, for an NVSHMEM of that many PEs.
std::size_t granule(int pes);
/// Throws a Failure if a variable of the user's rules the plan out.
void check_variables(const Plan& plan);

/// Sets what the plan needs for as long as it lives, so that neither child processes nor a later
/// start-up take these settings for the user's.
class Settings {
 public:
  explicit Settings(const Plan& plan);
  ~Settings();
  Settings(const Settings&) = delete;
  Settings& operator=(const Settings&) = delete;

 private:
  void suggest(const char* name, const std::string& value);
  /// Passes on one of NCCL's variables. A negative number is NCCL's way to leave one unset.
  void follow_nccl(const char* name, const char* nccl_name);

  std::vector<const char*> set_;
};

inline constexpr const char* kRelaxedOrdering = "NVSHMEM_IB_ENABLE_RELAXED_ORDERING";

}  // namespace shuttle::transport::nvshmem
