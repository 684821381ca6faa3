// A damaged record can name any address. The linker sends the library's socket calls here, so that
// it listens on loopback alone, and reaches no socket but those of this process.
#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>

namespace shuttle::test::fuzz {
namespace {

bool is_ours(const sockaddr* address, socklen_t size) {
  constexpr int kMaxDescriptors = 128;
  for (int descriptor = 0; descriptor < kMaxDescriptors; ++descriptor) {
    sockaddr_storage bound{};
    socklen_t bound_size = sizeof(bound);
    if (::getsockname(descriptor, reinterpret_cast<sockaddr*>(&bound), &bound_size) == 0 &&
        bound_size == size && std::memcmp(&bound, address, size) == 0) {
      return true;
    }
  }
  return false;
}

int refuse() {
  errno = ECONNREFUSED;
  return -1;
}

}  // namespace

decltype(::bind) real_bind asm("__real_bind");
decltype(::bind) wrap_bind asm("__wrap_bind");
int wrap_bind(int socket, const sockaddr* address, socklen_t size) noexcept {
  if (address->sa_family == AF_INET6) return refuse();  // The heartbeat then takes IPv4.
  if (address->sa_family != AF_INET) return real_bind(socket, address, size);
  const sockaddr_in loopback{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  return real_bind(socket, reinterpret_cast<const sockaddr*>(&loopback), sizeof(loopback));
}

decltype(::connect) real_connect asm("__real_connect");
decltype(::connect) wrap_connect asm("__wrap_connect");
int wrap_connect(int socket, const sockaddr* to, socklen_t size) {
  return is_ours(to, size) ? real_connect(socket, to, size) : refuse();
}

decltype(::sendto) real_sendto asm("__real_sendto");
decltype(::sendto) wrap_sendto asm("__wrap_sendto");
ssize_t wrap_sendto(int socket, const void* data, size_t bytes, int flags, const sockaddr* to,
                    socklen_t size) {
  return is_ours(to, size) ? real_sendto(socket, data, bytes, flags, to, size) : refuse();
}

}  // namespace shuttle::test::fuzz
