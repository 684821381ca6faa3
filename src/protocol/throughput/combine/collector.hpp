// Collects the parts of one piece of a token from its ranks in this node: in place where they can
// be reached, and otherwise from a ring.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "protocol/throughput/combine/arguments.hpp"
#include "protocol/throughput/worker.hpp"

namespace shuttle::protocol {

/// One warp's lists.
struct CombineScratch {
  /// One neighbour's part of the piece in hand.
  struct Part {
    const std::byte* x;
    std::int16_t place;
    std::int16_t turn;
    std::int32_t index;  // In the ring from it, or -1 if there is none.
  };

  PerPlace<Part> parts;
  Holdings holdings;
  std::array<std::int32_t, kMaxTopK> rows;
};

template <Warp W, Mover M>
using CombineRole = Role<W, M, CombineArgs, CombineScratch>;

/// A neighbour can give up waiting for this rank, and let its caller overwrite the input that this
/// rank is still reading. It sounds its alarm first, so one look after the last read tells.
template <Team T>
SHUTTLE_HD bool inputs_held(const T& team, const Call& call) {
  if (SHUTTLE_FAULT(abandoned_input_summed)) return true;
  if (leads(team)) full_fence();
  return team.all(!leads(team) || !call.alarmed());
}

/// Stable. The lists are short, so one member does it.
template <Warp W, typename Item>
SHUTTLE_HD void sort_by_turn(const W& warp, Item* items, int count) {
  for (const int i : below(leads(warp) ? count : 0)) {
    const Item item = items[i];
    int at = i;
    for (; at > 0 && items[at - 1].turn > item.turn; --at) items[at] = items[at - 1];
    items[at] = item;
  }
  warp.sync();
}

template <Warp W, Mover M>
class Collector : protected CombineRole<W, M> {
  using Base = CombineRole<W, M>;

 public:
  [[nodiscard]] SHUTTLE_HD std::uint64_t traffic() const { return traffic_; }

 protected:
  using Base::args_, Base::context_, Base::mover_, Base::peers_, Base::ring_from, Base::scratch_,
      Base::there, Base::warp_;

  SHUTTLE_HD explicit Collector(const Base& role) : Base(role) {}

  /// In the order of the sum. `pick_at(place)` finds the token at that neighbour; its source is in
  /// `node`.
  template <typename PickAt>
  SHUTTLE_HD void list_parts(int node, int piece, PickAt pick_at) {
    Pick pick(-1);
    bool ringed = false;
    bool reordered = false;
    node_ = node;
    listed_bytes_ = 0;
    parts_ = compact(
        warp_, context_.neighbours(),
        [&](int place) {
          pick = pick_at(place);
          return pick.position() >= 0;
        },
        [&](int i, int place) {
          const int position = pick.position();
          const Share& share = there(node, place);
          const std::byte* x = peers_.tensors[place].x;
          const int index = share.pieces > 0 ? position * args_.cut.pieces + piece : -1;
          const bool in_place = x != nullptr && !args_.routes.expert_major;
          part(i) = {in_place ? x + args_.cut.offset(share.first + position, piece)
                              : ring_from(node, place).slot(index),
                     static_cast<std::int16_t>(place), static_cast<std::int16_t>(pick.turn()),
                     index};
          ringed |= index >= 0;
          reordered |= pick.turn() != 0;
          if (place != context_.place())
            listed_bytes_ += args_.cut.bytes(piece) + args_.note_bytes();
        });
    any_ring_ = !warp_.all(!ringed);
    if (!warp_.all(!reordered)) sort_by_turn(warp_, scratch_.parts.data(), parts_);
  }

  /// What keeps the parts from being read, if anything.
  [[nodiscard]] SHUTTLE_HD std::optional<Step> obstacle(int piece) {
    if (any_ring_) {
      const int missing = first_unready(warp_, parts_, [&](int i) {
        return part(i).index < 0 || ring(i).readable(part(i).index);
      });
      if (missing >= 0) return Step::needs_rows_from(context_.neighbour(part(missing).place));
      const int stray = args_.routes.expert_major ? follow_notes(piece) : -1;
      if (stray >= 0) return Step::rejects(context_.neighbour(part(stray).place));
    }
    if (any_ring_ || context_.spans_nodes()) mover_.acquire();
    return std::nullopt;
  }

  [[nodiscard]] SHUTTLE_HD int parts() const { return parts_; }
  [[nodiscard]] SHUTTLE_HD const std::byte* row(int i) const { return part(i).x; }

  SHUTTLE_HD void add_parts(int piece, std::byte* to) {
    mover_.sum(args_.type, parts_, args_.cut.bytes(piece), [&](int i) { return row(i); }, to);
  }
  [[nodiscard]] SHUTTLE_HD float total_weight(int slot) const {
    float total = 0;
    for (int i = 0; i < parts_; ++i) total += note(i).weights[slot];
    return total;
  }

  /// The parts have been added.
  SHUTTLE_HD void release_parts() {
    traffic_ += listed_bytes_;
    if (!any_ring_) return;
    mover_.flush();  // The credits say that the slots have been read.
    for (const int i : share(warp_, parts_)) {
      if (part(i).index >= 0) ring(i).release(part(i).index, there(node_, part(i).place).pieces);
    }
  }

 private:
  using Part = CombineScratch::Part;

  [[nodiscard]] SHUTTLE_HD Part& part(int i) const { return scratch_.parts[i]; }
  [[nodiscard]] SHUTTLE_HD Ring ring(int i) const { return ring_from(node_, part(i).place); }
  [[nodiscard]] SHUTTLE_HD const SlotNote& note(int i) const {
    return args_.note(ring(i).slot(part(i).index));
  }

  /// Returns a part whose note names no row of its rank's, or -1.
  SHUTTLE_HD int follow_notes(int piece) {
    return first_unready(warp_, parts_, [&](int i) {
      const int number = note(i).row;
      const Tensors& tensors = peers_.tensors[part(i).place];
      if (number == SlotNote::kInSlot) return true;
      if (tensors.x == nullptr || number < 0 || number >= peers_.rows[part(i).place]) return false;
      part(i).x = tensors.x + args_.cut.offset(number, piece);
      return true;
    });
  }

  int node_ = 0;
  int parts_ = 0;
  bool any_ring_ = false;
  int listed_bytes_ = 0;  // This member's part of what comes from other ranks.
  std::uint64_t traffic_ = 0;
};

}  // namespace shuttle::protocol
