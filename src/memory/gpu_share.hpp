// Which ranks compete for the same SMs.
#pragma once

#include <map>
#include <vector>

namespace shuttle::transport {

/// A process that MPS holds to a share of a GPU sees only that many SMs. If all shares fit the GPU
/// at once, its ranks compete for them only with each other. A `Rank` has a `device`, a `process`,
/// and that share as `mps_percent`.
template <typename Rank>
int ranks_on_same_sms(const std::vector<Rank>& all, const Rank& mine) {
  int on_device = 0;
  int in_process = 0;
  std::map<decltype(mine.process), double> shares;  // By process.
  for (const Rank& rank : all) {
    if (rank.device != mine.device) continue;
    ++on_device;
    in_process += rank.process == mine.process ? 1 : 0;
    shares[rank.process] = rank.mps_percent > 0 ? rank.mps_percent : 100;
  }
  double total = 0;
  for (const auto& [process, percent] : shares) total += percent;
  return total < 100.01 ? in_process : on_device;  // A third may be written as 33.334.
}

}  // namespace shuttle::transport
