// A call's device and streams: where its tensors are allocated, and what keeps them from reuse.
#pragma once

#include "python.hpp"
#include "shuttle/communicator.hpp"

namespace shuttle::binding {

/// Python's `Launch`. Its members are checked by the call, which can tell peers of a bad one.
struct LaunchOptions {
  nb::object after = nb::none();
  nb::object wait = nb::bool_(true);
  nb::object allocate_on_comm_stream = nb::bool_(false);
  nb::object sms = nb::none();
};

/// The arguments of `torch.empty_strided`.
struct TensorSpec {
  nb::object shape;
  nb::object strides;
  nb::object dtype;
};

/// Where a communicator is.
struct Device {
  nb::object torch_device;
  nb::object comm_stream;  // None on the CPU.
  int index = -1;          // -1 on the CPU.
  nb::dict streams{};      // By PyTorch's key. Making its object for a stream is slow.

  [[nodiscard]] bool is_gpu() const { return index >= 0; }
  [[nodiscard]] Stream current_stream() const;
};

/// A call in the order of the caller's stream needs no care: whatever the caller does next, freeing
/// included, comes after it. Any other is *overlapped*.
///
/// PyTorch reuses a freed block in the order of the stream that allocated it. A call that starts
/// after an event may overtake the caller's stream, where a kernel can still be using a block that
/// was just freed. So such a call always allocates on the communication stream, asked to or not.
class CallScope {
 public:
  /// Makes the device the current one, and the stream to allocate on. `options` may be null.
  CallScope(const Device& device, const LaunchOptions* options);

  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] const Launch& launch() const { return launch_; }
  /// The caller's stream. It is the same object in every call.
  nb::handle caller();

  /// An ordinary tensor, kept as by `keep_result`.
  nb::object empty(const TensorSpec& spec);
  /// Keeps a tensor's memory from reuse until the call has ended.
  void keep(nb::handle tensor) const;
  /// The same for one that was probably allocated on another stream, which will not wait for this.
  void keep_foreign(nb::handle tensor);
  /// The same for one that was just allocated, which the caller's stream will use too.
  void keep_result(nb::handle tensor, bool in_heap);

  /// After the last launch: the event to wait for, or None if the caller's stream waits.
  [[nodiscard]] nb::object done() const;
  /// For a call that raised after a launch: its tensors are freed with no event to wait for.
  void join() const;

 private:
  /// Calls `function(*arguments)` at the end of the scope, once it has been given them.
  struct Undo {
    nb::handle function;
    nb::object arguments;
    ~Undo();
  };

  void start_after(nb::object event);

  const Device& device_;
  Launch launch_;
  nb::object after_;   // What `launch_.after` points into.
  nb::object caller_;  // The caller's stream, once it is needed.
  bool overlapped_ = false;
  Undo device_switch_;
  Undo stream_switch_;
};

}  // namespace shuttle::binding
