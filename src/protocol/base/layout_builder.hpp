// Gives the addresses of a handle's arrays and their total size from one piece of code.
#pragma once

#include <cstddef>

#include "protocol/base/platform.hpp"
#include "shuttle/types.hpp"

namespace shuttle::protocol {

/// Lays aligned arrays out one after another. With null memory it only adds up their sizes.
class LayoutBuilder {
 public:
  explicit LayoutBuilder(void* memory) : memory_(static_cast<std::byte*>(memory)) {}

  template <typename T>
  void operator()(T*& array, std::size_t count) {
    if (memory_ != nullptr) array = reinterpret_cast<T*>(memory_ + bytes_);
    bytes_ += round_up<std::size_t>(count * sizeof(T), kRowAlignment);
  }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  std::byte* memory_;
  std::size_t bytes_ = 0;
};

}  // namespace shuttle::protocol
