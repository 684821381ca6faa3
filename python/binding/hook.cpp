#include "hook.hpp"

#include <array>
#include <utility>

#include "engine.hpp"
#include "torch.hpp"

namespace shuttle::binding {
namespace {

/// The send has fixed the addresses, so a receive that has lost one can never run.
void expect_in_place(const Engine& engine, const Receive& receive) {
  for (const auto& [tensor, address] : receive.touched) {
    if (address_of(tensor, engine.device().index) == address) continue;
    engine.abort(/*known=*/true);
    throw Error(
        ErrorCode::kInvalidArgument, engine.rank(),
        runtime::message(engine.rank(), "receive",
                         concat("the storage of a ",
                                text_of(checked(PySequence_List(tensor.attr("shape").ptr()))),
                                " tensor was freed or replaced after the send; keep it until"
                                " the hook has run. This communicator cannot be used"
                                " again.")));
  }
}

void complete(const Engine& engine, const Receive& receive, bool wanted) {
  engine.launching([&](Communicator& open) {
    const WithoutGil no_gil;
    wanted ? open.receive(receive.ticket, receive.launch)
           : open.discard(receive.ticket, receive.launch);
  });
}

}  // namespace

int Receive::traverse(visitproc visit, void* arg) const {
  for (const Touched& one : touched) Py_VISIT(one.tensor.ptr());
  return 0;
}

nb::object Hook::make(Engine& engine, const runtime::PendingReceive& pending,
                      const Launch& launch) {
  if (pending.ticket == Ticket::kNone) return nb::none();
  Receive receive{pending.ticket, launch};
  receive.touched.reserve(pending.touched.size());
  for (const TensorRef& tensor : pending.touched) {
    if (tensor) receive.touched.push_back({nb::borrow(object_of(tensor)), tensor.data});
  }
  return nb::cast(Hook(engine, std::move(receive)));
}

Hook::Hook(Engine& engine, Receive receive)
    : engine_(engine), owner_(nb::find(engine)), receive_(std::move(receive)) {}

void Hook::bind(nb::module_& module) {
  // The collector finalizes a cycle before it clears the tensors in it, which are thus saved.
  constexpr destructor kFinalize = [](PyObject* self) {
    if (nb::inst_ready(self)) nb::inst_ptr<Hook>(self)->drop();
  };
  static const std::array<PyType_Slot, 3> kSlots{
      {{Py_tp_traverse, reinterpret_cast<void*>(&traverse)},
       {Py_tp_finalize, reinterpret_cast<void*>(kFinalize)},
       {0, nullptr}}};
  nb::class_<Hook>(module, "Hook", nb::type_slots(kSlots.data())).def("__call__", &Hook::run);
}

void Hook::drop() {
  if (!receive_.touched.empty()) engine_.dropped().push_back(std::exchange(receive_, {}));
}

int Hook::traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  const Hook& hook = *nb::inst_ptr<Hook>(self);
  Py_VISIT(hook.owner_.ptr());
  return hook.receive_.traverse(visit, arg);
}

void Hook::run() {
  expect_in_place(engine_, receive_);
  complete(engine_, receive_, /*wanted=*/true);
  std::exchange(receive_.touched, {});  // Freeing a tensor can let the collector look at this.
}

void discard_dropped(Engine& engine) {
  std::deque<Receive>& dropped = engine.dropped();
  if (dropped.empty()) return;
  const CallScope on_its_device(engine.device(), nullptr);
  if (engine.device().is_gpu() && truth(torch().is_capturing())) return;
  while (!dropped.empty()) {
    const Receive receive = std::move(dropped.front());
    dropped.pop_front();
    expect_in_place(engine, receive);
    try {
      complete(engine, receive, /*wanted=*/false);
    } catch (const Error&) {
      // If it matters, the next call's own error says what helps.
      if (PyErr_Occurred() != nullptr) throw;  // That of a signal handler.
    }
  }
}

}  // namespace shuttle::binding
