#include "net/nvshmem/environment.hpp"

#include <strings.h>

#include <algorithm>
#include <bit>
#include <cctype>
#include <cmath>
#include <cstdlib>
#include <string_view>

#include "net/nvshmem/library.hpp"

// NOLINTBEGIN(concurrency-mt-unsafe): there is no other way to configure NVSHMEM.
namespace shuttle::transport::nvshmem {
namespace {

constexpr const char* kGranularity = "NVSHMEM_CUMEM_GRANULARITY";
constexpr const char* kHandleType = "NVSHMEM_CUMEM_HANDLE_TYPE";
constexpr const char* kSocketFamily = "NVSHMEM_BOOTSTRAP_UID_SOCK_FAMILY";
constexpr const char* kGidFamily = "NVSHMEM_IB_ADDR_FAMILY";
constexpr std::size_t kMinGranule = std::size_t{2} << 20U;
constexpr std::size_t kMaxGranule = std::size_t{2} << 30U;

bool is(const char* name, const char* value) {
  return ::strcasecmp(variable(name).value_or("").c_str(), value) == 0;
}

/// A number, which K, M, G or T may follow.
double parse_size(const std::string& text) {
  char* suffix = nullptr;
  const double number = std::strtod(text.c_str(), &suffix);
  if (*suffix == '\0') return number;
  const std::size_t unit =
      std::string_view("KMGT").find(std::toupper(static_cast<unsigned char>(*suffix)));
  return unit == std::string_view::npos ? 0 : std::ldexp(number, 10 * static_cast<int>(unit + 1));
}

/// A signalled put takes two entries, and puts wait while a queue is half full. The largest depth
/// lets a combine of 128 tokens return eight rows each to one peer without waiting. A larger group
/// has more queues to keep in memory, and sends less through each.
int queue_depth(int pes) {
  return static_cast<int>(std::clamp(std::bit_floor((1U << 19U) / pes), 1024U, 4096U));
}

void forbid(bool found, const char* name, const char* harm) {
  if (!found) return;
  throw refusal(concat(name, "=", variable(name).value_or(""), " ", harm), "unset it");
}

}  // namespace

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr) return std::nullopt;
  return value;
}

bool switched_on(const char* name, bool if_unset) {
  const auto value = variable(name);
  return value ? value->find_first_of("0nNfF") != 0 : if_unset;
}

bool user_chooses_nic() {
  return variable("NVSHMEM_HCA_LIST") || variable("NVSHMEM_HCA_PE_MAPPING") ||
         !switched_on("NVSHMEM_ENABLE_NIC_PE_MAPPING", true);
}

std::size_t granule(int pes) {
  const auto given = variable(kGranularity);
  if (!given) {
    // IBGDA keeps a 16-byte key for each PE and granule of its 128 GiB of addresses. This holds
    // that table to 16 MiB.
    return std::clamp(std::bit_ceil(static_cast<std::size_t>(pes)) << 17U, kMinGranule,
                      kMaxGranule);
  }
  const double asked = parse_size(*given);
  forbid(!(asked > 0), kGranularity, "is not a size");
  const auto bytes = static_cast<std::size_t>(std::clamp<double>(asked, kMinGranule, kMaxGranule));
  forbid(!std::has_single_bit(bytes), kGranularity, "is not a power of two");
  return bytes;
}

void check_variables(const Plan& plan) {
  constexpr const char* kNoRegistering = "keeps NVSHMEM from registering Shuttle's memory";
  constexpr const char* kNoVmm = "NVSHMEM_DISABLE_CUDA_VMM";
  constexpr const char* kHeapKind = "NVSHMEM_HEAP_KIND";
  constexpr const char* kNoP2p = "NVSHMEM_DISABLE_P2P";
  constexpr const char* kSession = "NVSHMEM_BOOTSTRAP_UID_SESSION_ID";
  constexpr const char* kLevel = "NVSHMEM_IB_SL";
  forbid(plan.service_level && variable(kLevel) && variable(kLevel) != concat(*plan.service_level),
         kLevel, "contradicts the service level that was asked for");
  forbid(switched_on(kNoVmm), kNoVmm, kNoRegistering);
  forbid(is(kHeapKind, "SYSMEM"), kHeapKind, kNoRegistering);
  forbid(variable(kHandleType) && is(kHandleType, "FABRIC") != plan.fabric, kHandleType,
         kNoRegistering);
  forbid(!plan.rdma && switched_on(kNoP2p), kNoP2p, "leaves no way between ranks without a NIC");
  forbid(plan.ranks_per_pe > 1 && variable(kSession), kSession, "would join the rails");
  if (plan.in_order && switched_on(kRelaxedOrdering)) {
    throw Failure(concat(kRelaxedOrdering, " lets a packet's bytes land in any order"),
                  "unset it, or turn eager delivery off");
  }
}

Settings::Settings(const Plan& plan) {
  // Shuttle uses no collectives, no teams of its own, and nothing that needs a thread without a
  // NIC.
  suggest("NVSHMEM_DISABLE_NCCL", "1");
  suggest("NVSHMEM_DISABLE_NVLS", "1");
  suggest("NVSHMEM_MAX_TEAMS", "8");
  suggest("NVSHMEM_DISABLE_LOCAL_ONLY_PROXY", "1");
  // NVSHMEM's barriers take one block on each PE, so they cannot starve each other of SMs.
  suggest("NVSHMEM_IGNORE_CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "1");

  // It registers only memory that has its own granularity and kind of handle.
  suggest(kGranularity, concat(plan.granule));
  suggest(kHandleType, plan.fabric ? "FABRIC" : "FILE_DESCRIPTOR");
  if (!plan.fabric) suggest("NVSHMEM_DISABLE_MNNVL", "1");

  if (plan.one_host) {
    suggest("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo");
  } else {
    follow_nccl("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "NCCL_SOCKET_IFNAME");
    follow_nccl(kSocketFamily, "NCCL_SOCKET_FAMILY");
    if (plan.ipv6_hosts) suggest(kSocketFamily, "AF_INET6");
  }
  if (!plan.rdma) {
    suggest("NVSHMEM_REMOTE_TRANSPORT", "none");
    return;
  }
  suggest("NVSHMEM_IB_ENABLE_IBGDA", "1");
  suggest("NVSHMEM_QP_DEPTH", concat(queue_depth(plan.pes())));
  follow_nccl("NVSHMEM_IB_GID_INDEX", "NCCL_IB_GID_INDEX");
  follow_nccl("NVSHMEM_IB_TRAFFIC_CLASS", "NCCL_IB_TC");
  follow_nccl(kGidFamily, "NCCL_IB_ADDR_FAMILY");
  if (plan.ipv6_gids) suggest(kGidFamily, "AF_INET6");
  if (!plan.nic.empty()) {
    suggest("NVSHMEM_ENABLE_NIC_PE_MAPPING", "1");
    suggest("NVSHMEM_HCA_LIST", plan.nic);
    // It skips NICs whose names lack the prefix, which is "mlx5" by default.
    if (!plan.nic.starts_with("mlx5")) suggest("NVSHMEM_HCA_PREFIX", plan.nic);
  }
  if (plan.service_level) suggest("NVSHMEM_IB_SL", concat(*plan.service_level));
  if (plan.in_order) suggest(kRelaxedOrdering, "0");
}

Settings::~Settings() {
  for (const char* name : set_) ::unsetenv(name);
}

void Settings::follow_nccl(const char* name, const char* nccl_name) {
  const std::string value = variable(nccl_name).value_or("");
  if (!value.empty() && !value.starts_with('-')) suggest(name, value);
}

void Settings::suggest(const char* name, const std::string& value) {
  if (variable(name)) return;
  set_.push_back(name);
  ::setenv(name, value.c_str(), 1);
}

}  // namespace shuttle::transport::nvshmem
// NOLINTEND(concurrency-mt-unsafe)
