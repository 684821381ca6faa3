// Hands file descriptors to the other ranks of a host, over Unix sockets. Unlike pidfd_getfd or
// /proc, that needs no ptrace rights; and an abstract socket leaves no file behind.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <span>
#include <vector>

#include "common/file_descriptor.hpp"

namespace shuttle::transport {

class FdExchange {
 public:
  /// Random, and known only to the ranks of the communicator.
  struct Address {
    std::uint64_t name;
    std::uint64_t password;  // Socket names are public; a sender must also know this.
  };
  struct Received {
    int rank = -1;
    std::vector<FileDescriptor> descriptors;
  };
  using Deadline = std::chrono::steady_clock::time_point;
  static constexpr std::size_t kMaxDescriptors = 2;

  FdExchange();

  [[nodiscard]] const Address& address() const { return address_; }

  /// Returns without waiting for the receiver to take the descriptors.
  static void send(const Address& to, int from_rank, std::span<const int> descriptors);
  /// The next message, or one of rank -1 at the deadline. Drops any that lacks the password.
  Received receive(Deadline deadline);

 private:
  Address address_;
  FileDescriptor listener_;
  std::vector<FileDescriptor> callers_;  // Connected, but yet to send.
};

std::uint64_t random_word();

}  // namespace shuttle::transport
