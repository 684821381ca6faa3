#include "net/libfabric/catalogue.hpp"

#include <netinet/in.h>

#include <algorithm>
#include <mutex>
#include <new>

#include "protocol/state/net_command.hpp"

namespace shuttle::transport::libfabric {
namespace {

// From 1.18 efa uses its NIC's RDMA wherever there is any, and 1.20 brought dma-bufs.
constexpr std::uint32_t kNewestInterface = FI_VERSION(1, 20);

void fill_hints(fi_info& hints, Catalogue::Extras extras) {
  // No message is ever sent, but with FI_RX_CQ_DATA a signal uses up a receive.
  hints.caps = FI_RMA | FI_MSG | (extras.gpu_memory ? FI_HMEM : 0);
  hints.mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
  hints.ep_attr->type = FI_EP_RDM;
  if (extras.ordered) hints.tx_attr->msg_order = hints.rx_attr->msg_order = FI_ORDER_RMA_WAW;

  fi_domain_attr& domain = *hints.domain_attr;
  domain.mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY |
                   FI_MR_ENDPOINT | (extras.gpu_memory ? FI_MR_HMEM : 0);
  domain.cq_data_size = sizeof(protocol::SignalOp);
  domain.threading = FI_THREAD_DOMAIN;
  domain.data_progress = FI_PROGRESS_MANUAL;  // Or the provider would start a thread of its own.
  domain.resource_mgmt = FI_RM_ENABLED;
}

bool usable(const fi_info& info) {
  const std::string_view provider = info.fabric_attr->prov_name;
  // rxd copies every write through datagrams, and mrail spreads it over several NICs. Unlike efa,
  // efa-direct has no way to write on the NICs that lack RDMA.
  return !provider.ends_with("ofi_rxd") && !provider.ends_with("ofi_mrail") &&
         std::string_view(info.fabric_attr->name) != "efa-direct";
}

std::string nic_of(const fi_info& info) {
  std::string name = info.domain_attr->name;
  // verbs and efa name a domain after its device and its transport.
  if (name.ends_with("-rdm") || name.ends_with("-xrc")) name.erase(name.rfind('-'));
  return name;
}

void read_address(const fi_info& info, Offer& offer) {
  offer.addressing = Addressing::kNative;
  if (info.src_addr == nullptr) return;
  if (info.addr_format == FI_SOCKADDR_IN || info.addr_format == FI_SOCKADDR_IN6)
    offer.address = IpAddress::of(*static_cast<const sockaddr*>(info.src_addr));
  if (info.addr_format == FI_SOCKADDR_IN) {
    const in_addr& address = static_cast<const sockaddr_in*>(info.src_addr)->sin_addr;
    offer.addressing = Addressing::kIpv4;
    offer.loopback = ntohl(address.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  } else if (info.addr_format == FI_SOCKADDR_IN6) {
    const in6_addr& address = static_cast<const sockaddr_in6*>(info.src_addr)->sin6_addr;
    offer.addressing = IN6_IS_ADDR_LINKLOCAL(&address) ? Addressing::kLinkLocal : Addressing::kIpv6;
    offer.loopback = IN6_IS_ADDR_LOOPBACK(&address);
  }
}

Offer describe(const fi_info& info, Catalogue::Extras extras) {
  Offer offer{.provider = info.fabric_attr->prov_name, .nic = nic_of(info)};
  read_address(info, offer);
  // Without a NIC to do it, a provider reaches GPU memory by CUDA calls, which a proxy cannot make.
  offer.gpu_memory = extras.gpu_memory &&
                     (offer.rdma() || (offer.family() == Family::kOther && info.nic != nullptr));
  offer.ordered = extras.ordered;
  if (info.nic != nullptr && info.nic->link_attr != nullptr) offer.mtu = info.nic->link_attr->mtu;
  return offer;
}

}  // namespace

Catalogue::Catalogue(const Library& library, Extras wanted) {
  if (wanted.gpu_memory && wanted.ordered) add(library, wanted);
  if (wanted.gpu_memory) add(library, {.gpu_memory = true, .ordered = false});
  if (wanted.ordered) add(library, {.gpu_memory = false, .ordered = true});
  add(library, {});
}

void Catalogue::add(const Library& library, Extras extras) {
  const List hints(library.dupinfo(nullptr), library.freeinfo);
  if (!hints) throw std::bad_alloc();
  fill_hints(*hints, extras);

  // Providers set themselves up in their first query, and ranks may be threads.
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  fi_info* first = nullptr;
  const int status = library.getinfo(std::min(library.version, kNewestInterface), nullptr, nullptr,
                                     0, hints.get(), &first);
  if (status == -FI_ENODATA) return;
  library.require(status, "list its providers", "set FI_LOG_LEVEL=warn to see why");
  lists_.emplace_back(first, library.freeinfo);

  for (fi_info* info = first; info != nullptr; info = info->next) {
    if (!usable(*info)) continue;
    Offer offer = describe(*info, extras);
    if (offer.gpu_memory != extras.gpu_memory) continue;
    offers_.push_back(std::move(offer));
    infos_.push_back(info);
  }
}

}  // namespace shuttle::transport::libfabric
