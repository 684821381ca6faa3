#include "net/libfabric/carrier.hpp"

#include <rdma/fi_rma.h>

#include <algorithm>
#include <functional>
#include <iterator>
#include <string_view>

namespace shuttle::transport::libfabric {
namespace {

constexpr int kLongestBatch = 16;

/// Each peer gets a share of the send queue, so that one that has stopped cannot fill it.
std::size_t window_of(const fi_info& info, std::size_t peers) {
  return std::clamp<std::size_t>(info.tx_attr->size / std::max<std::size_t>(peers, 2), 16, 512);
}

/// Where each peer has a connection of its own, a write to the next peer need not flush the last's.
bool has_one_send_queue(const fi_info& info) {
  const std::string_view provider = info.fabric_attr->prov_name;
  return provider != "tcp" && !provider.ends_with("ofi_rxm");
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
      batches_(has_one_send_queue(info)),
      tickets_(window_ * plan.peers.size()),
      free_tickets_(addresses_of(tickets_)),
      receives_(receives_for(info)),
      spent_receives_(addresses_of(receives_)),
      // Room for this rank's own writes, and for as many chimes.
      endpoint_(library, info, {plan.dock, plan.gpu, plan.peers.size(), 2 * tickets_.size()}) {
  post_receives();
}

void RmaCarrier::meet(std::span<const Card> cards) {
  peers_.resize(cards.size());
  for (const int peer : plan_.peers) {
    const Card& card = cards[peer];
    peers_[peer] = {endpoint_.add_peer(card), card.key, card.start, window_};
  }
}

bool RmaCarrier::start(const protocol::Write& write, std::uint64_t id, bool more) {
  // A batch leaves a place in the window, and is far shorter than the send queue. So there is
  // always room, or soon will be, for the write that ends it.
  more = more && batches_ && batched_ + 1 < kLongestBatch && peers_[write.peer].room > 1;
  if (post(write, id, more)) return true;
  end_batch();
  return false;
}

bool RmaCarrier::post(protocol::Write write, std::optional<std::uint64_t> id, bool more) {
  Peer& peer = peers_[write.peer];
  if (peer.room == 0) return false;
  if (write.bytes == 0) {
    write.bytes = kSinkBytes / 2;
    write.from = static_cast<std::int64_t>(plan_.sink);
    write.to = write.from + write.bytes;
  }
  Ticket& ticket = *free_tickets_.back();
  ticket.peer = write.peer;
  ticket.id = id;

  const iovec source{plan_.dock.data() + write.from, static_cast<std::size_t>(write.bytes)};
  const fi_rma_iov target{peer.start + write.to, source.iov_len, peer.key};
  void* descriptor = endpoint_.dock_descriptor();
  const fi_msg_rma message{&source, &descriptor, 1,       peer.address,
                           &target, 1,           &ticket, write.chime.bits};
  const std::uint64_t flags = FI_COMPLETION | FI_DELIVERY_COMPLETE | (more ? FI_MORE : 0) |
                              (write.chime.silent() ? 0 : FI_REMOTE_CQ_DATA);
  const ssize_t status = fi_writemsg(endpoint_.get(), &message, flags);
  if (status != 0) {
    if (status != -FI_EAGAIN) {
      losses_.push_back({write.peer, library_.strerror(static_cast<int>(-status))});
      if (!id) batched_ = 0;  // Nothing will end that batch.
    }
    return false;
  }
  free_tickets_.pop_back();
  --peer.room;
  batched_ = more ? batched_ + 1 : 0;
  batch_peer_ = write.peer;
  return true;
}

/// FI_MORE promised a write that did not come. An empty one takes its place.
void RmaCarrier::end_batch() {
  if (batched_ > 0) post({batch_peer_, 0, 0, 0, {}}, std::nullopt, false);
}

void RmaCarrier::post_receives() {
  while (!spent_receives_.empty() && fi_recv(endpoint_.get(), nullptr, 0, nullptr, FI_ADDR_UNSPEC,
                                             spent_receives_.back()) == 0) {
    spent_receives_.pop_back();
  }
}

void RmaCarrier::progress(News& news) {
  std::array<fi_cq_data_entry, 128> entries;
  const ssize_t count = fi_cq_read(endpoint_.completions(), entries.data(), entries.size());
  for (ssize_t i = 0; i < count; ++i) complete(entries[i], news);
  if (count == -FI_EAVAIL) {
    read_error();
  } else if (count < 0 && count != -FI_EAGAIN && count != -FI_EINTR && !broken_) {
    broken_ = true;
    const std::string reason = concat("this rank's completion queue failed: ",
                                      library_.strerror(static_cast<int>(-count)));
    for (const int peer : plan_.peers) losses_.push_back({peer, reason});
  }
  post_receives();
  end_batch();
  std::ranges::move(losses_, std::back_inserter(news.losses));
  losses_.clear();
}

void RmaCarrier::complete(const fi_cq_data_entry& entry, News& news) {
  if (const Ticket* ticket = release(entry.op_context)) {
    if (ticket->id) news.delivered.push_back(*ticket->id);
  } else if ((entry.flags & FI_REMOTE_CQ_DATA) != 0) {
    news.chimes.push_back({static_cast<std::uint32_t>(entry.data)});
  }
}

void RmaCarrier::read_error() {
  Extended<fi_cq_err_entry> entry;
  if (fi_cq_readerr(endpoint_.completions(), &entry.known, 0) != 1) return;
  // An error in what comes in names no peer; the sender hears of it, or a deadline passes.
  if (const Ticket* ticket = release(entry.known.op_context)) {
    losses_.push_back({ticket->peer, library_.strerror(entry.known.err)});
  }
}

const RmaCarrier::Ticket* RmaCarrier::release(void* context) {
  if (fi_context2* receive = among(receives_, context)) spent_receives_.push_back(receive);
  Ticket* ticket = among(tickets_, context);
  if (ticket != nullptr) {
    ++peers_[ticket->peer].room;
    free_tickets_.push_back(ticket);
  }
  return ticket;
}

}  // namespace shuttle::transport::libfabric
