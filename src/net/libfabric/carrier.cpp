#include "net/libfabric/carrier.hpp"

#include <rdma/fi_rma.h>

#include <algorithm>
#include <functional>
#include <iterator>
#include <string_view>
#include <utility>

namespace shuttle::transport::libfabric {
namespace {

constexpr int kLongestBatch = 16;

/// Each peer gets a share of the send queue, so that one that has stopped cannot fill it.
std::size_t window_of(const fi_info& info, std::size_t peers) {
  return std::clamp<std::size_t>(info.tx_attr->size / std::max<std::size_t>(peers, 2), 16, 512);
}

/// Where each peer has a connection of its own, a write to the next peer need not flush the last's.
/// efa has one send queue, but up to libfabric 2.6 a write with FI_MORE that it has had to queue
/// can miss its doorbell.
bool takes_batches(const fi_info& info) {
  const std::string_view provider = info.fabric_attr->prov_name;
  return provider != "tcp" && provider != "efa" && !provider.ends_with("ofi_rxm");
}

/// fi_cq(3), "Target completion semantics": where the endpoint guarantees message ordering between
/// two transfers, the second's completion at the target says that the first's data is available.
/// fi_endpoint(3) wants that ordering on both sides, and lets a provider limit the size of the
/// writes whose data it orders. efa keeps only sends in order (fi_efa(7)).
///
/// For GPU memory fi_cq(3) adds two conditions. Both writes must go to one memory domain, as the
/// RDMA buffer and its sink do. And the target must flush, as the proxy does before any signal.
bool orders_writes(const fi_info& info) {
  const auto longest = std::min<std::size_t>(info.ep_attr->max_msg_size, protocol::kMaxPutBytes);
  const std::uint64_t order = info.tx_attr->msg_order & info.rx_attr->msg_order;
  return (order & (FI_ORDER_WAW | FI_ORDER_RMA_WAW)) != 0 &&
         info.ep_attr->max_order_waw_size >= longest;
}

std::size_t receives_for(const fi_info& info) {
  return ((info.mode | info.rx_attr->mode) & FI_RX_CQ_DATA) != 0 ? info.rx_attr->size : 0;
}

template <typename Item>
std::vector<Item*> addresses_of(std::vector<Item>& items) {
  std::vector<Item*> addresses;
  addresses.reserve(items.size());
  for (Item& item : items) addresses.push_back(&item);
  return addresses;
}

/// An error's context may be null, or one of the provider's own.
template <typename Item>
Item* among(std::vector<Item>& items, void* context) {
  const std::less<const void*> before;  // NOLINT(modernize-use-transparent-functors)
  const bool inside =
      !before(context, items.data()) && before(context, items.data() + items.size());
  return inside ? static_cast<Item*>(context) : nullptr;
}

}  // namespace

RmaCarrier::RmaCarrier(const Library& library, fi_info& info, const Plan& plan)
    : library_(library),
      plan_(plan),
      window_(window_of(info, plan.peers.size())),
      batches_(takes_batches(info)),
      ordered_(orders_writes(info)),
      requests_(window_ * plan.peers.size()),
      free_requests_(addresses_of(requests_)),
      receives_(receives_for(info)),
      spent_receives_(addresses_of(receives_)),
      // Room for this rank's own writes, and for as many signals from peers.
      endpoint_(library, info,
                {plan.rdma_buffer, plan.gpu, plan.peers.size(), 2 * requests_.size()}) {
  post_receives();
}

void RmaCarrier::meet(std::span<const Contact> contacts) {
  peers_.resize(contacts.size());
  for (const int peer : plan_.peers) {
    const Contact& contact = contacts[peer];
    peers_[peer] = {endpoint_.add_peer(contact), contact.key, contact.start, window_};
  }
}

bool RmaCarrier::start(const protocol::Put& put, std::uint64_t id, bool more) {
  // A batch leaves room in the window, and is far shorter than the send queue. So there is
  // always room, or soon will be, for the write that ends it.
  more = more && batches_ && batched_ + 1 < kLongestBatch && peers_[put.peer].room > 1;
  if (post(put, id, more)) return true;
  end_batch();
  return false;
}

bool RmaCarrier::post(protocol::Put put, std::optional<std::uint64_t> id, bool more) {
  Peer& peer = peers_[put.peer];
  if (peer.room == 0) return false;
  if (put.bytes == 0) {
    put.bytes = kSinkBytes / 2;
    put.from = static_cast<std::int64_t>(plan_.sink);
    put.to = put.from + put.bytes;
  }
  Request& request = *free_requests_.back();
  request.peer = put.peer;
  request.id = id;

  const iovec source{plan_.rdma_buffer.data() + put.from, static_cast<std::size_t>(put.bytes)};
  const fi_rma_iov target{peer.start + put.to, source.iov_len, peer.key};
  void* descriptor = endpoint_.rdma_buffer_descriptor();
  const fi_msg_rma message{&source, &descriptor, 1,        peer.address,
                           &target, 1,           &request, put.signal_op.bits};
  const std::uint64_t flags = FI_COMPLETION | FI_DELIVERY_COMPLETE | (more ? FI_MORE : 0) |
                              (put.signal_op.empty() ? 0 : FI_REMOTE_CQ_DATA);
  const ssize_t status = fi_writemsg(endpoint_.get(), &message, flags);
  if (status != 0) {
    refused_ = true;
    if (status != -FI_EAGAIN) {
      losses_.push_back({put.peer, library_.strerror(static_cast<int>(-status))});
      if (!id) batched_ = 0;  // Nothing will end that batch.
    }
    return false;
  }
  free_requests_.pop_back();
  --peer.room;
  batched_ = more ? batched_ + 1 : 0;
  batch_peer_ = put.peer;
  return true;
}

/// FI_MORE promised a write that did not come. An empty one stands in for it.
void RmaCarrier::end_batch() {
  if (batched_ > 0) post({batch_peer_, 0, 0, 0, {}}, std::nullopt, false);
}

void RmaCarrier::post_receives() {
  while (!spent_receives_.empty() && fi_recv(endpoint_.get(), nullptr, 0, nullptr, FI_ADDR_UNSPEC,
                                             spent_receives_.back()) == 0) {
    spent_receives_.pop_back();
  }
}

void RmaCarrier::progress(Events& events) {
  // A provider may replace a broken connection, and refuses writes meanwhile. The old one's errors
  // must all be reported by then, or a signal on the new one would vouch for writes that were lost.
  const bool to_the_end = std::exchange(refused_, false) && ordered_;
  for (bool more = true; more;) more = read_completions(events) && to_the_end;
  post_receives();
  end_batch();
  std::ranges::move(losses_, std::back_inserter(events.losses));
  losses_.clear();
}

bool RmaCarrier::read_completions(Events& events) {
  std::array<fi_cq_data_entry, 128> entries;
  const ssize_t count = fi_cq_read(endpoint_.completions(), entries.data(), entries.size());
  for (ssize_t i = 0; i < count; ++i) complete(entries[i], events);
  if (count == -FI_EAVAIL) return read_error();
  if (count < 0 && count != -FI_EAGAIN && count != -FI_EINTR && !broken_) {
    broken_ = true;
    const std::string reason = concat("this rank's completion queue failed: ",
                                      library_.strerror(static_cast<int>(-count)));
    for (const int peer : plan_.peers) losses_.push_back({peer, reason});
  }
  return count > 0;
}

void RmaCarrier::complete(const fi_cq_data_entry& entry, Events& events) {
  if (const Request* request = release(entry.op_context)) {
    if (request->id) events.delivered.push_back(*request->id);
  } else if ((entry.flags & FI_REMOTE_CQ_DATA) != 0) {
    events.signal_ops.push_back({static_cast<std::uint32_t>(entry.data)});
  }
}

bool RmaCarrier::read_error() {
  Extended<fi_cq_err_entry> entry;
  if (fi_cq_readerr(endpoint_.completions(), &entry.known, 0) != 1) return false;
  // An error in what comes in names no peer; the sender hears of it, or a deadline passes.
  if (const Request* request = release(entry.known.op_context)) {
    losses_.push_back({request->peer, library_.strerror(entry.known.err)});
  }
  return true;
}

const RmaCarrier::Request* RmaCarrier::release(void* context) {
  if (fi_context2* receive = among(receives_, context)) spent_receives_.push_back(receive);
  Request* request = among(requests_, context);
  if (request != nullptr) {
    ++peers_[request->peer].room;
    free_requests_.push_back(request);
  }
  return request;
}

}  // namespace shuttle::transport::libfabric
