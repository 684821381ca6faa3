// The heartbeat accepts only datagrams that are whole and have its password, and none of those
// makes the BlameTracker name a rank that does not exist.
#include "runtime/health/heartbeat.hpp"

#include <sys/socket.h>

#include <bit>
#include <cstring>
#include <memory>

#include "fuzz/clock.hpp"
#include "fuzz/targets.hpp"
#include "runtime/health/blame.hpp"
#include "runtime/health/messages.hpp"

namespace shuttle::test::fuzz {
namespace {

constexpr int kGroupRanks = 3;

/// The wire format, stated apart from the library's.
struct Datagram {
  enum Kind : std::uint8_t { kQuestion, kAnswer, kWake, kClose };

  std::array<std::uint64_t, 2> password;
  std::uint32_t kind;
  std::int16_t from;
  std::int16_t to;
  std::array<std::int32_t, 4> status;  // The third is the rank that the sender suspects.
};

/// Rank 0 of a group whose other ranks seem to have the same socket, and so never answer.
class LoneRank {
 public:
  LoneRank() : heartbeat(transport::Bootstrap(0, kGroupRanks, all_gather_)) {}

  void send(const Datagram& datagram, std::size_t bytes) const {
    std::array<std::byte, 2 * sizeof(Datagram)> padded{};
    std::memcpy(padded.data(), &datagram, sizeof(datagram));
    const sockaddr_in to{AF_INET, contact.port, {htonl(INADDR_LOOPBACK)}, {}};
    require(::sendto(socket_.get(), padded.data(), bytes, 0, reinterpret_cast<const sockaddr*>(&to),
                     sizeof(to)) >= 0,
            "cannot send a datagram");
  }

  struct {
    std::array<std::uint64_t, 2> password;
    in_port_t port;
  } contact{};  // The last record's body starts with it.

 private:
  transport::FileDescriptor socket_{::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
  transport::AllGather all_gather_ = [this](auto mine, auto all) {
    constexpr int kRankOffset = 8;
    constexpr int kBodyOffset = 16;
    for (std::int32_t rank = 0; rank < kGroupRanks; ++rank) {
      std::memcpy(&all[rank * mine.size()], mine.data(), mine.size());
      std::memcpy(&all[rank * mine.size() + kRankOffset], &rank, sizeof(rank));
    }
    std::memcpy(&contact, &mine[kBodyOffset], sizeof(contact));
  };

 public:
  runtime::Heartbeat heartbeat;  // Last, since its start-up uses the rest.
};

struct Sample {
  Datagram datagram;
  std::size_t bytes;
  bool is_reply;
};

Sample read_sample(Input& input, const LoneRank& lone) {
  const auto usually = [&](int value) { return input.below(8) == 7 ? input.word() : value; };
  Datagram datagram{lone.contact.password,
                    static_cast<std::uint32_t>(usually(Datagram::kAnswer)),
                    static_cast<std::int16_t>(usually(1 + input.below(2))),
                    static_cast<std::int16_t>(usually(0)),
                    {input.word(), input.word(), input.word(), input.word()}};
  if (input.flag()) datagram.status[3] = 1 << 16 | input.byte() << 8 | input.below(8);  // It waits.
  if (input.below(8) == 7) datagram.password[input.below(2)] ^= std::uint64_t{1} << input.below(64);
  const std::size_t bytes =
      input.below(8) == 7 ? input.below(2 * sizeof(Datagram)) : sizeof(Datagram);
  return {datagram, bytes,
          bytes == sizeof(Datagram) && datagram.password == lone.contact.password &&
              datagram.to == 0 && datagram.from >= 0 && datagram.from < kGroupRanks &&
              datagram.kind != Datagram::kQuestion && datagram.kind != Datagram::kWake};
}

void expect_reply(LoneRank& lone, const Sample& sample) {
  lone.send(sample.datagram, sample.bytes);

  const auto replies = lone.heartbeat.serve({}, runtime::BlameTracker::kTick);
  // A question from rank 0 is answered to rank 0.
  if (sample.datagram.kind == Datagram::kQuestion && sample.datagram.from == 0) return;
  require(replies.size() == (sample.is_reply ? 1 : 0), "a datagram was misjudged");
  std::optional status = std::bit_cast<runtime::Heartbeat::Status>(sample.datagram.status);
  if (sample.datagram.kind == Datagram::kClose) status.reset();
  require(
      replies.empty() || (replies[0].peer == sample.datagram.from && replies[0].status == status),
      "a reply is not what was sent");
}

}  // namespace

bool fuzz_heartbeat(Input input) {
  set_pace(Pace::kStill);
  LoneRank lone;
  const Sample first = read_sample(input, lone);
  expect_reply(lone, first);

  const auto host_status = std::make_unique<protocol::HostStatus>();
  protocol::GroupContext context;
  static_cast<protocol::RankTopology&>(context) = {0, kGroupRanks};
  context.host_status = host_status.get();
  context.masks = input.flag();
  runtime::BlameTracker blame_tracker(context, lone.heartbeat);
  std::array<bool, kGroupRanks> has_ended{};
  for (std::uint32_t tick = 1; tick <= 6; ++tick) {
    const protocol::WaitReport wait_report{tick, 1, protocol::Operation::kLowLatencyDispatch, {}};
    for (const int peer : {1, 2})
      host_status->wait_reports[peer].write(std::bit_cast<std::uint64_t>(wait_report));
    const Sample sample = read_sample(input, lone);
    lone.send(sample.datagram, sample.bytes);
    const auto said = std::bit_cast<protocol::Blame>(
        std::array{sample.datagram.status[2], sample.datagram.status[3]});
    if (sample.is_reply && said.peer_state == protocol::PeerState::kEnded &&
        said.culprit == sample.datagram.from) {
      has_ended[said.culprit] = true;
    }
    if (sample.is_reply && sample.datagram.kind == Datagram::kClose)
      has_ended[sample.datagram.from] = true;
    lone.heartbeat.wake();
    blame_tracker.tick();
    require(blame_tracker.waits().size() == 2, "the tracker lost a wait");
    for (const runtime::BlameTracker::Wait& wait : blame_tracker.waits()) {
      require(
          wait.blame.culprit >= 0 && wait.blame.culprit < kGroupRanks &&
              wait.blame.peer_state <= protocol::PeerState::kHeldUp &&
              (wait.blame.peer_state != protocol::PeerState::kEnded ||
               has_ended[wait.blame.culprit]),
          "a baseless blame: " + runtime::describe_wait(0, wait.peer, wait_report, wait.blame, 0));
    }
  }
  return !first.is_reply;
}

}  // namespace shuttle::test::fuzz
