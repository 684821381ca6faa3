// The heartbeat's sockets: finding a route to each host, asking, and answering.
#include "runtime/health/heartbeat.hpp"

#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <set>

#include "bootstrap/fd_exchange.hpp"
#include "common/host_id.hpp"

namespace shuttle::runtime {
namespace {

using namespace std::chrono_literals;
using transport::Bootstrap;
using transport::FileDescriptor;
using transport::HostId;
using transport::namespace_id;
using transport::random_word;
using Clock = std::chrono::steady_clock;

/// A forked child, such as a data loader's worker, must not keep its parent's sockets open.
struct OpenSockets {
  std::mutex mutex;
  std::set<FileDescriptor*> all;

  static OpenSockets& get() {
    static OpenSockets* const kSockets = [] {  // It is never freed: a fork can come at any time.
      ::pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); },
                       [] {
                         for (FileDescriptor* socket : get().all) *socket = FileDescriptor();
                         get().mutex.unlock();
                       });
      return new OpenSockets;
    }();
    return *kSockets;
  }
};

FileDescriptor udp_socket(int family) {
  FileDescriptor socket(::socket(family, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const int only = 0;
  if (family == AF_INET6)
    ::setsockopt(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, &only, sizeof(only));
  return socket;
}

struct SocketAddress : sockaddr_storage {
  sockaddr* generic() { return reinterpret_cast<sockaddr*>(this); }
  [[nodiscard]] socklen_t size() const {
    return ss_family == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
  }
  /// Both families have it at the same offset.
  in_port_t port() { return reinterpret_cast<sockaddr_in*>(this)->sin_port; }
};

}  // namespace

Heartbeat::Heartbeat(const Bootstrap& bootstrap) : rank_(bootstrap.rank()) {
  const auto ids = bootstrap.gather(HostId::here);
  for (const HostId& id : ids) {
    hosts_.push_back(static_cast<int>(std::ranges::find(ids, id) - ids.begin()));
    routes_[hosts_.back()] = id == ids[rank_] ? IpAddress::loopback() : IpAddress{};
  }
  contacts_ = bootstrap.gather([&] { return open_socket(/*loopback=*/!spans_hosts()); });
  find_routes();
  const std::scoped_lock lock(OpenSockets::get().mutex);
  OpenSockets::get().all.insert(&socket_);
}

Heartbeat::~Heartbeat() {
  for (int peer = 0; peer < std::ssize(contacts_); ++peer) {
    if (peer != rank_ && reaches(peer))
      send(socket_.get(), peer, routes_[hosts_[peer]], Kind::kClose);
  }
  const std::scoped_lock lock(OpenSockets::get().mutex);
  OpenSockets::get().all.erase(&socket_);
  socket_ = FileDescriptor();
}

/// Calls work without a heartbeat, so a host that forbids the socket is no error.
Heartbeat::Contact Heartbeat::open_socket(bool loopback) {
  Contact contact{{random_word(), random_word()}, 0, {}, ::getpid(), namespace_id("pid")};
  const auto bind_to = [&](int family, const IpAddress& own) {
    family_ = family;
    socket_ = udp_socket(family);
    SocketAddress address{own.for_socket(family, 0)};
    socklen_t size = address.size();
    if (::bind(socket_.get(), address.generic(), size) == 0 &&
        ::getsockname(socket_.get(), address.generic(), &size) == 0) {
      contact.port = address.port();
    }
  };
  if (loopback) {
    bind_to(AF_INET, IpAddress::loopback());
    return contact;
  }
  bind_to(AF_INET6, {});
  if (contact.port == 0) bind_to(AF_INET, {});  // The kernel may lack IPv6.
  const std::vector<IpAddress> addresses = transport::outward_addresses();
  std::copy_n(addresses.begin(), std::min(addresses.size(), contact.addresses.size()),
              contact.addresses.begin());
  return contact;
}

/// Tries each host's addresses one after another. ECONNREFUSED is believed only from an address
/// that has answered: a firewall refuses too, and so does this host for an address that both have,
/// such as a bridge's.
void Heartbeat::find_routes() {
  const auto lost = [](const auto& route) { return !route.second; };
  const auto end = Clock::now() + 3s;
  const auto local_rank = rank_ - hosts_[rank_];  // Spreads the questions over a host's ranks.
  for (int attempt = 0; std::ranges::any_of(routes_, lost) && Clock::now() < end; ++attempt) {
    for (const auto& [host, route] : routes_) {
      const bool has_twin =
          host + local_rank < std::ssize(hosts_) && hosts_[host + local_rank] == host;
      const int peer = has_twin ? host + local_rank : host;
      const auto& addresses = contacts_[peer].addresses;
      const auto count = std::ranges::find(addresses, IpAddress{}) - addresses.begin();
      if (!route && count > 0)
        send(socket_.get(), peer, addresses[attempt % count], Kind::kQuestion);
    }
    serve({}, 20ms);
  }
}

bool Heartbeat::reaches(int peer) const {
  return contacts_[rank_].port != 0 && contacts_[peer].port != 0 && routes_.at(hosts_[peer]);
}

/// A descriptor for a process is readable once that has ended, even if nobody has reaped it.
bool Heartbeat::has_exited(int peer) const {
  const Contact& contact = contacts_[peer];
  if (hosts_[peer] != hosts_[rank_] || contact.process_namespace == 0 ||
      contact.process_namespace != contacts_[rank_].process_namespace) {
    return false;
  }
  const FileDescriptor process(static_cast<int>(::syscall(SYS_pidfd_open, contact.process, 0)));
  if (!process) return errno == ESRCH;
  pollfd exit{process.get(), POLLIN, 0};
  return ::poll(&exit, 1, 0) > 0;
}

void Heartbeat::send(int socket, int peer, const IpAddress& address, Kind kind,
                     const Status& status) const {
  const Message message{contacts_[0].password, kind, static_cast<std::int16_t>(rank_),
                        static_cast<std::int16_t>(peer), status};
  SocketAddress to{address.for_socket(family_, contacts_[peer].port)};
  if (to.ss_family == AF_UNSPEC) return;
  // What cannot be sent is as good as lost on the way.
  std::ignore = ::sendto(socket, &message, sizeof(message), MSG_NOSIGNAL, to.generic(), to.size());
}

void Heartbeat::ask(int peer, bool probe) {
  constexpr std::size_t kMaxProbes = 16;
  if (!reaches(peer)) return;
  const IpAddress address = routes_[hosts_[peer]];
  if (probe && !probes_.contains(peer)) {
    if (probes_.size() == kMaxProbes) probes_.erase(std::next(probes_.begin(), peer % kMaxProbes));
    FileDescriptor socket = udp_socket(family_);  // Only a connected one gets ECONNREFUSED.
    SocketAddress to{address.for_socket(family_, contacts_[peer].port)};
    if (::connect(socket.get(), to.generic(), to.size()) == 0) probes_[peer] = std::move(socket);
  }
  const auto found = probes_.find(peer);
  send((found == probes_.end() ? socket_ : found->second).get(), peer, address, Kind::kQuestion);
}

void Heartbeat::wake() const { send(socket_.get(), rank_, IpAddress::loopback(), Kind::kWake); }

std::vector<Heartbeat::Reply> Heartbeat::serve(const Status& status,
                                               std::chrono::milliseconds duration) {
  std::vector<Reply> replies;
  const auto end = Clock::now() + duration;
  for (auto left = duration; left > 0ms;) {
    pollfd watched{socket_.get(), POLLIN, 0};
    if (::poll(&watched, 1, static_cast<int>(left.count())) > 0 && !receive(status, replies)) break;
    left = std::chrono::ceil<std::chrono::milliseconds>(end - Clock::now());
  }
  std::erase_if(probes_, [&](const auto& probe) {
    int error = 0;
    socklen_t size = sizeof(error);
    ::getsockopt(probe.second.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    const bool ended = error == ECONNREFUSED || has_exited(probe.first);
    if (ended) replies.push_back({probe.first, std::nullopt});
    return ended;
  });
  return replies;
}

bool Heartbeat::receive(const Status& status, std::vector<Reply>& replies) {
  constexpr int kMaxAtOnce = 256;  // A flood must not keep the caller from its other duties.
  for (int i = 0; i < kMaxAtOnce; ++i) {
    Message message{};
    SocketAddress source{};
    socklen_t size = sizeof(source);
    const ssize_t got =
        ::recvfrom(socket_.get(), &message, sizeof(message), MSG_TRUNC, source.generic(), &size);
    if (got < 0) break;
    if (got != sizeof(message) || message.password != contacts_[0].password ||
        message.to != rank_ || message.from < 0 || message.from >= std::ssize(contacts_)) {
      continue;
    }
    const IpAddress address = IpAddress::of(*source.generic());
    if (message.kind == Kind::kWake) return false;
    if (message.kind == Kind::kQuestion) {
      send(socket_.get(), message.from, address, Kind::kAnswer, status);
      continue;
    }
    IpAddress& route = routes_[hosts_[message.from]];
    if (!route && std::ranges::count(contacts_[message.from].addresses, address) > 0)
      route = address;
    probes_.erase(message.from);
    replies.push_back({message.from, message.kind == Kind::kClose ? std::nullopt
                                                                  : std::optional(message.status)});
  }
  return true;
}

}  // namespace shuttle::runtime
