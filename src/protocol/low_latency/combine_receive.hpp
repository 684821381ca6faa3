// A low-latency combine's receive. Each token's channels are split into parts, which go to the
// blocks round-robin. A block computes the weighted sum of a part over the token's slots.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "protocol/low_latency/fp8_sum.hpp"
#include "protocol/low_latency/logfmt.hpp"
#include "protocol/low_latency/receive.hpp"

namespace shuttle::protocol::low_latency {

template <Variant V>
struct CombineReceiveScratch {
  static constexpr int kParts = 16;
  std::array<Summand<V>, kParts * kMaxTopK> summands;
};

template <Block B, Mover M, Variant V>
class WeightedReducer {
 public:
  SHUTTLE_HD WeightedReducer(const B& block, M& mover, const Context<V>& context,
                             const CombineArgs& args, CombineReceiveScratch<V>& scratch)
      : block_(block),
        mover_(mover),
        context_(context),
        args_(args),
        scratch_(scratch),
        vectors_(args.row_bytes / kVectorBytes) {
    while (args.routes.tokens << (halvings_ + 1) <= block.count() &&
           vectors_ >> (halvings_ + 1) >= kMinPartVectors) {
      ++halvings_;
    }
  }

  /// Looks up the slots and weights of this block's parts from the `first` on. It needs no peer.
  SHUTTLE_HD void prepare(int first) {
    // The first warp polls meanwhile, and the last looks for abort messages.
    for (const int i : strided(from_second_warp(block_), kParts * kMaxTopK)) {
      const int token = part(first + i / kMaxTopK).token;
      if (token >= args_.routes.tokens) break;
      scratch_.summands[i] = look_up(token, i % kMaxTopK);
    }
  }

  /// With flagged packets: waits for every row of this block's tokens, and returns whether they
  /// came. It also waits for a row whose id the caller has since set to -1, which could otherwise
  /// land late, on top of a later call's row.
  [[nodiscard]] SHUTTLE_HD bool await_packets(const Receive<V>& receive) const {
    const Routes& routes = args_.routes;
    const int packets = args_.sent_extent / kPacketBytes;
    SpinWait spin_wait;
    bool arrived = true;
    for (const int i : strided(block_, ceil_div(routes.tokens << halvings_, block_.count()) *
                                           routes.topk * packets)) {
      const int token = part(i / packets / routes.topk).token;
      const int k = i / packets % routes.topk;
      const int expert = token < routes.tokens ? routes.ids[token * routes.topk + k] : kNoExpert;
      if (expert < 0 || !arrived) continue;
      const int source = routes.placement.owner(expert);
      std::byte* slot = receive.staging_buffer(source) + slot_offset(token, k);
      arrived = context_.same_node(source) ||
                await_packet(receive.call(), spin_wait, source, slot, i % packets);
    }
    return block_.all(arrived);
  }

  /// The first parts must have been prepared, and the block synchronised since.
  SHUTTLE_HD void add_parts(const std::byte* staging) {
    for (int i = 0; has_part(i);) {
      const Part one = part(i);
      const Summands<V> summands{&scratch_.summands[i % kParts * kMaxTopK],
                                 args_.routes.topk,
                                 staging + slot_offset(one.token, 0),
                                 one.first_vector,
                                 one.last_vector,
                                 args_.packet_layout.in<V>()};
      const Quantization format = V::format(args_.encoding.format);
      if (format == Quantization::kNone) {
        mover_.weighted_sum(args_.type, summands, output(one));
      } else if (format != Quantization::kLogFmt) {
        fp8_weighted_sum(block_, args_.hidden, summands, output(one));
      } else {
        logfmt::weighted_sum(block_, logfmt::Wire(args_.hidden, args_.packet_layout.in<V>()),
                             summands, output(one));
      }
      ++i;
      if (i % kParts == 0 && has_part(i)) {
        block_.sync();
        prepare(i);
        block_.sync();
      }
    }
  }

  /// Tells the caller which tokens lost a row. A failed call has lost them all.
  SHUTTLE_HD void mark_incomplete(bool received) const {
    const Routes& routes = args_.routes;
    for (const int token : strided(Grid(block_), routes.tokens)) {
      bool lost = !received;
      for (const int k : range(routes.topk)) {
        const int entry = token * routes.topk + k;
        lost |= is_lost(args_.ids.data == nullptr ? routes.ids[entry] : args_.ids[entry]);
      }
      args_.incomplete[token] = lost;
    }
  }

  SHUTTLE_HD void poison() const {
    for (int i = 0; has_part(i); ++i) {
      const Part one = part(i);
      fill(block_, output(one), kVectorBytes, one.first_vector, one.last_vector, kPoison);
    }
  }

 private:
  using SlotOffset = Summand<V>::Offset;
  static constexpr int kParts = CombineReceiveScratch<V>::kParts;

  struct Part {
    int token;
    int first_vector;
    int last_vector;
  };

  /// This block's i-th part.
  [[nodiscard]] SHUTTLE_HD Part part(int i) const {
    const int number = block_.index() + i * block_.count();
    const int token = number >> halvings_;
    const int length = round_up(((vectors_ - 1) >> halvings_) + 1, kSlotAlignment / kVectorBytes);
    const int first = min((number - (token << halvings_)) * length, vectors_);
    return {token, first, min(first + length, vectors_)};
  }

  [[nodiscard]] SHUTTLE_HD bool has_part(int i) const {
    return part(i).token < args_.routes.tokens;
  }

  [[nodiscard]] SHUTTLE_HD Summand<V> look_up(int token, int k) const {
    constexpr Summand<V> kAbsent{Summand<V>::kAbsent, 0};
    if (k >= args_.routes.topk) return kAbsent;
    const int entry = token * args_.routes.topk + k;
    const float weight = args_.weights[entry];
    const std::int16_t sent = args_.routes.ids[entry];
    const int dispatched = unflipped(sent);
    const std::int64_t id = args_.ids.data == nullptr ? dispatched : args_.ids[entry];
    const int slot = sent >= 0 && id == sent ? k : args_.routes.slot_of(token, id);
    if (slot < 0) return kAbsent;
    if (context_.masking()) return in_source_region(id, slot, weight);
    return {SlotOffset{slot} * args_.staging.slot_bytes() + distance_to_rdma_buffer(id), weight};
  }

  /// The handle has not been checked yet, so `id` may be out of range.
  [[nodiscard]] SHUTTLE_HD Summand<V> in_source_region(std::int64_t id, int slot,
                                                       float weight) const {
    const Placement& placement = args_.routes.placement;
    if (!placement.holds(id) || is_lost(id)) return {Summand<V>::kAbsent, 0};
    const int owner = placement.owner(static_cast<int>(id));
    const int expert = static_cast<int>(id) - placement.first(owner);
    return {static_cast<SlotOffset>(args_.staging.in_source_region(owner, 0, slot, expert)),
            weight};
  }
  [[nodiscard]] SHUTTLE_HD bool is_lost(std::int64_t id) const {
    const Placement& placement = args_.routes.placement;
    return placement.holds(id) && context_.masked(placement.owner(static_cast<int>(id)));
  }

  [[nodiscard]] SHUTTLE_HD std::int64_t slot_offset(int token, int k) const {
    return args_.staging.origin<V>(context_.local_rank()) + args_.staging.slot(token, k);
  }

  /// From this rank's RDMA buffer to the one that the expert's rows land in. The handle has not
  /// been checked yet, so `expert` may be out of range.
  [[nodiscard]] SHUTTLE_HD SlotOffset distance_to_rdma_buffer(std::int64_t expert) const {
    const Placement& placement = args_.routes.placement;
    if (!context_.on_rails() || !placement.holds(expert)) return 0;
    const auto address = [&](int local_rank) {
      return std::bit_cast<std::intptr_t>(context_.network().rdma_buffers[local_rank]);
    };
    const int ingress = context_.ingress_local_rank(placement.owner(static_cast<int>(expert)));
    return static_cast<SlotOffset>(address(ingress) - address(context_.local_rank()));
  }

  [[nodiscard]] SHUTTLE_HD std::byte* output(const Part& one) const {
    return args_.x_out + std::int64_t{one.token} * args_.row_bytes;
  }

  B block_;
  M& mover_;
  const Context<V>& context_;
  const CombineArgs& args_;
  CombineReceiveScratch<V>& scratch_;
  int vectors_;       // Of a row.
  int halvings_ = 0;  // Each token has 2^halvings_ parts.
};

namespace detail {

/// An entry, among this thread's, that names an expert to which its token was not dispatched; or
/// -1. Every block checks all entries, so that none gives sums where another gives NaN.
template <ThreadSet C>
SHUTTLE_HD int find_new_id(const C& threads, const CombineArgs& args) {
  struct Pair {
    std::int64_t given;
    std::int16_t sent;
  };
  const Routes& routes = args.routes;
  int found = -1;
  pipeline(
      threads, args.ids.data == nullptr ? 0 : routes.tokens * routes.topk,
      [&](int entry) { return Pair{args.ids[entry], routes.ids[entry]}; },
      [&](int entry, Pair id) {
        if (found >= 0 || (id.sent >= 0 && id.given == id.sent) || id.given == kNoExpert) return;
        if (routes.slot_of(entry / args.by_topk, id.given) < 0) found = entry;
      });
  return found;
}

template <Variant V>
SHUTTLE_HD void raise_new_id(const Call<V>& call, const CombineArgs& args, int entry) {
  const Routes& routes = args.routes;
  const std::int64_t id = args.ids[entry];
  call.raise({.cause = routes.placement.holds(id) ? Cause::kNewId : Cause::kBadId,
              .culprit = call.context().rank,
              .token = entry / routes.topk,
              .slot = entry % routes.topk,
              .value = id,
              .expected = routes.placement.experts});
}

}  // namespace detail

template <Block B, Mover M, Variant V>
SHUTTLE_HD void run_combine_receive(const B& block, M& mover, const Context<V>& context,
                                    const CombineArgs& args, CombineReceiveScratch<V>& scratch) {
  WeightedReducer reducer(block, mover, context, args, scratch);
  pdl_wait();
  const Receive receive(context, Operation::kLowLatencyCombine, args);
  reducer.prepare(0);
  const int new_id = detail::find_new_id(middle_half(block), args);
  // A dispatch into the same memory since the send would have changed the ids.
  const auto handle = [&] { return args.routes.summary->id; };
  const auto raise = [&](int entry) { detail::raise_new_id(receive.call(), args, entry); };
  const bool received = receive.has_sends(block) &&
                        receive.headers_match(block, handle, new_id, raise) &&
                        (!context.flagged_packets() || reducer.await_packets(receive));
  if (context.flagged_packets()) pdl_launch_dependents();
  if (is_index_block(block) && is_leader(backwards(block))) receive.settle(received);
  if (args.incomplete != nullptr) reducer.mark_incomplete(received);
  if (received) {
    reducer.add_parts(receive.staging_buffer(context.rank));
  } else {
    reducer.poison();
    if (is_leader(block)) hold_stream(context);
  }
  // With flagged packets the blocks wait for different rows, so one may have failed alone.
  if (context.flagged_packets() && ends_last(block, context.state()) &&
      !block.all(!receive.call().failed())) {
    fill(block, args.x_out, args.row_bytes, 0, args.routes.tokens, kPoison);
  }
}

}  // namespace shuttle::protocol::low_latency
