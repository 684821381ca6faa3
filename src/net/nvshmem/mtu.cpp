#include "net/nvshmem/mtu.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdint>
#include <memory>

#include "common/failure.hpp"

namespace shuttle::transport::nvshmem {
namespace {

constexpr const char* kNeedsVerbs = "install libibverbs and its providers (rdma-core)";

/// The start of `ibv_port_attr`, which is part of the library's ABI, and room for the rest.
struct PortAttributes {
  static constexpr int kActive = 4;

  int state;
  int max_mtu;
  int active_mtu;  // 1 for 256 bytes, up to 5 for 4096.
  std::array<std::uint64_t, 32> rest;
};

template <typename Signature>
Signature* verb(const char* name) {
  static void* const kVerbs = ::dlopen("libibverbs.so.1", RTLD_NOW);
  void* address = kVerbs == nullptr ? nullptr : ::dlsym(kVerbs, name);
  if (address == nullptr) throw Failure("cannot load libibverbs.so.1", kNeedsVerbs);
  return reinterpret_cast<Signature*>(address);
}

std::shared_ptr<void> open_nic(const std::string& nic) {
  const auto free_list = verb<void(void**)>("ibv_free_device_list");
  int count = 0;
  const std::unique_ptr<void*, void (*)(void**)> devices(
      verb<void**(int*)>("ibv_get_device_list")(&count), free_list);
  for (int i = 0; devices && i < count; ++i) {
    if (nic != verb<const char*(void*)>("ibv_get_device_name")(devices.get()[i])) continue;
    void* context = verb<void*(void*)>("ibv_open_device")(devices.get()[i]);
    if (context == nullptr) {
      throw Failure::from_errno(concat("open ", nic).c_str(), "allow access to /dev/infiniband");
    }
    return {context, verb<int(void*)>("ibv_close_device")};
  }
  throw Failure(concat("libibverbs does not list ", nic), kNeedsVerbs);
}

}  // namespace

int active_mtu(const std::string& nic) {
  const std::shared_ptr<void> context = open_nic(nic);
  const auto query = verb<int(void*, std::uint8_t, PortAttributes*)>("ibv_query_port");
  int least = INT_MAX;
  PortAttributes port{};
  // Ports count from 1, and the query fails past the last.
  for (std::uint8_t number = 1; number != 0 && query(context.get(), number, &port) == 0; ++number) {
    if (port.state == PortAttributes::kActive) least = std::min(least, 128 << port.active_mtu);
  }
  if (least == INT_MAX) throw Failure(concat(nic, " has no active port"), "check it with ibstat");
  return least;
}

}  // namespace shuttle::transport::nvshmem
