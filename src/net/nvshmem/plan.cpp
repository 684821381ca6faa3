#include "net/nvshmem/plan.hpp"

#include <unistd.h>

#include <algorithm>
#include <map>
#include <set>

#include "bootstrap/fd_exchange.hpp"
#include "common/host_id.hpp"
#include "memory/cuda_driver.hpp"
#include "net/nics.hpp"
#include "net/nvshmem/environment.hpp"
#include "net/nvshmem/ip_family.hpp"
#include "net/nvshmem/library.hpp"
#include "net/nvshmem/mtu.hpp"

namespace shuttle::transport::nvshmem {
namespace {

constexpr const char* kNoEager = "turn eager delivery off";

struct Member {
  std::uint64_t host;
  std::uint64_t process;
  DeviceId device;
  std::size_t granule;
  std::size_t rdma_bytes;
  int signals;
  Nic::Kind link;  // kOther if it is not known.
  bool fabric;
  bool rdma;
  bool ipv6_gids;
  bool ipv6_host;

  [[nodiscard]] bool valid() const { return are_flags(fabric, rdma, ipv6_gids, ipv6_host); }
};

/// FNV-1a, which unlike std::hash is the same in every build.
std::uint64_t digest(const auto& bytes, std::uint64_t sum = 0xcbf29ce484222325) {
  for (const std::byte byte : std::as_bytes(std::span(bytes))) {
    sum = (sum ^ std::to_integer<std::uint64_t>(byte)) * 0x100000001b3;
  }
  return sum;
}

/// NVSHMEM also takes containers with different names for different hosts.
std::uint64_t this_host() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return digest(name, digest(std::array{HostId::here()}));
}

std::uint64_t this_process() {
  static const std::uint64_t kImage = random_word();  // With the pid, it also tells forks apart.
  return kImage + ::getpid();
}

void check_back_end(const PortRequest& request) {
  if (!request.gpu) throw refusal("NVSHMEM needs a GPU, and this rank runs on the CPU");
  if (request.host_staging) {
    throw refusal("NVSHMEM cannot stage through host memory",
                  "turn host staging off, and use GPUs that have peer access");
  }
  library();
  if (device_attribute(request.gpu->ordinal(),
                       CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) == 0) {
    throw refusal("NVSHMEM cannot register memory of a GPU that lacks GPUDirect RDMA");
  }
}

/// The NICs that this rank may end up on: one, unless the user's variables choose.
std::vector<Nic> candidate_nics(const PortRequest& request) {
  std::vector<Nic> nics = rdma_nics();
  std::erase_if(nics, [](const Nic& nic) { return !nic.uses_verbs(); });
  if (user_chooses_nic()) {
    if (request.nic.empty()) return nics;
    throw refusal(
        concat("the NIC ", request.nic, " is named, but NVSHMEM's own variables choose one too"),
        "unset either SHUTTLE_NIC, or NVSHMEM_HCA_LIST and its kin");
  }
  if (request.nic.empty()) {
    nics = fastest_nics(usable_nics(std::move(nics)));
    if (nics.empty()) return {};
    return {nearest_nic(nics, request.gpu->pci_address(), request.topology.local_rank())};
  }
  const auto named = std::ranges::find(nics, request.nic, &Nic::name);
  if (named == nics.end()) {
    throw refusal(concat(request.nic, " is not an active InfiniBand or RoCE NIC of this host"),
                  "name one that ibstat lists");
  }
  return {*named};
}

/// InfiniBand's GIDs look like IPv6 addresses too.
bool is_roce_over_ipv6(const Nic& nic) {
  return nic.kind == Nic::Kind::kRoce && gids_are_ipv6_only(nic.name);
}

void check_packets(const std::vector<Nic>& nics) {
  if (nics.empty()) {
    throw Failure(
        "eager delivery through NVSHMEM needs an InfiniBand or RoCE NIC, because its copies "
        "between GPUs land in any order",
        kNoEager);
  }
  for (const Nic& nic : nics) {
    const int mtu = active_mtu(nic.name);
    if (mtu == protocol::kPacketBytes) continue;
    throw Failure(concat("eager delivery needs an MTU of ", protocol::kPacketBytes, ", and ",
                         nic.name, " has ", mtu),
                  concat("raise it, or ", kNoEager));
  }
}

void blame(int rank, const Failure& failure) { throw StartupFailure(rank, failure.what()); }

void check_members(const std::vector<Member>& members, bool one_host) {
  std::map<std::uint64_t, int> first_in_process;
  for (int rank = 0; rank < std::ssize(members); ++rank) {
    const Member& member = members[rank];
    const int first = first_in_process.emplace(member.process, rank).first->second;
    if (first != rank) {
      blame(rank, refusal(concat("it shares a process with rank ", first,
                                 ", and NVSHMEM serves one rank in a process"),
                          "give each rank a process"));
    }
    if (!member.rdma && !one_host) {
      blame(rank,
            refusal("it has no usable InfiniBand or RoCE NIC, which NVSHMEM needs between hosts",
                    "check ibstat, /dev/infiniband and NCCL_IB_HCA"));
    }
    if (member.link != members[0].link &&
        std::max(member.link, members[0].link) < Nic::Kind::kOther) {
      blame(rank, refusal(concat("its NIC is ", kind_name(member.link), ", and rank 0's ",
                                 kind_name(members[0].link)),
                          "name NICs of one network in SHUTTLE_NIC or NCCL_IB_HCA"));
    }
    if (member.rdma_bytes != members[0].rdma_bytes || member.signals != members[0].signals) {
      blame(rank, Failure("it asks for another amount of network memory than rank 0",
                          "give every rank the same options"));
    }
    if (member.granule != members[0].granule) {
      blame(rank, refusal("its NVSHMEM_CUMEM_GRANULARITY is not rank 0's", "set the same on all"));
    }
  }
}

/// Of the ranks that run one NVSHMEM: every `stride`-th, from `first`.
void check_pes(const std::vector<Member>& members, int first, int stride) {
  std::map<std::uint64_t, int> on_host;
  for (int rank = first; rank < std::ssize(members); rank += stride) ++on_host[members[rank].host];
  for (int rank = first; rank < std::ssize(members); rank += stride) {
    if (on_host[members[rank].host] == on_host[members[first].host]) continue;
    blame(rank, refusal(concat("its host has another number of ranks than rank ", first,
                               "'s, which NVSHMEM does not allow"),
                        "start as many on every host"));
  }
}

void check_order(const PortRequest& request, const std::vector<Member>& members) {
  if (switched_on("NVSHMEM_DISABLE_P2P")) return;
  for (const int peer : request.peers()) {
    if (members[peer].host != members[request.topology.rank].host) continue;
    throw Failure(concat("eager delivery cannot reach rank ", peer,
                         " on this host, because NVSHMEM's copies between GPUs land in any order"),
                  concat("set NVSHMEM_DISABLE_P2P=1, or ", kNoEager));
  }
}

}  // namespace

Plan make_plan(const Bootstrap& bootstrap, const PortRequest& request) {
  const protocol::RankTopology& topology = request.topology;
  Plan plan{};
  plan.ranks = topology.ranks;
  plan.ranks_per_pe = topology.rails && !request.all_pairs ? topology.node_size : 1;
  plan.pe = topology.rank / plan.ranks_per_pe;
  plan.service_level = request.service_level;
  plan.in_order = request.in_order;

  const std::vector<Member> members = bootstrap.gather([&] {
    check_back_end(request);
    const std::vector<Nic> nics = candidate_nics(request);
    if (request.in_order) {
      check_packets(nics);
      request.gpu->expect_nic_writes_in_order();
    }
    plan.ordinal = request.gpu->ordinal();
    plan.granule = granule(plan.pes());
    plan.rdma = !nics.empty();
    if (plan.rdma && !user_chooses_nic()) plan.nic = nics[0].name;
    const MemorySystem& memory = request.gpu->registrable_memory();
    return Member{this_host(),
                  this_process(),
                  memory.device(),
                  plan.granule,
                  request.rdma_bytes,
                  request.signals,
                  nics.size() == 1 ? nics[0].kind : Nic::Kind::kOther,
                  request.allow_fabric && memory.has_fabric(),
                  plan.rdma,
                  plan.rdma && std::ranges::all_of(nics, is_roce_over_ipv6),
                  host_is_ipv6_only()};
  });
  plan.one_host = std::ranges::count(members, members[0].host, &Member::host) == plan.ranks;
  plan.fabric = std::ranges::all_of(members, &Member::fabric);
  plan.ipv6_gids = std::ranges::any_of(members, &Member::ipv6_gids);
  plan.ipv6_hosts = std::ranges::any_of(members, &Member::ipv6_host);
  std::set<DeviceId> devices;
  for (const Member& member : members) {
    if (!devices.insert(member.device).second) plan.shared_gpu = true;
    plan.group = digest(member.device, digest(std::array{plan.group, member.process}));
  }

  check_members(members, plan.one_host);
  for (int first = 0; first < plan.ranks_per_pe; ++first) {
    check_pes(members, first, plan.ranks_per_pe);
  }
  bootstrap.run([&] {
    check_variables(plan);
    if (request.in_order) check_order(request, members);
  });
  return plan;
}

}  // namespace shuttle::transport::nvshmem
