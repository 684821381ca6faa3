// Memory that other ranks can map.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "common/failure.hpp"
#include "common/file_descriptor.hpp"

namespace shuttle::transport {

/// A mapping. The memory behind it lives until its last mapping, in any process, is gone. So a rank
/// that is late, or outlives its peers, never touches memory that was given to someone else.
struct Region {
  std::shared_ptr<std::byte> memory;
  std::size_t bytes = 0;
  bool on_host = false;

  [[nodiscard]] std::byte* data() const { return memory.get(); }
};

enum class Sharing : std::uint8_t { kDescriptor, kFabric };
using FabricHandle = std::array<std::byte, 64>;

/// What a peer needs to map a region: one of the two, by the kind of sharing.
struct Grant {
  FileDescriptor descriptor;
  FabricHandle fabric{};
};

using DeviceId = std::array<std::uint8_t, 16>;

/// What `attach` and `borrow` throw if this rank's device cannot reach the peer's memory.
class Unreachable : public Failure {
 public:
  explicit Unreachable(const Failure& failure) : Failure(failure) {}
};

/// Where a back end's peer-visible memory comes from.
class MemorySystem {
 public:
  virtual ~MemorySystem() = default;

  /// The GPU's UUID, which unlike its ordinal is the same in every process. Zeros on the CPU.
  [[nodiscard]] virtual DeviceId device() const = 0;
  [[nodiscard]] virtual bool has_fabric() const = 0;

  /// At least `bytes`, of which the first `cleared` are zeros.
  virtual Region create(std::size_t bytes, std::size_t cleared, Sharing sharing, Grant& grant) = 0;
  /// Maps a region that a rank in another process created.
  virtual Region attach(const Grant& grant, std::size_t bytes, Sharing sharing) = 0;
  /// Makes a region that a rank in this process created usable from this one.
  virtual void borrow(const Region& region) = 0;
};

}  // namespace shuttle::transport
