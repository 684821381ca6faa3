#include "net/libfabric/choice.hpp"

#include <algorithm>
#include <iterator>
#include <set>
#include <tuple>

#include "common/failure.hpp"
#include "protocol/state/net_command.hpp"

namespace shuttle::transport::libfabric {
namespace {

using Candidates = std::vector<const Offer*>;

template <typename Test>
Candidates those(const Candidates& candidates, Test test) {
  Candidates kept;
  std::ranges::copy_if(candidates, std::back_inserter(kept),
                       [&](const Offer* offer) { return test(*offer); });
  return kept;
}

/// Whether FI_PROVIDER asks for it. A list that starts with ^ only rules providers out.
bool asked_for(const Offer& offer, const Preferences& preferences) {
  if (preferences.providers.starts_with('^')) return false;
  std::string list = concat(',', preferences.providers, ',');
  std::ranges::replace(list, ';', ',');
  return list.find(concat(',', offer.core(), ',')) != std::string::npos;
}

std::set<std::string> nic_names(const Candidates& candidates) {
  std::set<std::string> names;
  for (const Offer* offer : candidates) names.insert(offer->nic);
  return names;
}

std::string list_nics(const Candidates& candidates) {
  constexpr std::size_t kLongest = 160;  // A bootstrap record must also hold the remedy.
  std::string list;
  for (const std::string& name : nic_names(candidates)) {
    if (list.size() > kLongest) return list + " and more";
    list += (list.empty() ? "" : ", ") + name;
  }
  return list.empty() ? "none" : list;
}

std::string under_settings(const Preferences& preferences) {
  std::string text;
  if (!preferences.providers.empty()) text += " FI_PROVIDER=" + preferences.providers;
  if (!preferences.tcp_interface.empty()) text += " FI_TCP_IFACE=" + preferences.tcp_interface;
  return text.empty() ? text : " with" + text;
}

Candidates on_nic(const Candidates& candidates, const std::string& name) {
  return those(candidates, [&](const Offer& offer) { return offer.nic == name; });
}

Candidates on_named_nic(const Candidates& candidates, const std::string& name, const char* variable,
                        const Preferences& preferences) {
  Candidates named = on_nic(candidates, name);
  if (!named.empty()) return named;
  throw Failure(concat("libfabric offers no NIC called ", name, under_settings(preferences),
                       " (it offers ", list_nics(candidates), ")"),
                concat("set ", variable, " to one that it offers, or bring ", name,
                       " up and give it an IP address"));
}

Nic find_nic(const Site& site, const std::string& name) {
  const auto found = std::ranges::find(site.nics, name, &Nic::name);
  return found != site.nics.end() ? *found : Nic{name, Nic::Kind::kOther, {}};
}

[[noreturn]] void refuse_filter(const NameFilter& filter, const Candidates& candidates) {
  throw Failure(concat(filter.setting(), " leaves none of the NICs that libfabric offers (",
                       list_nics(candidates), ")"),
                "correct it, or name a NIC in SHUTTLE_NIC");
}

/// Only EFA's are striped: any two of them reach each other, and they keep no order to lose.
std::vector<Nic> stripe_nics(std::vector<Nic> nics, const Site& site) {
  constexpr std::size_t kMaxStripes = 4;  // One proxy thread polls them all.
  std::erase_if(nics, [](const Nic& nic) { return nic.kind != Nic::Kind::kEfa; });
  if (nics.empty() || site.gpu.empty() || site.host_gpus.empty()) return {};
  nics = share_of_nics(nics, site.host_gpus, site.index_in_host, site.sysfs);
  if (nics.size() > kMaxStripes) nics.erase(nics.begin() + kMaxStripes, nics.end());
  return nics;
}

/// libfabric offers only NICs that it could open.
Candidates on_best_nics(const Candidates& candidates, const NameFilter& filter, const Site& site) {
  std::vector<Nic> nics;
  for (const std::string& name : nic_names(candidates)) {
    nics.push_back(find_nic(site, name));
    nics.back().opens = true;
  }
  nics = fastest_nics(usable_nics(std::move(nics), filter));
  if (nics.empty()) refuse_filter(filter, candidates);
  Candidates striped;
  for (const Nic& nic : stripe_nics(nics, site))
    std::ranges::copy(on_nic(candidates, nic.name), std::back_inserter(striped));
  if (!striped.empty()) return striped;
  return on_nic(candidates, nearest_nic(nics, site.gpu, site.local_rank, site.sysfs).name);
}

/// verbs connects through RDMA CM, which takes the GID of the address that it is bound to.
Candidates with_gid(const Candidates& candidates, const std::string& index, const Site& site) {
  if (index.empty()) return candidates;
  const IpAddress address = gid_address(find_nic(site, candidates[0]->nic), index, site.sysfs);
  const Candidates bound =
      those(candidates, [&](const Offer& offer) { return address && offer.address == address; });
  return bound.empty() ? candidates : bound;
}

Candidates on_interface(const Candidates& candidates, const Preferences& preferences,
                        const Site& site) {
  // The provider takes a name that it does not know as no name at all.
  if (!preferences.tcp_interface.empty()) {
    return on_named_nic(candidates, preferences.tcp_interface, "FI_TCP_IFACE", preferences);
  }
  Candidates loopback = those(candidates, [](const Offer& offer) { return offer.loopback; });
  if (site.one_host && !loopback.empty()) return loopback;
  const Candidates outward = those(candidates, [](const Offer& offer) { return !offer.loopback; });
  if (outward.empty()) {
    throw Failure("the group spans hosts or network namespaces, and this rank has only loopback",
                  "bring an interface up, and give it an IP address");
  }
  const Candidates admitted =
      those(outward, [&](const Offer& offer) { return preferences.interfaces.admits(offer.nic); });
  if (admitted.empty()) refuse_filter(preferences.interfaces, outward);
  // The others are often bridges to containers, which no other host can reach.
  const Candidates routed = on_nic(admitted, site.default_interface);
  return routed.empty() ? admitted : routed;
}

[[noreturn]] void refuse_tcp(const Nic& nic, const Preferences& preferences) {
  const char* needs = nic.kind == Nic::Kind::kEfa
                          ? "install a libfabric with the efa provider"
                          : "install a libfabric with the verbs provider and rdma-core, give the "
                            "NIC's interface an IP address";
  throw Failure(concat("this host has the RDMA NIC ", nic.name, ", which libfabric does not offer",
                       under_settings(preferences)),
                concat("check that its port is active, ", needs,
                       " and allow access to /dev/infiniband, or set FI_PROVIDER=tcp to "
                       "do without RDMA"));
}

/// The offers of the NIC that the rank is to use, or of several EFA NICs.
Candidates narrow(const Candidates& all, const Preferences& preferences, const Site& site) {
  if (!preferences.nic.empty())
    return on_named_nic(all, preferences.nic, "SHUTTLE_NIC", preferences);

  const Candidates rdma = those(all, [](const Offer& offer) { return offer.rdma(); });
  if (!rdma.empty()) return on_best_nics(rdma, preferences.rdma_nics, site);

  const Candidates tcp =
      those(all, [](const Offer& offer) { return offer.family() == Family::kTcp; });
  if (!tcp.empty() && (site.nics.empty() || asked_for(*tcp[0], preferences))) {
    return on_interface(tcp, preferences, site);
  }
  const Candidates other =
      those(all, [](const Offer& offer) { return offer.family() == Family::kOther; });
  if (!other.empty()) {
    const bool over_ip = other[0]->addressing != Addressing::kNative;
    return over_ip ? on_interface(other, preferences, site) : on_best_nics(other, {}, site);
  }
  if (!site.nics.empty()) refuse_tcp(site.nics[0], preferences);
  throw Failure(
      concat("libfabric has no provider of one-sided writes", under_settings(preferences)),
      "set FI_PROVIDER to verbs, efa or tcp, whichever `fi_info -t FI_EP_RDM` lists, or "
      "install a libfabric that has one of them");
}

/// Among equals, libfabric's own order holds.
const Offer& best_of(const Candidates& candidates) {
  return **std::ranges::min_element(candidates, {}, [](const Offer* offer) {
    return std::tuple(offer->family(), !offer->gpu_memory, !offer->ordered, offer->addressing);
  });
}

/// `first`, and the offers like it on the other NICs among the candidates.
Candidates stripes_of(const Offer& first, const Candidates& candidates) {
  Candidates stripes{&first};
  if (first.family() != Family::kEfa) return stripes;
  for (const Offer* offer : candidates) {
    const bool alike = offer->provider == first.provider && offer->gpu_memory == first.gpu_memory;
    if (alike && on_nic(stripes, offer->nic).empty()) stripes.push_back(offer);
  }
  return stripes;
}

void check_memory(const Offer& offer, const Preferences& preferences, const Site& site) {
  if (site.gpu.empty() || preferences.host_staging || offer.family() == Family::kTcp) return;
  const std::string staging = ", or set SHUTTLE_HOST_STAGING=1 to pass rows through host memory";
  if (!offer.gpu_memory && (offer.rdma() || !site.nics.empty())) {
    throw Failure(concat("libfabric's ", offer.provider, " takes no GPU memory on ", offer.nic),
                  "install a libfabric built with CUDA and load nvidia-peermem" + staging);
  }
  if (offer.family() == Family::kEfa && site.release < Release{1, 20}) {
    throw Failure("before libfabric 1.20, efa cannot register CUDA's virtual memory",
                  "install a later libfabric" + staging);
  }
}

void check_order(const Offer& offer, const Site& site) {
  const auto refuse = [](const std::string& reason, const std::string& remedy = "") {
    throw Failure("eager delivery needs each packet's bytes to land in order, but " + reason,
                  remedy + "turn it off (SHUTTLE_EAGER=0)");
  };
  switch (offer.family()) {
    case Family::kTcp:
      return refuse("tcp copies them from a socket in any order");
    case Family::kEfa:
      return refuse("EFA orders at most 128 bytes");
    case Family::kOther:
      return refuse(offer.provider + " does not promise that");
    case Family::kVerbs:
      break;
  }
  const Nic::Kind kind = find_nic(site, offer.nic).kind;
  if (kind != Nic::Kind::kInfiniBand && kind != Nic::Kind::kRoce) {
    refuse(offer.nic + " is not known to be an InfiniBand or RoCE NIC");
  }
  if (!offer.ordered) refuse(concat("libfabric may relax the order of writes on ", offer.nic));
  if (offer.mtu != protocol::kPacketBytes) {
    refuse(concat("the active MTU of ", offer.nic, " is ", offer.mtu, ", which splits a packet"),
           concat("raise it to ", protocol::kPacketBytes, " on every NIC and switch, or "));
  }
}

/// libfabric has traffic classes in place of service levels. Only efa acts on one, and only on one.
bool needs_low_latency_class(const Offer& offer, int level, const Site& site) {
  constexpr int kEfaLowLatency = 8;
  const std::string unset = "unset SHUTTLE_SERVICE_LEVEL";
  if (offer.family() == Family::kEfa) {
    if (level == 0) return false;
    if (level == kEfaLowLatency && site.release >= Release{2, 0}) return true;
    throw Failure(
        concat("efa cannot use service level ", level),
        concat("choose 0, or with libfabric 2.0 or later ", kEfaLowLatency, " for low latency"));
  }
  if (offer.family() == Family::kVerbs) {
    throw Failure("libfabric's verbs provider cannot choose a service level",
                  "set SHUTTLE_NETWORK=nvshmem, or " + unset +
                      " and set the level in the subnet manager (on RoCE, with cma_roce_tos)");
  }
  throw Failure(concat("libfabric's ", offer.provider, " has no service levels"), unset);
}

}  // namespace

Choice choose(const std::vector<Offer>& offers, const Preferences& preferences, const Site& site) {
  Candidates all;
  for (const Offer& offer : offers) {
    const bool expected = offer.family() != Family::kOther || asked_for(offer, preferences);
    if (expected && offer.addressing != Addressing::kLinkLocal) all.push_back(&offer);
  }
  const Candidates narrowed = with_gid(narrow(all, preferences, site), preferences.gid_index, site);
  const Offer& offer = best_of(narrowed);
  check_memory(offer, preferences, site);
  if (preferences.in_order) check_order(offer, site);
  std::vector<std::size_t> stripes;
  for (const Offer* stripe : stripes_of(offer, narrowed)) stripes.push_back(stripe - offers.data());
  const bool low_latency_class =
      preferences.service_level && needs_low_latency_class(offer, *preferences.service_level, site);
  return {stripes[0], low_latency_class, find_nic(site, offer.nic).kind, stripes};
}

}  // namespace shuttle::transport::libfabric
