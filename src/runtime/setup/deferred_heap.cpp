#include "runtime/setup/deferred_heap.hpp"

#include <algorithm>
#include <cstdio>
#include <vector>

#include "runtime/calls/throughput_args.hpp"
#include "runtime/health/messages.hpp"

namespace shuttle::runtime {
namespace {

constexpr std::size_t kRecordBytes = transport::Bootstrap::kRecordBytes;

/// The routing of one token, which is a rank's record.
Routing to_every_rank(int ranks, const std::byte* token_in_rank) {
  return {.tokens = 1,
          .experts = ranks,
          .max_rows = ranks,
          .token_in_rank = reinterpret_cast<const bool*>(token_in_rank)};
}

/// Offsets in the scratch memory, which starts with this rank's record.
struct GatherLayout {
  explicit GatherLayout(const protocol::GroupContext& context)
      : token_in_rank(all + context.ranks * kRecordBytes),
        routes(token_in_rank + protocol::round_up<std::size_t>(context.ranks, kRecordBytes)),
        bytes(routes + protocol::throughput::Routes::at(
                           nullptr, route_shape(context, to_every_rank(context.ranks, nullptr)))
                           .bytes) {}

  std::size_t all = kRecordBytes;
  std::size_t token_in_rank;
  std::size_t routes;
  std::size_t bytes;
};

}  // namespace

void set_heaps(protocol::GroupContext& context, const transport::PeerMapping& node) {
  for (int local_rank = 0; local_rank < context.local_ranks(); ++local_rank) {
    const transport::Region& heap = node.heaps[local_rank];
    context.heaps[local_rank] = heap.data();
    context.heap_pages[local_rank] = static_cast<std::uint32_t>(std::min<std::size_t>(
        protocol::ceil_div<std::size_t>(heap.bytes, protocol::kHeapPageBytes), UINT32_MAX));
  }
}

std::size_t DeferredHeap::scratch_bytes(const protocol::GroupContext& context) {
  return GatherLayout(context).bytes;
}

void DeferredHeap::make(protocol::GroupContext& context, Heap& heap, backend::Executor& executor,
                        const std::function<void(const backend::Task&)>& run) const {
  const GatherLayout layout(context);
  const int ranks = context.ranks;
  const std::vector<std::uint8_t> everywhere(ranks, 1);
  executor.write(scratch + layout.token_in_rank, everywhere.data(), everywhere.size());
  const Handle handle{
      .memory = scratch + layout.routes, .tokens = 1, .experts = ranks, .rows = ranks};
  run(plan_task(context, to_every_rank(ranks, scratch + layout.token_in_rank), handle.memory));

  const transport::AllGather all_gather = [&](std::span<const std::byte> mine,
                                              std::span<std::byte> all) {
    executor.write(scratch, mine.data(), mine.size());
    run(dispatch_task(context, heap, handle,
                      {.x = scratch, .hidden = kRecordBytes / 4, .type = Type::kInt32},
                      {.x = scratch + layout.all}));
    executor.read(all.data(), scratch + layout.all, all.size());
  };
  try {
    // The wait for descriptors cannot tell that a peer is lost, so it gets the least time.
    node->heaps =
        transport::connect(transport::Bootstrap(context.rank, ranks, all_gather), executor.memory(),
                           {.segment_bytes = 0,
                            .cleared_bytes = 0,
                            .heap_bytes = bytes,
                            .allow_fabric = allow_fabric,
                            .timeout = {},
                            .together = context.local_ranks()})
            .heaps;
  } catch (const transport::StartupFailure& failure) {
    if (failure.culprit() != context.rank) return;
    const std::string line =
        message(context.rank, "all ranks go on without a heap, and so more slowly", failure.what());
    std::ignore = std::fprintf(stderr, "%s\n", line.c_str());
    return;
  }
  // A peer may already be in its next call, but this rank reads its offsets only in its own.
  set_heaps(context, *node);
  heap.open(node->heaps[context.local_rank()]);
}

}  // namespace shuttle::runtime
