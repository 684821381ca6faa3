#include "net/libfabric/endpoint.hpp"

#include <rdma/fi_cm.h>

#include <string_view>

#include "bootstrap/fd_exchange.hpp"

namespace shuttle::transport::libfabric {
namespace {

constexpr const char* kSeeLog = "set FI_LOG_LEVEL=warn to see why";
constexpr const char* kOrStage = ", or set SHUTTLE_HOST_STAGING=1 to pass rows through host memory";

// Parts of the interface that the headers of 1.17 lack.
constexpr int kCudaCallsPermitted = FI_OPT_FI_HMEM_P2P + 2;     // 1.18
constexpr int kSharedMemoryPermitted = FI_OPT_FI_HMEM_P2P + 3;  // 1.19
constexpr std::uint64_t kIsDmaBuf = std::uint64_t{1} << 40U;    // 1.20
struct DmaBuf {
  int fd;
  std::uint64_t offset;
  std::size_t bytes;
  void* mapped_at;
};
#ifdef FI_MR_DMABUF
static_assert(kCudaCallsPermitted == FI_OPT_CUDA_API_PERMITTED &&
              kSharedMemoryPermitted == FI_OPT_SHARED_MEMORY_PERMITTED &&
              kIsDmaBuf == FI_MR_DMABUF && sizeof(DmaBuf) == sizeof(fi_mr_dmabuf));
#endif

/// Over tcp, the key is all that keeps a stranger from writing to the RDMA buffer.
std::uint64_t random_key(std::size_t bytes) {
  const bool whole = bytes == 0 || bytes >= sizeof(std::uint64_t);
  return whole ? random_word() : random_word() % (std::uint64_t{1} << (8 * bytes));
}

}  // namespace

Endpoint::Endpoint(const Library& library, fi_info& info, const Plan& plan)
    : library_(library), registration_is_bound_((info.domain_attr->mr_mode & FI_MR_ENDPOINT) != 0) {
  open(info, plan);
  std::size_t name_bytes = contact_.name.size() - 1;
  library_.require(fi_getname(&endpoint_->fid, contact_.name.data(), &name_bytes),
                   "name its endpoint", kSeeLog);
  register_rdma_buffer(info, plan);
}

Endpoint::~Endpoint() {
  // Otherwise the endpoint goes first, so that no write is left reading unregistered memory.
  if (registration_is_bound_) registration_.reset();
}

void Endpoint::open(fi_info& info, const Plan& plan) {
  const std::string where = concat(" on ", info.domain_attr->name);
  const auto make = [&]<typename Object>(Owned<Object>& owner, const char* what, auto call) {
    Object* object = nullptr;
    library_.require(call(&object), concat("open ", what, where), kSeeLog);
    owner.reset(object);
  };
  fi_cq_attr queue{};
  queue.size = plan.completions;
  queue.format = FI_CQ_FORMAT_DATA;
  queue.wait_obj = FI_WAIT_NONE;
  fi_av_attr table{};
  table.type = FI_AV_TABLE;
  table.count = plan.peers;

  make(fabric_, "a fabric",
       [&](auto made) { return library_.fabric(info.fabric_attr, made, nullptr); });
  make(domain_, "a domain",
       [&](auto made) { return fi_domain(fabric_.get(), &info, made, nullptr); });
  make(completions_, "a completion queue",
       [&](auto made) { return fi_cq_open(domain_.get(), &queue, made, nullptr); });
  make(peers_, "an address vector",
       [&](auto made) { return fi_av_open(domain_.get(), &table, made, nullptr); });
  make(endpoint_, "an endpoint",
       [&](auto made) { return fi_endpoint(domain_.get(), &info, made, nullptr); });

  restrict_to_nic(info, plan);
  const std::string enable = "enable an endpoint" + where;
  library_.require(fi_ep_bind(get(), &completions_->fid, FI_TRANSMIT | FI_RECV), enable, kSeeLog);
  library_.require(fi_ep_bind(get(), &peers_->fid, 0), enable, kSeeLog);
  library_.require(fi_enable(get()), enable,
                   concat("raise the limit on locked memory (ulimit -l), or ", kSeeLog));
}

void Endpoint::restrict_to_nic(const fi_info& info, const Plan& plan) {
  const std::string_view provider = info.fabric_attr->prov_name;
  const auto forbid = [&](int option) {
    const bool permitted = false;
    return fi_setopt(&endpoint_->fid, FI_OPT_ENDPOINT, option, &permitted, sizeof(permitted));
  };
  // Nodes that share a host still talk through their NICs. Where efa cannot be told so, its shared
  // memory delivers the same bytes.
  if (provider == "efa" && library_.version >= FI_VERSION(1, 19)) forbid(kSharedMemoryPermitted);

  // A CUDA call may wait for a kernel that waits for the proxy. verbs makes none for a write.
  if (plan.gpu == nullptr || provider.starts_with("verbs")) return;
  library_.require(
      forbid(kCudaCallsPermitted), "reach GPU memory without CUDA calls",
      concat("enable GPUDirect RDMA and install a libfabric built with CUDA", kOrStage));
}

void Endpoint::register_rdma_buffer(const fi_info& info, const Plan& plan) {
  const int mode = info.domain_attr->mr_mode;
  const iovec whole{plan.rdma_buffer.data(), plan.rdma_buffer.bytes};
  Extended<fi_mr_attr> request;
  request.known.mr_iov = &whole;
  request.known.iov_count = 1;
  // efa makes writes out of messages where the NIC has no others.
  request.known.access = FI_WRITE | FI_REMOTE_WRITE | FI_SEND | FI_RECV;
  if ((mode & FI_MR_PROV_KEY) == 0) {
    request.known.requested_key = random_key(info.domain_attr->mr_key_size);
  }
  if (plan.gpu != nullptr) {
    register_gpu_memory(request, plan);
  } else {
    library_.require(try_to_register(request, 0),
                     concat("register ", plan.rdma_buffer.bytes, " bytes"),
                     "raise the limit on locked memory (ulimit -l)");
  }
  if (registration_is_bound_) {
    int status = fi_mr_bind(registration_.get(), &endpoint_->fid, 0);
    if (status == 0) status = fi_mr_enable(registration_.get());
    if (status != 0) registration_.reset();
    library_.require(status, "bind memory to its endpoint", kSeeLog);
  }
  contact_.key = fi_mr_key(registration_.get());
  if ((mode & FI_MR_VIRT_ADDR) != 0)
    contact_.start = reinterpret_cast<std::uintptr_t>(whole.iov_base);
}

void Endpoint::register_gpu_memory(Extended<fi_mr_attr> request, const Plan& plan) {
  request.known.iface = FI_HMEM_CUDA;
  request.known.device.cuda = plan.gpu->ordinal();

  // A dma-buf needs no further kernel module, but the kernel or the NIC's driver may refuse one.
  if (library_.version >= FI_VERSION(1, 20)) dma_buf_ = plan.gpu->dma_buf(plan.rdma_buffer);
  if (dma_buf_) {
    const DmaBuf buffer{dma_buf_.get(), 0, plan.rdma_buffer.bytes, plan.rdma_buffer.data()};
    Extended<fi_mr_attr> by_descriptor = request;
    by_descriptor.known.mr_iov = reinterpret_cast<const iovec*>(&buffer);  // A union since 1.20.
    if (try_to_register(by_descriptor, kIsDmaBuf) == 0) return;
    dma_buf_ = {};
  }
  library_.require(try_to_register(request, 0),
                   concat("register ", plan.rdma_buffer.bytes, " bytes of GPU memory"),
                   concat("install a libfabric built with CUDA, and either load nvidia-peermem or "
                          "use libfabric 1.20 or later with NVIDIA's open kernel modules",
                          kOrStage));
}

int Endpoint::try_to_register(const Extended<fi_mr_attr>& request, std::uint64_t flags) {
  fid_mr* registration = nullptr;
  const int status = fi_mr_regattr(domain_.get(), &request.known, flags, &registration);
  if (status == 0) registration_.reset(registration);
  return status;
}

fi_addr_t Endpoint::add_peer(const Contact& contact) {
  fi_addr_t address = FI_ADDR_NOTAVAIL;
  const int added = fi_av_insert(peers_.get(), contact.name.data(), 1, &address, 0, nullptr);
  library_.require(added == 0 ? -FI_EADDRNOTAVAIL : added, "take a peer's address",
                   "check that the ranks' NICs are on one network, or name them in SHUTTLE_NIC");
  return address;
}

}  // namespace shuttle::transport::libfabric
