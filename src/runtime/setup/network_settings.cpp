#include "runtime/setup/network_settings.hpp"

#include <algorithm>
#include <array>
#include <sstream>
#include <vector>

#include "runtime/setup/environment.hpp"

namespace shuttle::runtime {
namespace {

std::vector<std::string> items_of(const std::string& list) {
  std::vector<std::string> items;
  std::istringstream stream(list);
  for (std::string item; std::getline(stream, item, ',');) items.push_back(trimmed(item));
  return items;
}

bool apply(transport::WireSpec& spec, std::string_view name, double value) {
  constexpr double kMaxMicroseconds = 1e9;
  const std::chrono::nanoseconds time(
      static_cast<std::int64_t>(std::min(value, kMaxMicroseconds) * 1e3));
  if (name == "seed") {
    spec.seed = static_cast<std::uint64_t>(std::min(value, 1e15));
  } else if (name == "latency") {
    spec.latency = time;
  } else if (name == "jitter") {
    spec.jitter = time;
  } else if (name == "signal") {
    spec.signal = time;
  } else if (name == "lag") {
    spec.lag = time;
  } else if (name == "split") {
    spec.split = value != 0;
  } else if (name == "lie") {
    spec.lie = value != 0;
  } else {
    return false;
  }
  return true;
}

transport::WireSpec wire_from_environment() {
  transport::WireSpec spec;
  for (const std::string& item : items_of(variable("SHUTTLE_WIRE").value_or(""))) {
    const std::size_t equals = item.find('=');
    const auto value =
        equals == std::string::npos ? std::nullopt : plain_number(trimmed(item.substr(equals + 1)));
    if (value && apply(spec, trimmed(item.substr(0, equals)), *value)) continue;
    throw Failure(
        concat("SHUTTLE_WIRE has '", item, "'"),
        "give numbers for any of seed, latency, jitter, signal, lag, split and lie, as in "
        "seed=1,jitter=50");
  }
  return spec;
}

PortKind port_of(const NetworkOptions& options) {
  if (!options.network) {
    const auto choice = choice_variable("SHUTTLE_NETWORK", {"libfabric", "nvshmem", "wire"},
                                        "libfabric or nvshmem");
    return choice ? static_cast<PortKind>(*choice) : PortKind::kDefault;
  }
  return options.network == Network::kNvshmem ? PortKind::kNvshmem : PortKind::kLibfabric;
}

}  // namespace

NetworkSettings resolve(const NetworkOptions& options) {
  constexpr int kHighestServiceLevel = 15;
  const auto ranks_per_node =
      options.ranks_per_node ? options.ranks_per_node : integer_variable("SHUTTLE_RANKS_PER_NODE");
  if (ranks_per_node && *ranks_per_node < 1) {
    throw Failure(concat("ranks_per_node (SHUTTLE_RANKS_PER_NODE) is ", *ranks_per_node),
                  "give at least 1");
  }
  const auto level =
      options.service_level ? options.service_level : integer_variable("SHUTTLE_SERVICE_LEVEL");
  if (level && (*level < 0 || *level > kHighestServiceLevel)) {
    throw Failure(concat("service_level (SHUTTLE_SERVICE_LEVEL) is ", *level),
                  "choose from 0 to 15");
  }
  const PortKind port = port_of(options);
  return {.ranks_per_node = ranks_per_node.value_or(0),
          .rails = options.topology ? options.topology == Topology::kRails
                                    : choice_variable("SHUTTLE_TOPOLOGY", {"mesh", "rails"},
                                                      "mesh or rails") == 1,
          .port = port,
          .eager = options.eager ? *options.eager : flag_variable("SHUTTLE_EAGER"),
          .host_staging =
              options.host_staging ? *options.host_staging : flag_variable("SHUTTLE_HOST_STAGING"),
          .service_level = level,
          .wire = port == PortKind::kWire ? wire_from_environment() : transport::WireSpec{}};
}

std::string nic_for(const NetworkOptions& options, int local_rank) {
  const std::string list = options.nic ? *options.nic : variable("SHUTTLE_NIC").value_or("");
  const std::vector<std::string> names = items_of(list);
  if (names.size() <= 1) return names.empty() ? "" : names[0];
  if (local_rank >= std::ssize(names) || names[local_rank].empty()) {
    throw Failure(concat("nic (SHUTTLE_NIC) is '", list, "', which has none for index ", local_rank,
                         " of a node"),
                  "name one NIC, or one for each rank of a node");
  }
  return names[local_rank];
}

const char* name_of(PortKind port) {
  return std::array{"libfabric", "nvshmem", "wire", "the default"}.at(
      static_cast<std::size_t>(port));
}

}  // namespace shuttle::runtime
