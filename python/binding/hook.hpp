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

  /// For Python's collector, since a tensor's attribute can lead back to what holds it.
  int traverse(visitproc visit, void* arg) const;
};

/// What Python calls to complete a call that has only sent.
class Hook {
 public:
  /// None if nothing is `pending`.
  static nb::object make(Engine& engine, const runtime::PendingReceive& pending,
                         const Launch& launch);

  Hook(Engine& engine, Receive receive);
  Hook(Hook&&) = default;
  ~Hook() { drop(); }

  static void bind(nb::module_& module);

 private:
  void run();
  /// The collector does not choose its moment, so a receive that never ran is left to the next
  /// call.
  void drop();
  static int traverse(PyObject* self, visitproc visit, void* arg);

  Engine& engine_;
  nb::object owner_;  // The engine's Python object.
  Receive receive_;
};

/// Completes the calls whose hooks were dropped unrun, which would block the next.
void discard_dropped(Engine& engine);

}  // namespace shuttle::binding
