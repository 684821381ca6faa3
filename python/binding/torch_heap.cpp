#include "torch_heap.hpp"

#include <nanobind/ndarray.h>

#include <memory>
#include <utility>

#include "gil.hpp"
#include "pool.hpp"
#include "torch.hpp"
#include "torch_tensors.hpp"

namespace shuttle::binding {
namespace {

/// The CPU back end's calls end before they return, so a released block is free at once.
nb::object from_host_memory(Communicator& communicator, const TensorSpec& spec, std::size_t bytes) {
  auto block = std::make_unique<std::shared_ptr<void>>(communicator.allocate_in_heap(bytes));
  void* data = block->get();
  if (data == nullptr) return {};
  const nb::capsule owner(block.release(), [](void* owned) noexcept {
    delete static_cast<std::shared_ptr<void>*>(owned);
  });
  const nb::ndarray<std::uint8_t> array(data, {bytes}, owner, {}, nb::dtype<std::uint8_t>(),
                                        nb::device::cpu::value);
  return run_python(nb::module_::import_("shuttle_ep._torch").attr("tensor_over"), nb::cast(array),
                    spec.shape, spec.dtype);
}

/// Also in the run before `torch.compile` captures, whose results must be in the graph's pool.
bool is_making_a_graph(int device) {
  return truth(torch().is_capturing()) ||
         (truth(torch().has_thread_object("tree_manager_containers"_name)) &&
          truth(run_python(torch().is_warming_up_a_graph, nb::int_(device))));
}

}  // namespace

bool TorchHeap::adopt_pool(const std::shared_ptr<Communicator>& communicator, int device,
                           nb::tuple pool, nb::tuple owner, std::int64_t bytes) {
  pool_ = std::move(pool);
  owner_ = std::move(owner);
  const nb::object dtype = nb::borrow(torch().dtype(runtime::DType::kBool));
  const HeapOffer offer(communicator);
  const nb::object segment = from_pool(device, {nb::make_tuple(bytes), nb::make_tuple(1), dtype});
  const bool adopted =
      segment.is_valid() && communicator->in_heap(address_of(segment, device), bytes);
  bytes_ = adopted ? bytes : 0;
  return adopted;
}

nb::object TorchHeap::allocate(Communicator& communicator, CallScope& scope, const TensorSpec& spec,
                               std::int64_t bytes) {
  const int device = scope.device().index;
  if (make_pool_.is_valid() && communicator.heap_bytes() > 0 && !is_making_a_graph(device)) {
    // Asking may have let another thread close this.
    if (const nb::object make_pool = std::exchange(make_pool_, {})) run_python(make_pool);
  }
  if (bytes <= 0 || bytes > bytes_) return {};
  if (device < 0) return from_host_memory(communicator, spec, bytes);
  // A small tensor would get a segment of its own. And a graph would keep writing to its blocks
  // after eager calls had been given them.
  if (bytes <= kSmallBytes || !may_fit(bytes) || is_making_a_graph(device)) return {};

  nb::object tensor = from_pool(device, spec);
  if (!tensor.is_valid()) {
    // PyTorch takes back the blocks whose work has finished only outside a pool.
    torch().empty_on_gpu(nb::make_tuple(1), nb::make_tuple(1), spec.dtype);
    tensor = from_pool(device, spec);
  }
  if (!tensor.is_valid()) return {};
  const nb::object storage = tensor.attr("untyped_storage"_name)();
  const nb::object address = storage.attr("data_ptr"_name)();
  if (!reuse_.admit(scope, tensor, nb::cast<std::uintptr_t>(address), bytes)) return {};
  blocks_.push_back({nb::weakref(storage), address, bytes});
  given_bytes_ += bytes;
  return tensor;
}

bool TorchHeap::may_fit(std::int64_t bytes) {
  if (given_bytes_ + bytes <= bytes_) return true;
  std::erase_if(blocks_, [&](const Block& block) {
    const nb::object storage = block.storage();
    // A storage that has been resized has left its block.
    const bool freed = storage.is_none() || !storage.attr("data_ptr"_name)().equal(block.address);
    if (freed) given_bytes_ -= block.bytes;
    return freed;
  });
  return given_bytes_ + bytes <= bytes_;
}

/// What `torch.cuda.use_mem_pool` and `torch.cuda.stream` do, at a fraction of their cost.
nb::object TorchHeap::from_pool(int device, const TensorSpec& spec) const {
  const Torch& api = torch();
  const nb::object previous = api.current_stream_key(device);
  api.begin_pool(device, pool_);
  nb::object tensor;
  try {
    api.set_stream(*owner_);
    tensor = api.empty_on_gpu(spec.shape, spec.strides, spec.dtype);
  } catch (const nb::python_error&) {  // NOLINT(bugprone-empty-catch): it does not fit.
  }
  api.end_pool(device, pool_);
  api.release_pool(device, pool_);
  api.set_stream(*previous);
  return tensor;
}

}  // namespace shuttle::binding
