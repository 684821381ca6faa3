// One rank's access to the memory of the back end under test.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "shuttle/communicator.hpp"
#include "support/bytes.hpp"

namespace shuttle::test {

inline bool on_gpu() { return default_backend() == Backend::kCuda; }

/// On a GPU it works on a stream of its own: the default stream would wait for the other ranks.
class Device {
 public:
  explicit Device(Backend backend = default_backend());

  [[nodiscard]] Stream stream() const { return stream_.get(); }

  /// Memory outside any heap, of exactly this size, so that sanitizers see a read beyond it.
  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes) const;
  void upload(void* to, const Bytes& from) const;
  /// Sets a counter that a call may be polling, after all earlier uploads.
  void release(std::uint32_t* counter, std::uint32_t value) const;
  [[nodiscard]] Bytes download(const void* from, std::size_t bytes) const;

 private:
  void copy(void* to, const void* from, std::size_t bytes) const;

  std::shared_ptr<CUstream_st> stream_;  // Null on the CPU.
};

}  // namespace shuttle::test
