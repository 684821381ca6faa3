// The strict provider's tables of libfabric calls, and its checks.
#include "net/libfabric/strict_provider.hpp"

#include <gtest/gtest.h>
#include <rdma/fi_cm.h>

#include <cstring>

namespace shuttle::test {
namespace {

StrictProvider* provider = nullptr;

/// A table of calls, with those that `fill` sets.
template <typename Table, typename Fill>
Table* table_of(Fill fill) {
  static Table table{};
  table.size = sizeof(table);
  fill(table);
  return &table;
}

bool holds(const iovec& range, std::uintptr_t start, std::size_t bytes) {
  const auto first = reinterpret_cast<std::uintptr_t>(range.iov_base);
  return start >= first && start + bytes <= first + range.iov_len;
}

}  // namespace

struct StrictProvider::Calls {
  static Node& node_of(const fid& object) { return *static_cast<Node*>(object.context); }

  template <typename Object>
  static int hand_out(Node& node, Object& object, Object** result) {
    object.fid.context = &node;
    object.fid.ops = table_of<fi_ops>([](fi_ops& calls) {
      calls.close = close;
      calls.bind = [](fid* self, fid* other, std::uint64_t) {
        Node& owner = node_of(*self);
        if (self == &owner.memory.fid) owner.bound = other == &owner.endpoint.fid;
        return 0;
      };
      calls.control = [](fid* self, int command, void*) {
        Node& owner = node_of(*self);
        if (self == &owner.memory.fid) owner.enabled = owner.bound && command == FI_ENABLE;
        return 0;
      };
    });
    ++provider->open_objects_;
    *result = &object;
    return 0;
  }

  static int close(fid* object) {
    Node& node = node_of(*object);
    if (object == &node.memory.fid) node.bound = node.enabled = false;
    EXPECT_FALSE(node.bound) << "bound memory must be closed first";
    --provider->open_objects_;
    return 0;
  }

  static int open_fabric(fi_fabric_attr* /*attributes*/, fid_fabric** result, void* /*context*/) {
    Node& node = provider->nodes_.emplace_back();
    node.number = provider->nodes_.size() - 1;
    node.fabric.ops = table_of<fi_ops_fabric>([](auto& calls) { calls.domain = open_domain; });
    return hand_out(node, node.fabric, result);
  }

  static int open_domain(fid_fabric* fabric, fi_info* /*info*/, fid_domain** result,
                         void* /*context*/) {
    Node& node = node_of(fabric->fid);
    node.domain.mr = table_of<fi_ops_mr>([](auto& calls) { calls.regattr = register_memory; });
    node.domain.ops = table_of<fi_ops_domain>([](auto& calls) {
      calls.cq_open = open_queue;
      calls.av_open = open_table;
      calls.endpoint = open_endpoint;
    });
    return hand_out(node, node.domain, result);
  }

  static int open_queue(fid_domain* domain, fi_cq_attr* /*attributes*/, fid_cq** result,
                        void* /*context*/) {
    Node& node = node_of(domain->fid);
    node.queue.ops = table_of<fi_ops_cq>([](auto& calls) {
      calls.read = read;
      calls.readerr = read_error;
    });
    return hand_out(node, node.queue, result);
  }

  static int open_table(fid_domain* domain, fi_av_attr* /*attributes*/, fid_av** result,
                        void* /*context*/) {
    Node& node = node_of(domain->fid);
    node.table.ops = table_of<fi_ops_av>([](fi_ops_av& calls) {
      calls.insert = [](fid_av*, const void* name, std::size_t, fi_addr_t* address, std::uint64_t,
                        void*) {
        std::memcpy(address, name, sizeof(*address));
        provider->inserted.push_back(*address);
        return 1;
      };
    });
    return hand_out(node, node.table, result);
  }

  static int open_endpoint(fid_domain* domain, fi_info* /*info*/, fid_ep** result,
                           void* /*context*/) {
    Node& node = node_of(domain->fid);
    node.endpoint.rma = table_of<fi_ops_rma>([](auto& calls) { calls.writemsg = write; });
    node.endpoint.msg = table_of<fi_ops_msg>([](fi_ops_msg& calls) {
      calls.recv = [](fid_ep* self, void*, std::size_t, void*, fi_addr_t, void* context) {
        node_of(self->fid).receives.push_back(context);
        return ssize_t{0};
      };
    });
    node.endpoint.cm = table_of<fi_ops_cm>([](fi_ops_cm& calls) {
      calls.getname = [](fid* self, void* name, std::size_t*) {
        std::memcpy(name, &node_of(*self).number, sizeof(fi_addr_t));
        return 0;
      };
    });
    node.endpoint.ops = table_of<fi_ops_ep>([](fi_ops_ep& calls) {
      calls.setopt = [](fid*, int, int option, const void* value, std::size_t) {
        constexpr int kCudaApiPermitted = 10;
        const bool forbids_cuda = option == kCudaApiPermitted && !*static_cast<const bool*>(value);
        return forbids_cuda && provider->needs_cuda_calls ? -FI_EOPNOTSUPP : 0;
      };
    });
    return hand_out(node, node.endpoint, result);
  }

  static int register_memory(fid* domain, const fi_mr_attr* request, std::uint64_t flags,
                             fid_mr** result) {
    struct DmaBuf {
      int fd;
      std::uint64_t offset;
      std::size_t len;
      std::byte* base_addr;
    };
    Node& node = node_of(*domain);
    EXPECT_EQ(request->access & (FI_WRITE | FI_REMOTE_WRITE), FI_WRITE | FI_REMOTE_WRITE);
    if (flags == 1ULL << 40U) {
      if (!provider->takes_dma_bufs) return -FI_ENOSYS;
      const auto& buffer = *reinterpret_cast<const DmaBuf*>(request->mr_iov);
      node.range = {buffer.base_addr + buffer.offset, buffer.len};
      provider->registered.push_back(concat("dma-buf:", buffer.fd));
    } else {
      const bool on_gpu = request->iface == FI_HMEM_CUDA;
      if (on_gpu && !provider->takes_gpu_addresses) return -FI_EFAULT;
      node.range = *request->mr_iov;
      provider->registered.push_back(on_gpu ? concat("cuda:", request->device.cuda) : "host");
    }
    node.memory.key = 1000 + node.number;
    node.memory.mem_desc = &node.range;
    return hand_out(node, node.memory, result);
  }

  static ssize_t write(fid_ep* endpoint, const fi_msg_rma* message, std::uint64_t flags) {
    Node& node = node_of(endpoint->fid);
    if (provider->busy.contains(message->addr)) return -FI_EAGAIN;
    if (node.held.size() + node.sent.size() == kSendQueue) return -FI_EAGAIN;
    const iovec& source = message->msg_iov[0];
    EXPECT_GT(source.iov_len, 0U);
    EXPECT_EQ(message->desc[0], node.memory.mem_desc);
    EXPECT_NE(flags & FI_DELIVERY_COMPLETE, 0U);
    EXPECT_TRUE(
        holds(node.range, reinterpret_cast<std::uintptr_t>(source.iov_base), source.iov_len));
    std::memset(message->context, 0xa5, sizeof(fi_context2));

    node.held.push_back(
        {message->addr, source, message->rma_iov[0], message->context, message->data, flags});
    if ((flags & FI_MORE) != 0) {
      ++provider->batched_writes;
    } else {
      node.sent.insert(node.sent.end(), node.held.begin(), node.held.end());
      node.held.clear();
    }
    return 0;
  }

  /// False if the write must wait.
  static bool land(Node& source, const Posted& posted) {
    if (provider->stopped.contains(posted.peer)) return false;
    Node& target = provider->nodes_[posted.peer];
    if (provider->dead.contains(posted.peer) || !target.enabled ||
        posted.target.key != target.memory.key ||
        !holds(target.range, posted.target.addr, posted.target.len)) {
      source.errors.push_back(posted.context);
      return true;
    }
    if ((posted.flags & FI_REMOTE_CQ_DATA) != 0) {
      if (target.receives.empty()) return false;
      target.completions.push_back({target.receives.front(),
                                    FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA, 0, nullptr,
                                    static_cast<std::uint32_t>(posted.data)});
      target.receives.pop_front();
    }
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    std::memcpy(reinterpret_cast<void*>(posted.target.addr), posted.source.iov_base,
                posted.source.iov_len);
    source.completions.push_back({posted.context, FI_RMA | FI_WRITE, 0, nullptr, 0});
    return true;
  }

  static ssize_t read(fid_cq* queue, void* entries, std::size_t room) {
    Node& node = node_of(queue->fid);
    node.sent.remove_if([&](const Posted& posted) { return land(node, posted); });
    if (!node.errors.empty()) return -FI_EAVAIL;
    std::size_t count = 0;
    for (; count < room && !node.completions.empty(); node.completions.pop_front()) {
      static_cast<fi_cq_data_entry*>(entries)[count++] = node.completions.front();
    }
    return count == 0 ? -FI_EAGAIN : static_cast<ssize_t>(count);
  }

  static ssize_t read_error(fid_cq* queue, fi_cq_err_entry* entry, std::uint64_t /*flags*/) {
    Node& node = node_of(queue->fid);
    entry->op_context = node.errors.front();
    entry->err = FI_EHOSTUNREACH;
    node.errors.pop_front();
    return 1;
  }
};

StrictProvider::StrictProvider() {
  provider = this;
  library.fabric = Calls::open_fabric;
  library.strerror = [](int code) { return code == FI_EHOSTUNREACH ? "unreachable" : "refused"; };
  library.version = FI_VERSION(2, 0);

  tx_.size = kSendQueue;
  rx_.size = kReceiveQueue;
  call_itself("strict");
  domain_.mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY |
                    FI_MR_ENDPOINT | FI_MR_HMEM;
  info.mode = FI_CONTEXT2 | FI_RX_CQ_DATA;
  info.tx_attr = &tx_;
  info.rx_attr = &rx_;
  info.ep_attr = &endpoint_;
  info.domain_attr = &domain_;
  info.fabric_attr = &fabric_;
}

StrictProvider::~StrictProvider() {
  EXPECT_EQ(open_objects_, 0);
  provider = nullptr;
}

}  // namespace shuttle::test
