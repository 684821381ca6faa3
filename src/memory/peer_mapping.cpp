#include "memory/peer_mapping.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "bootstrap/fd_exchange.hpp"
#include "common/environment.hpp"
#include "common/host_id.hpp"
#include "memory/gpu_share.hpp"

namespace shuttle::transport {
namespace {

struct Hello {
  HostId host;
  std::array<std::uint64_t, 2> process;
  DeviceId device;
  std::uint64_t nonce;
  double mps_percent;  // The share of its GPU to which MPS holds the process.
  bool fabric;

  [[nodiscard]] bool valid() const { return are_flags(fabric); }
};

struct Offer {
  std::size_t segment_bytes;
  std::size_t heap_bytes;
  FabricHandle segment;
  FabricHandle heap;
  FdExchange::Address address;
};

/// Whether a rank could reach all of its peers' memory, and if not, why.
struct Reach {
  static constexpr std::uint64_t kRefused = 0x4e'4f'50'45'45'52'53'21;  // No stray bit makes it.

  std::uint64_t verdict;
  std::array<char, 400> reason;

  [[nodiscard]] bool valid() const {
    return verdict == 0 || (verdict == kRefused && reason.back() == '\0');
  }
};

template <typename T>
struct SegmentAndHeap {
  T segment;
  T heap;
};

Hello introduce(const MemorySystem& memory, bool allow_fabric) {
  static const std::uint64_t kImage = random_word();  // With the pid, it also tells forks apart.
  return {HostId::here(),
          {kImage, static_cast<std::uint64_t>(::getpid())},
          memory.device(),
          random_word(),
          plain_number(variable("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE").value_or("")).value_or(100),
          allow_fabric && memory.has_fabric()};
}

/// Ranks that are threads of one process use one mapping. Each registers its regions here while
/// the others look them up.
class Registration {
 public:
  Registration(std::uint64_t key, const SegmentAndHeap<Region>& regions) : key_(key) {
    const std::scoped_lock lock(mutex_);
    entries_[key] = regions;
  }
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;
  ~Registration() {
    const std::scoped_lock lock(mutex_);
    entries_.erase(key_);
  }

  static SegmentAndHeap<Region> find(std::uint64_t key) {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(key);
    if (found != entries_.end()) return found->second;
    throw Failure("its memory is not in this process", "check the all-gather");
  }

 private:
  static inline std::mutex mutex_;
  static inline std::map<std::uint64_t, SegmentAndHeap<Region>> entries_;
  std::uint64_t key_;
};

class Connector {
 public:
  Connector(const Bootstrap& bootstrap, MemorySystem& memory, const PeerMappingRequest& request)
      : bootstrap_(bootstrap),
        memory_(memory),
        request_(request),
        size_(request.together),
        me_(bootstrap.rank() % size_),
        first_(bootstrap.rank() - me_) {
    mapping_.segments.resize(size_);
    mapping_.heaps.resize(size_);
    attached_.resize(size_);
    attached_[me_] = true;
  }

  PeerMapping run() {
    const auto all = bootstrap_.gather([&] { return introduce(memory_, request_.allow_fabric); });
    hellos_ = of_members(all);
    choose_sharing(all);
    offers_ = of_members(bootstrap_.gather([&] { return create_regions(); }));
    // Also the barrier that keeps every rank's registration and socket until all have mapped.
    const auto reaches = bootstrap_.gather([&] { return map_peers(), reach_; });
    for (int rank = 0; rank < bootstrap_.ranks(); ++rank) {
      if (reaches[rank].verdict != 0) throw NoPeerAccess(rank, reaches[rank].reason.data());
    }

    // Handle ids count up from the identity, and must never be 0.
    mapping_.identity = all[0].nonce >> 2U;
    mapping_.ranks_on_same_sms = ranks_on_same_sms(all, hellos_[me_]);
    return std::move(mapping_);
  }

 private:
  [[nodiscard]] bool has_segments() const { return request_.segment_bytes > 0; }

  template <typename T>
  [[nodiscard]] std::vector<T> of_members(const std::vector<T>& all) const {
    return {all.begin() + first_, all.begin() + first_ + size_};
  }

  /// Every rank checks every block of ranks, so that all fail alike.
  void choose_sharing(const std::vector<Hello>& all) {
    // A GPU cannot use the mapping of a CPU rank, which is not pinned.
    const auto on_cpu = [](const Hello& hello) { return hello.device == DeviceId{}; };
    const auto like_first = [&](const Hello& hello) {
      return hello.process == hellos_[0].process && on_cpu(hello) == on_cpu(hellos_[0]);
    };
    one_process_ = std::ranges::all_of(hellos_, like_first);
    sharing_ = std::ranges::all_of(all, &Hello::fabric) ? Sharing::kFabric : Sharing::kDescriptor;
    for (int rank = 0; rank < bootstrap_.ranks() && sharing_ != Sharing::kFabric; ++rank) {
      const int first = rank - rank % size_;
      if (all[rank].host == all[first].host) continue;
      throw StartupFailure(rank, concat("it must share memory with rank ", first,
                                        ", which is on another host; keep each node on one host "
                                        "(SHUTTLE_RANKS_PER_NODE), or in one multi-node NVLink "
                                        "domain with allow_mnnvl left on"));
    }
  }

  Offer create_regions() {
    Region& segment = mapping_.segments[me_];
    Region& heap = mapping_.heaps[me_];
    if (has_segments()) {
      segment =
          memory_.create(request_.segment_bytes, request_.cleared_bytes, sharing_, own_.segment);
    }
    if (request_.heap_bytes > 0) heap = memory_.create(request_.heap_bytes, 0, sharing_, own_.heap);
    Offer offer{segment.bytes, heap.bytes, own_.segment.fabric, own_.heap.fabric, {}};
    if (one_process_) {
      registration_.emplace(hellos_[me_].nonce, SegmentAndHeap<Region>{segment, heap});
    } else if (sharing_ == Sharing::kDescriptor) {
      offer.address = fd_exchange_.emplace().address();
    }
    return offer;
  }

  void map_peers() {
    if (fd_exchange_) return trade_descriptors(*fd_exchange_);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == me_) continue;
      if (one_process_) {
        borrow(peer);
      } else {
        attach(peer, {{{}, offers_[peer].segment}, {{}, offers_[peer].heap}});
      }
    }
  }

  /// Sends and receives in turn, because the kernel limits the descriptors in flight per user. An
  /// error waits until the end, so that the peers still get their descriptors and reach the next
  /// all-gather.
  void trade_descriptors(FdExchange& fd_exchange) {
    const auto deadline = std::chrono::steady_clock::now() +
                          std::min<std::chrono::nanoseconds>(request_.timeout, kExchangeTimeout) +
                          kExchangeGrace;
    std::vector<int> descriptors;
    if (has_segments()) descriptors.push_back(own_.segment.descriptor.get());
    if (own_.heap.descriptor) descriptors.push_back(own_.heap.descriptor.get());

    std::exception_ptr first_error;
    const auto attempt = [&](auto action) {
      try {
        action();
      } catch (const Failure&) {
        if (!first_error) first_error = std::current_exception();
      }
    };
    for (int step = 1; step < size_; ++step) {
      const int peer = (me_ + step) % size_;
      attempt(
          [&] { about(peer, [&] { FdExchange::send(offers_[peer].address, me_, descriptors); }); });
      if (!first_error) attempt([&] { unpack(fd_exchange.receive(deadline)); });
    }
    if (first_error) std::rethrow_exception(first_error);
  }

  void unpack(FdExchange::Received received) {
    if (received.rank < 0 || received.rank >= size_) {
      const auto missing = std::find(attached_.begin(), attached_.end(), false);
      throw Failure(
          concat("rank ", first_ + (missing - attached_.begin()), " did not send its memory"),
          "check that it is alive");
    }
    if (!has_segments()) received.descriptors.emplace(received.descriptors.begin());
    if (received.descriptors.size() != (offers_[received.rank].heap_bytes > 0 ? 2U : 1U)) {
      throw Failure(
          concat("the file descriptors of rank ", first_ + received.rank, " were dropped"),
          "raise the limit on open files (ulimit -n)");
    }
    received.descriptors.resize(2);
    attach(received.rank,
           {{std::move(received.descriptors[0])}, {std::move(received.descriptors[1])}});
  }

  void attach(int peer, const SegmentAndHeap<Grant>& grants) {
    about(peer, [&] {
      const Offer& offer = offers_[peer];
      expect_whole_segment(offer.segment_bytes);
      attached_[peer] = true;
      if (has_segments())
        mapping_.segments[peer] = memory_.attach(grants.segment, offer.segment_bytes, sharing_);
      if (offer.heap_bytes == 0) return;
      mapping_.heaps[peer] = memory_.attach(grants.heap, offer.heap_bytes, sharing_);
    });
  }

  void borrow(int peer) {
    about(peer, [&] {
      const auto [segment, heap] = Registration::find(hellos_[peer].nonce);
      mapping_.segments[peer] = segment;
      mapping_.heaps[peer] = heap;
      expect_whole_segment(mapping_.segments[peer].bytes);
      if (hellos_[peer].device == hellos_[me_].device) return;
      if (has_segments()) memory_.borrow(mapping_.segments[peer]);
      if (mapping_.heaps[peer].bytes > 0) memory_.borrow(mapping_.heaps[peer]);
    });
  }

  /// A rank lays out its peers' segments as it does its own.
  void expect_whole_segment(std::size_t bytes) const {
    if (bytes >= request_.segment_bytes) return;
    throw Failure(
        concat("it offers ", bytes, " bytes, and ", request_.segment_bytes, " are needed"),
        "give every rank the same options, and check the all-gather");
  }

  /// Names the peer in whatever `action` throws. Memory that is out of reach is only noted.
  template <typename Action>
  void about(int peer, Action action) {
    const auto named = [&](const Failure& failure) {
      return failure.within(concat("sharing memory with rank ", first_ + peer));
    };
    try {
      action();
    } catch (const Unreachable& failure) {
      if (std::exchange(reach_.verdict, Reach::kRefused) != 0) return;
      std::string(named(failure).what()).copy(reach_.reason.data(), reach_.reason.size() - 1);
    } catch (const Failure& failure) {
      throw named(failure);
    }
  }

  // Every rank has just left the same all-gather, so descriptors are never long in coming.
  static constexpr std::chrono::seconds kExchangeTimeout{50};
  static constexpr std::chrono::seconds kExchangeGrace{10};

  const Bootstrap& bootstrap_;
  MemorySystem& memory_;
  const PeerMappingRequest& request_;
  int size_;
  int me_;  // Like every peer here, it is counted from the first rank of its block.
  int first_;
  std::vector<Hello> hellos_;
  std::vector<Offer> offers_;
  std::vector<bool> attached_;
  Sharing sharing_ = Sharing::kDescriptor;
  bool one_process_ = false;
  Reach reach_{};
  SegmentAndHeap<Grant> own_;
  std::optional<Registration> registration_;
  std::optional<FdExchange> fd_exchange_;
  PeerMapping mapping_;
};

}  // namespace

PeerMapping connect(const Bootstrap& bootstrap, MemorySystem& memory,
                    const PeerMappingRequest& request) {
  return Connector(bootstrap, memory, request).run();
}

}  // namespace shuttle::transport
