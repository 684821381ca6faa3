#include "bootstrap/fd_exchange.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "common/failure.hpp"

namespace shuttle::transport {
namespace {

constexpr const char* kSameNamespace =
    "run all ranks of a node as one user and in one network namespace";

struct Label {
  std::uint64_t password;
  std::int64_t rank;
};

/// A message of one label and some descriptors.
class FdMessage {
 public:
  FdMessage() {
    message_.msg_iov = &body_;
    message_.msg_iovlen = 1;
    message_.msg_control = rights_.data();
    message_.msg_controllen = rights_.size();
  }
  FdMessage(const FdMessage&) = delete;
  FdMessage& operator=(const FdMessage&) = delete;

  Label& label() { return label_; }
  msghdr* message() { return &message_; }

  void attach(std::span<const int> descriptors) {
    message_.msg_controllen = CMSG_SPACE(descriptors.size_bytes());
    auto* header = reinterpret_cast<cmsghdr*>(rights_.data());
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(descriptors.size_bytes());
    std::memcpy(CMSG_DATA(header), descriptors.data(), descriptors.size_bytes());
  }

  std::vector<FileDescriptor> take_attached() {
    std::vector<FileDescriptor> descriptors;
    cmsghdr* header = CMSG_FIRSTHDR(&message_);
    if (header == nullptr || header->cmsg_type != SCM_RIGHTS) return descriptors;
    for (std::size_t at = 0; CMSG_LEN(at + sizeof(int)) <= header->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(header) + at, sizeof(fd));
      descriptors.emplace_back(fd);
    }
    return descriptors;
  }

 private:
  Label label_{};
  iovec body_{&label_, sizeof(label_)};
  alignas(
      cmsghdr) std::array<char, CMSG_SPACE(FdExchange::kMaxDescriptors * sizeof(int))> rights_{};
  msghdr message_{};
};

sockaddr_un socket_address(std::uint64_t name) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const std::string text = concat("shuttle-", name);
  std::ranges::copy(text, &address.sun_path[1]);  // A leading zero makes the name abstract.
  return address;
}

FileDescriptor open_socket() {
  FileDescriptor socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket) throw Failure::from_errno("open a Unix socket", "allow Unix sockets");
  return socket;
}

bool same_user(const FileDescriptor& connection) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return ::getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == ::geteuid();
}

}  // namespace

std::uint64_t random_word() {
  std::random_device source;
  return std::uint64_t{source()} << 32U | source();
}

FdExchange::FdExchange() : address_{random_word(), random_word()}, listener_(open_socket()) {
  const sockaddr_un name = socket_address(address_.name);
  if (::bind(listener_.get(), reinterpret_cast<const sockaddr*>(&name), sizeof(name)) != 0 ||
      ::listen(listener_.get(), SOMAXCONN) != 0) {
    throw Failure::from_errno("listen on a Unix socket", "allow Unix sockets");
  }
}

void FdExchange::send(const Address& to, int from_rank, std::span<const int> descriptors) {
  const FileDescriptor connection = open_socket();
  const sockaddr_un name = socket_address(to.name);
  if (::connect(connection.get(), reinterpret_cast<const sockaddr*>(&name), sizeof(name)) != 0) {
    throw Failure::from_errno("reach its Unix socket", kSameNamespace);
  }
  if (!same_user(connection)) throw Failure("it runs as another user", kSameNamespace);
  FdMessage fd_message;
  fd_message.label() = {to.password, from_rank};
  fd_message.attach(descriptors);
  if (::sendmsg(connection.get(), fd_message.message(), MSG_NOSIGNAL) < 0) {
    throw Failure::from_errno("send it a file descriptor", kSameNamespace);
  }
}

FdExchange::Received FdExchange::receive(Deadline deadline) {
  using std::chrono::milliseconds;
  while (true) {
    std::vector<pollfd> watched{{listener_.get(), POLLIN, 0}};
    for (const FileDescriptor& caller : callers_) watched.push_back({caller.get(), POLLIN, 0});
    const auto left = std::chrono::ceil<milliseconds>(deadline - std::chrono::steady_clock::now());
    if (left.count() <= 0) return {};
    const auto wait = static_cast<int>(std::min(left, milliseconds(1000)).count());
    if (::poll(watched.data(), watched.size(), wait) <= 0) continue;

    const auto ready = std::find_if(watched.begin() + 1, watched.end(),
                                    [](const pollfd& entry) { return entry.revents != 0; });
    if (ready == watched.end()) {
      FileDescriptor caller(
          ::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      if (!caller && errno == EMFILE) throw Failure::from_errno("accept a connection", "");
      if (caller && same_user(caller)) callers_.push_back(std::move(caller));
      continue;
    }

    FdMessage fd_message;
    const ssize_t got = ::recvmsg(ready->fd, fd_message.message(), MSG_CMSG_CLOEXEC);
    callers_.erase(callers_.begin() + (ready - watched.begin() - 1));
    if (got < 0) continue;
    Received received{static_cast<int>(fd_message.label().rank), fd_message.take_attached()};
    if (got == sizeof(Label) && fd_message.label().password == address_.password) return received;
  }
}

}  // namespace shuttle::transport
