#include "net/nvshmem/ibgda.hpp"

#include <bit>

#include "net/nvshmem/state_headers.hpp"

namespace shuttle::transport::nvshmem {
namespace {

template <typename T>
std::vector<T> read_array(const DeviceReader& device, const void* address, int count = 1) {
  std::vector<T> values(count);
  device.copy(values.data(), address, values.size() * sizeof(T));
  return values;
}

/// Of a PE's `nth` queue pair. NVSHMEM 3.5 transposed the table.
int queue_pair_index(int pe, int pes, int nth, int per_pe) {
  constexpr bool kByPe = NVSHMEM_VENDOR_MAJOR_VERSION == 3 && NVSHMEM_VENDOR_MINOR_VERSION < 5;
  return kByPe ? pe * per_pe + nth : nth * pes + pe;
}

}  // namespace

bool uses_ibgda(const DeviceReader& device) {
  return read_array<nvshmemi_device_host_state_t>(device, device.find("nvshmemi_device_state_d"))[0]
      .ibgda_is_initialized;
}

std::vector<QueuePair> find_queue_pairs(const DeviceReader& device, int own_pe, int pes) {
  const auto state = read_array<nvshmemi_ibgda_device_state_t>(
      device, device.find("nvshmemi_ibgda_device_state_d"))[0];
  const int per_pe = static_cast<int>(state.num_rc_per_pe) * state.num_devices_initialized;
  nvshmemi_ibgda_device_qp_t* const on_device = state.globalmem.rcs;
  if (per_pe <= 0 || on_device == nullptr) return {};
  const auto all = read_array<nvshmemi_ibgda_device_qp_t>(device, on_device, per_pe * pes);

  std::vector<QueuePair> found;
  for (int pe = 0; pe < pes; ++pe) {
    for (int nth = 0; pe != own_pe && nth < per_pe; ++nth) {
      const int index = queue_pair_index(pe, pes, nth, per_pe);
      const auto& send_queue = all[index].tx_wq;
      if (all[index].qp_type != NVSHMEMI_IBGDA_DEVICE_QP_TYPE_RC || send_queue.cq == nullptr ||
          !std::has_single_bit(send_queue.nwqes)) {
        return {};
      }
      auto* const entry = static_cast<std::byte*>(
          read_array<nvshmemi_ibgda_device_cq_t>(device, send_queue.cq)[0].cqe);
      auto& counts = on_device[index].mvars.tx_wq;
      found.push_back(
          {reinterpret_cast<protocol::RelaxedWord*>(entry + QueuePair::kCompletionOffset),
           reinterpret_cast<protocol::RelaxedWord*>(&counts.resv_head),
           reinterpret_cast<protocol::Signal*>(&counts.ready_head), send_queue.nwqes});
    }
  }
  return found;
}

}  // namespace shuttle::transport::nvshmem
