// The lists that NCCL_IB_HCA and NCCL_SOCKET_IFNAME hold.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "common/environment.hpp"

namespace shuttle::transport {

/// Such as "mlx5_0:1,mlx5_2". Each item is the start of a name, and perhaps a port. After "=" the
/// names are whole, and after "^" they are those to leave out. An empty list admits all.
class NameFilter {
 public:
  NameFilter() = default;
  NameFilter(const char* variable_name, std::string_view list)
      : setting_(std::string(variable_name).append("=").append(list)),
        excludes_(take_prefix(list, '^')),
        exact_(take_prefix(list, '=')),
        items_(items_of(std::string(list))) {
    std::erase(items_, "");
  }

  static NameFilter for_rdma_nics() { return read("NCCL_IB_HCA"); }
  static NameFilter for_interfaces() { return read("NCCL_SOCKET_IFNAME"); }

  [[nodiscard]] bool admits(std::string_view name, std::string_view port = {}) const {
    const auto matches = [&](std::string_view item) {
      const std::string_view listed = take_field(item);
      const std::string_view listed_port = take_field(item);
      return (exact_ ? name == listed : name.starts_with(listed)) &&
             (port.empty() || listed_port.empty() || port == listed_port);
    };
    return items_.empty() || std::ranges::any_of(items_, matches) != excludes_;
  }
  /// For messages.
  [[nodiscard]] const std::string& setting() const { return setting_; }

 private:
  static NameFilter read(const char* name) { return {name, variable(name).value_or("")}; }

  static bool take_prefix(std::string_view& text, char prefix) {
    const bool found = text.starts_with(prefix);
    if (found) text.remove_prefix(1);
    return found;
  }
  static std::string_view take_field(std::string_view& text) {
    const std::string_view field = text.substr(0, text.find(':'));
    text.remove_prefix(std::min(field.size() + 1, text.size()));
    return field;
  }

  std::string setting_;
  bool excludes_ = false;
  bool exact_ = false;
  std::vector<std::string> items_;
};

}  // namespace shuttle::transport
