// A provider in this process that demands what NICs may and tcp does not: every mode, descriptors,
// virtual addresses, its own keys, memory bound to the endpoint and a receive for each signal
// operation. It holds a batch back until its last write. Any breach fails the test. One exists at a
// time.
#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

#include <deque>
#include <list>
#include <set>
#include <string>
#include <vector>

#include "net/libfabric/library.hpp"

namespace shuttle::test {

class StrictProvider {
 public:
  static constexpr std::size_t kSendQueue = 64;
  static constexpr std::size_t kReceiveQueue = 4;

  StrictProvider();
  StrictProvider(const StrictProvider&) = delete;
  StrictProvider& operator=(const StrictProvider&) = delete;
  ~StrictProvider();

  void call_itself(const char* name) {
    name_ = name;
    domain_.name = fabric_.prov_name = name_.data();
  }

  transport::libfabric::Library library{};
  fi_info info{};

  // How it behaves. Endpoints are numbered in the order in which they were opened.
  std::set<fi_addr_t> busy;     // Writes to these are refused,
  std::set<fi_addr_t> stopped;  // to these never complete,
  std::set<fi_addr_t> dead;     // and to these end in an error.
  bool takes_dma_bufs = true;
  bool takes_gpu_addresses = true;
  bool needs_cuda_calls = false;

  // What it has seen.
  std::vector<fi_addr_t> inserted;
  std::vector<std::string> registered;  // "host", "cuda:ORDINAL" or "dma-buf:DESCRIPTOR".
  int batched_writes = 0;

 private:
  struct Posted {
    fi_addr_t peer;
    iovec source;
    fi_rma_iov target;
    void* context;
    std::uint64_t data;
    std::uint64_t flags;
  };
  /// Everything that one rank opens. Each object's context points here.
  struct Node {
    fi_addr_t number;
    fid_fabric fabric;
    fid_domain domain;
    fid_cq queue;
    fid_av table;
    fid_ep endpoint;
    fid_mr memory;
    iovec range;
    bool bound;
    bool enabled;
    std::vector<Posted> held;
    std::list<Posted> sent;
    std::deque<void*> receives;
    std::deque<fi_cq_data_entry> completions;
    std::deque<void*> errors;
  };
  struct Calls;

  fi_tx_attr tx_{};
  fi_rx_attr rx_{};
  fi_ep_attr endpoint_{};
  fi_domain_attr domain_{};
  fi_fabric_attr fabric_{};
  std::string name_;
  std::deque<Node> nodes_;
  int open_objects_ = 0;
};

}  // namespace shuttle::test
