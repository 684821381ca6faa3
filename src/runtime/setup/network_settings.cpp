#include "runtime/setup/network_settings.hpp"

#include <vector>

#include "common/environment.hpp"
#include "common/failure.hpp"

namespace shuttle::runtime {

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
  return {.ranks_per_node = ranks_per_node.value_or(0),
          .rails = options.topology ? options.topology == Topology::kRails
                                    : choice_variable("SHUTTLE_TOPOLOGY", {"mesh", "rails"},
                                                      "mesh or rails") == 1,
          .eager = options.eager ? *options.eager : flag_variable("SHUTTLE_EAGER"),
          .host_staging =
              options.host_staging ? *options.host_staging : flag_variable("SHUTTLE_HOST_STAGING"),
          .service_level = level};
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

}  // namespace shuttle::runtime
