#pragma once

#include "memory/memory.hpp"

namespace shuttle::transport {

/// Anonymous memory files. They have no name, so nothing stays behind however a process ends.
class HostMemory final : public MemorySystem {
 public:
  [[nodiscard]] DeviceId device() const override { return {}; }
  [[nodiscard]] bool has_fabric() const override { return false; }
  Region create(std::size_t bytes, std::size_t cleared, Sharing sharing, Grant& grant) override;
  Region attach(const Grant& grant, std::size_t bytes, Sharing sharing) override;
  void borrow(const Region& /*region*/) override {}
};

}  // namespace shuttle::transport
