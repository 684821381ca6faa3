// Lets a rank's host ask another's for its status, out of band and whatever the state of its GPU,
// as NCCL's RAS does. Each rank has one UDP socket, on loopback if all share a host, and otherwise
// for both IPv4 and IPv6. Nothing is sent while no rank waits long.
//
// A socket closes with its process, and the kernel then refuses what is sent to it. That tells a
// rank that has ended from one that is stopped or cut off, which stays silent. Another socket may
// take the port, though. So a rank that closes also says so, and a process on the same host is
// looked for by its id.
#pragma once

#include <netinet/in.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "bootstrap/bootstrap.hpp"
#include "common/file_descriptor.hpp"
#include "net/ip.hpp"

namespace shuttle::runtime {

class Heartbeat {
 public:
  using Status = std::array<std::uint64_t, 2>;
  struct Reply {
    int peer;
    std::optional<Status> status;  // Nothing if it has ended.
  };

  /// Collective. Where it spans hosts, a peer may need `serve` before its own start-up can end.
  explicit Heartbeat(const transport::Bootstrap& bootstrap);
  Heartbeat(const Heartbeat&) = delete;
  Heartbeat& operator=(const Heartbeat&) = delete;
  ~Heartbeat();

  [[nodiscard]] bool spans_hosts() const { return routes_.size() > 1; }
  [[nodiscard]] bool reaches(int peer) const;

  /// Never waits. Only a `probe` can find that the peer has ended; it takes a further socket, which
  /// is kept until the peer replies or `end_probes`.
  void ask(int peer, bool probe);
  void end_probes() { probes_.clear(); }
  /// Answers questions with `status` for that long, or until `wake`, and returns what came back.
  std::vector<Reply> serve(const Status& status, std::chrono::milliseconds duration);
  /// Any thread may call it.
  void wake() const;

 private:
  using IpAddress = transport::IpAddress;
  using Password = std::array<std::uint64_t, 2>;
  struct Contact {
    Password password;  // That of rank 0 counts.
    in_port_t port;     // 0 if it has no socket.
    std::array<IpAddress, 24> addresses;
    pid_t process;
    std::uint64_t process_namespace;  // 0 if it is not known.
  };
  // NOLINTNEXTLINE(performance-enum-size): it leaves a message no padding.
  enum class Kind : std::uint32_t { kQuestion, kAnswer, kWake, kClose };
  struct Message {
    Password password;
    Kind kind;
    std::int16_t from;
    std::int16_t to;
    Status status;
  };

  Contact open_socket(bool loopback);
  void find_routes();
  [[nodiscard]] bool has_exited(int peer) const;
  void send(int socket, int peer, const IpAddress& address, Kind kind,
            const Status& status = {}) const;
  /// Handles what has come, and returns false if that included a `wake`.
  bool receive(const Status& status, std::vector<Reply>& replies);

  int rank_;
  int family_ = AF_INET;  // Of all its sockets. With AF_INET6 they reach IPv4 too.
  transport::FileDescriptor socket_;
  std::vector<Contact> contacts_;
  std::vector<int> hosts_;           // By rank: the first rank on its host.
  std::map<int, IpAddress> routes_;  // By host: an address that has answered, if any.
  std::map<int, transport::FileDescriptor> probes_;
};

}  // namespace shuttle::runtime
