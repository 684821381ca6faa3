// Opens a libfabric endpoint, and keeps a fixed number of writes in flight to each peer.
#include "plain_writer.hpp"

#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include <algorithm>
#include <array>
#include <stdexcept>

namespace shuttle::benchmark {
namespace {

void require(std::int64_t status, const std::string& call) {
  if (status < 0) throw std::runtime_error(call + ": " + fi_strerror(static_cast<int>(-status)));
}

/// Gives `owner` the object that `make` creates.
template <typename Owner, typename Make>
void create(Owner& owner, const char* call, Make make) {
  typename Owner::pointer object = nullptr;
  require(make(&object), call);
  owner.reset(object);
}

std::uint8_t filling(int rank) { return static_cast<std::uint8_t>(rank % 255 + 1); }

struct Contact {
  std::array<char, FI_NAME_MAX> name;
  std::uint64_t buffers;
  std::uint64_t key;
};

}  // namespace

PlainWriter::PlainWriter(RankThreads& group, int rank, const std::vector<int>& peers)
    : rank_(rank), buffers_(offset(group.ranks())) {
  std::fill_n(&buffers_[offset(rank)], offset(1), filling(rank));
  open();

  Contact mine{.name = {}, .buffers = 0, .key = fi_mr_key(region_.get())};
  if ((info_->domain_attr->mr_mode & FI_MR_VIRT_ADDR) != 0) {
    mine.buffers = reinterpret_cast<std::uint64_t>(buffers_.data());
  }
  std::size_t length = mine.name.size();
  require(fi_getname(&endpoint_->fid, mine.name.data(), &length), "fi_getname");
  const std::vector<Contact> contacts = group.gather(rank, mine);
  for (const int peer : peers) {
    const Contact& contact = contacts[peer];
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    require(fi_av_insert(addresses_.get(), contact.name.data(), 1, &address, 0, nullptr),
            "fi_av_insert");
    peers_.push_back({peer, address, contact.buffers + offset(rank), contact.key});
  }
}

void PlainWriter::open() {
  const Owned<fi_info> hints(fi_allocinfo());
  hints->caps = FI_RMA | FI_WRITE | FI_REMOTE_WRITE;
  hints->ep_attr->type = FI_EP_RDM;
  hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->cq_data_size = 4;
  create(info_, "fi_getinfo", [&](fi_info** out) {
    return fi_getinfo(FI_VERSION(1, 9), nullptr, nullptr, 0, hints.get(), out);
  });
  create(fabric_, "fi_fabric",
         [&](fid_fabric** out) { return fi_fabric(info_->fabric_attr, out, nullptr); });
  create(domain_, "fi_domain",
         [&](fid_domain** out) { return fi_domain(fabric_.get(), info_.get(), out, nullptr); });
  create(addresses_, "fi_av_open", [&](fid_av** out) {
    fi_av_attr attributes{};
    return fi_av_open(domain_.get(), &attributes, out, nullptr);
  });
  create(completions_, "fi_cq_open", [&](fid_cq** out) {
    fi_cq_attr attributes{};
    attributes.format = FI_CQ_FORMAT_DATA;
    return fi_cq_open(domain_.get(), &attributes, out, nullptr);
  });
  create(region_, "fi_mr_reg", [&](fid_mr** out) {
    return fi_mr_reg(domain_.get(), buffers_.data(), buffers_.size(), FI_WRITE | FI_REMOTE_WRITE, 0,
                     0, 0, out, nullptr);
  });
  create(endpoint_, "fi_endpoint",
         [&](fid_ep** out) { return fi_endpoint(domain_.get(), info_.get(), out, nullptr); });
  require(fi_ep_bind(endpoint_.get(), &addresses_->fid, 0), "fi_ep_bind");
  require(fi_ep_bind(endpoint_.get(), &completions_->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
  require(fi_enable(endpoint_.get()), "fi_enable");
}

void PlainWriter::write(int count) {
  for (Peer& peer : peers_) peer.started = peer.completed = 0;
  awaited_ += peers_.size();
  const auto deadline = Clock::now() + kTimeout;
  const auto unfinished = [&](const Peer& peer) { return peer.completed < count; };
  while (arrived_ < awaited_ || std::ranges::any_of(peers_, unfinished)) {
    for (Peer& peer : peers_) {
      while (peer.started < std::min(count, peer.completed + kInFlight) &&
             start(peer, peer.started + 1 == count)) {
        ++peer.started;
      }
    }
    poll();
    if (Clock::now() > deadline) throw std::runtime_error("the plain writes timed out");
  }
}

// Only the last write is announced: over tcp the others are then in place.
bool PlainWriter::start(Peer& peer, bool last) {
  const std::size_t slot = peer.started % kInFlight * kWriteBytes;
  const void* from = &buffers_[offset(rank_) + slot];
  const std::uint64_t to = peer.buffer + slot;
  const ssize_t status = last ? fi_writedata(endpoint_.get(), from, kWriteBytes, nullptr, 0,
                                             peer.address, to, peer.key, &peer)
                              : fi_write(endpoint_.get(), from, kWriteBytes, nullptr, peer.address,
                                         to, peer.key, &peer);
  if (status == -FI_EAGAIN) return false;
  require(status, "fi_write");
  return true;
}

void PlainWriter::poll() {
  std::array<fi_cq_data_entry, kInFlight> entries{};
  const ssize_t count = fi_cq_read(completions_.get(), entries.data(), entries.size());
  if (count == -FI_EAGAIN) return;
  require(count, "fi_cq_read");
  for (const fi_cq_data_entry& entry : std::span(entries).first(count)) {
    if ((entry.flags & FI_REMOTE_WRITE) != 0) {
      ++arrived_;
    } else {
      ++static_cast<Peer*>(entry.op_context)->completed;
    }
  }
}

void PlainWriter::verify(int count) const {
  for (const Peer& peer : peers_) {
    const std::span landed(&buffers_[offset(peer.rank)], std::min(count, kInFlight) * kWriteBytes);
    if (std::ranges::count(landed, filling(peer.rank)) != std::ssize(landed)) {
      throw std::runtime_error("a plain write did not land");
    }
  }
}

}  // namespace shuttle::benchmark
