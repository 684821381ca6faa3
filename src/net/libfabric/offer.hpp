// One way in which libfabric can open an endpoint, as plain values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "net/ip.hpp"

namespace shuttle::transport::libfabric {

enum class Family : std::uint8_t { kVerbs, kEfa, kTcp, kOther };

/// Best first. A link-local address means nothing without a scope, which differs between hosts.
enum class Addressing : std::uint8_t { kIpv4, kIpv6, kNative, kLinkLocal };

struct Release {
  unsigned first;
  unsigned second;

  auto operator<=>(const Release&) const = default;
};

struct Offer {
  std::string provider;  // Such as "verbs;ofi_rxm".
  std::string nic;       // Such as "mlx5_0", or for tcp an interface.
  Addressing addressing = Addressing::kIpv4;
  bool loopback = false;
  bool gpu_memory = false;
  bool ordered = false;  // Its writes are placed in order, which rules out relaxed ordering.
  std::size_t mtu = 0;   // The port's active one; 0 if it is not known.
  IpAddress address{};

  /// Without the layers above it.
  [[nodiscard]] std::string_view core() const {
    return std::string_view(provider).substr(0, provider.find(';'));
  }
  [[nodiscard]] Family family() const {
    if (core() == "verbs") return Family::kVerbs;
    if (core() == "efa") return Family::kEfa;
    return core() == "tcp" ? Family::kTcp : Family::kOther;
  }
  [[nodiscard]] bool rdma() const { return family() == Family::kVerbs || family() == Family::kEfa; }
};

}  // namespace shuttle::transport::libfabric
