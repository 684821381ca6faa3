// The tuples in which Python passes options and handles, as the C++ API's arguments.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>

#include "arrays.hpp"

namespace shuttle::binding {

using Address = std::uintptr_t;

/// The caller's stream, the event to start after, whether the stream waits, and the SMs.
using LaunchTuple = std::tuple<Address, Address, bool, int>;
/// Memory, token rows, tokens, experts, top-k, alignment (0 for rank-major order), and rows.
using HandleTuple = std::tuple<Array, MaybeArray, std::int64_t, int, int, int, std::int64_t>;

/// Memory; and tokens, the most tokens, experts and top-k.
using LowLatencyTuple = std::tuple<Array, std::tuple<std::int64_t, int, int, int>>;
/// The members of `NetworkOptions`, with numbers for its enumerations.
using NetworkTuple =
    std::tuple<std::optional<int>, std::optional<std::uint8_t>, std::optional<std::uint8_t>,
               std::optional<bool>, std::optional<std::string>, std::optional<int>,
               std::optional<bool>>;

template <typename Enumeration>
std::optional<Enumeration> choice_of(std::optional<std::uint8_t> number) {
  return number ? std::optional(Enumeration{*number}) : std::nullopt;
}

inline NetworkOptions network_of(const NetworkTuple& options) {
  const auto& [ranks_per_node, topology, network, eager, nic, service_level, host_staging] =
      options;
  return {.ranks_per_node = ranks_per_node,
          .topology = choice_of<Topology>(topology),
          .network = choice_of<Network>(network),
          .eager = eager,
          .nic = nic,
          .service_level = service_level,
          .host_staging = host_staging};
}

inline Launch launch_of(const LaunchTuple& launch, bool send_only = false) {
  const auto [stream, after, wait, sms] = launch;
  return {
      std::bit_cast<Stream>(stream), std::bit_cast<Event>(after), nullptr, wait, sms, send_only};
}

inline Order order_of(int alignment) {
  return alignment == 0 ? Order::kRankMajor : Order::kExpertMajor;
}

inline Handle handle_of(const HandleTuple& handle) {
  const auto& [memory, token_rows, tokens, experts, topk, alignment, rows] = handle;
  return {.memory = memory.data,
          .tokens = tokens,
          .experts = experts,
          .topk = topk,
          .order = order_of(alignment),
          .alignment = std::max(alignment, 1),
          .rows = rows,
          .token_rows = data_of<std::int32_t>(token_rows)};
}

inline LowLatencyHandle handle_of(const LowLatencyTuple& handle) {
  const auto& [memory, shape] = handle;
  const auto [tokens, max_tokens, experts, topk] = shape;
  return {memory.data, tokens, max_tokens, experts, topk};
}

inline Routing routing_of(std::int64_t tokens, int experts, const MaybeArray& ids, int alignment) {
  return {.tokens = tokens,
          .experts = experts,
          .ids = ids_of(ids),
          .order = order_of(alignment),
          .alignment = std::max(alignment, 1)};
}

inline DispatchInput input_of(const Array& x, const MaybeArray& scales, const MaybeArray& ids,
                              const MaybeArray& weights, bool backward) {
  return {x.data,      hidden_of(x),          type_of(x), scales_of(scales),
          ids_of(ids), given<float>(weights), backward};
}

}  // namespace shuttle::binding
