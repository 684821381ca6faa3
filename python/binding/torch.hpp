// The parts of PyTorch that the calls use. The extension links none of PyTorch, and gets these from
// _torch.py, which says what each is.
#pragma once

#include <array>

#include "python.hpp"
#include "runtime/calls/tensor.hpp"

namespace shuttle::binding {

struct Torch {
  static nb::handle find(const char* name) { return module_member("shuttle_ep._torch", name); }

  nb::handle tensor_type = module_member("torch", "Tensor");
  nb::handle event_type = module_member("torch.cuda", "Event");
  nb::handle stream_type = module_member("torch.cuda", "Stream");
  nb::handle dtypes = find("DTYPES");

  nb::handle empty_on_cpu = find("empty_on_cpu");
  nb::handle empty_on_gpu = find("empty_on_gpu");
  nb::handle reinterpret = find("reinterpret");
  nb::handle increment_versions = find("increment_versions");
  nb::handle contiguous_format = module_member("torch", "contiguous_format");

  nb::handle current_device = find("current_device");
  nb::handle exchange_device = find("exchange_device");
  nb::handle restore_device = find("restore_device");
  nb::handle current_stream_address = find("current_stream_address");
  nb::handle current_stream_key = find("current_stream_key");
  nb::handle set_stream = find("set_stream");
  nb::handle is_capturing = find("is_capturing");

  nb::handle begin_pool = find("begin_pool");
  nb::handle end_pool = find("end_pool");
  nb::handle release_pool = find("release_pool");
  nb::handle has_thread_object = find("has_thread_object");
  nb::handle is_warming_up_a_graph = find("is_warming_up_a_graph");

  [[nodiscard]] nb::handle dtype(runtime::DType dtype) const {
    return PyTuple_GET_ITEM(dtypes.ptr(), static_cast<int>(dtype));
  }
  [[nodiscard]] runtime::DType dtype_of(nb::handle dtype) const {
    int number = 0;
    while (number < PyTuple_GET_SIZE(dtypes.ptr()) &&
           !dtype.is(this->dtype(static_cast<runtime::DType>(number))))
      ++number;
    return static_cast<runtime::DType>(number);
  }
};

/// The first use imports, which may release the GIL. So this takes no lock, as a static's
/// initialiser would, and two threads may each make a table.
template <typename Table>
const Table& looked_up() {
  static const Table* table = nullptr;
  if (table == nullptr) table = new Table;
  return *table;
}

inline const Torch& torch() { return looked_up<Torch>(); }

}  // namespace shuttle::binding
