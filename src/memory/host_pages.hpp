// The pages of a shared mapping on the host: giving them back, and what a forked child sees of
// them.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

namespace shuttle::transport {

using Bytes = std::span<std::byte>;

/// Gives the whole pages of `part` back to the system. If they are `unused` by anything in this
/// process, it also unmaps them, so that a peer's late write holds no memory here.
void discard_pages(Bytes part, bool unused);

/// While this lives, a forked child finds a private copy instead of a mapping that it does not
/// inherit. The copy is made before the fork, so nothing that either process does later reaches the
/// other.
class CopyOnFork {
 public:
  /// Calls its argument for each part that is worth copying, and keeps that mapped meanwhile.
  using Parts = std::function<void(const std::function<void(Bytes)>&)>;

  CopyOnFork(Bytes mapping, Parts parts);
  CopyOnFork(const CopyOnFork&) = delete;
  CopyOnFork& operator=(const CopyOnFork&) = delete;
  ~CopyOnFork();

 private:
  struct All;
  static All& all();

  void make_copy();
  void drop_copy();
  void use_copy();

  Bytes mapping_;
  Parts parts_;
  std::byte* copy_ = nullptr;  // During a fork.
};

}  // namespace shuttle::transport
