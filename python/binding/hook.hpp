// Low-latency calls between their send and their receive.
#pragma once

#include <vector>

#include "python.hpp"
#include "runtime/calls/low_latency.hpp"

namespace shuttle::binding {

class Engine;

/// It keeps alive what the receive will touch.
struct Receive {
  struct Touched {
    nb::object tensor;
    const void* address;  // At the send.
  };

  Ticket ticket;
  Launch launch;
  std::vector<Touched> touched{};
};

/// What Python calls to complete a call that has only sent.
class Hook {
 public:
  /// None if nothing is `pending`.
  static nb::object make(Engine& engine, const runtime::PendingReceive& pending,
                         const Launch& launch);

  Hook(Engine& engine, Receive receive);
  Hook(Hook&&) = default;
  /// The collector does not choose its moment, so a receive that never ran is left to the next
  /// call.
  ~Hook();

  void run();

 private:
  Engine& engine_;
  nb::object owner_;  // The engine's Python object.
  Receive receive_;
};

/// Completes the calls whose hooks were dropped unrun, which would block the next.
void discard_dropped(Engine& engine);

}  // namespace shuttle::binding
