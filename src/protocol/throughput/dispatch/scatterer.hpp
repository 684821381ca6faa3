// Writes one piece of a token to all its ranks in this node: to its final row where that can be
// reached, and otherwise to a ring.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "protocol/base/vector_access.hpp"
#include "protocol/throughput/dispatch/arguments.hpp"
#include "protocol/throughput/worker.hpp"

namespace shuttle::protocol {

/// One warp's lists.
struct DispatchScratch {
  /// Where the piece in hand goes on one neighbour.
  struct Stop {
    std::byte* x;
    std::byte* scales;
    std::uint32_t* record;  // Null if another piece of the token carries it.
    std::int32_t place;
    std::int32_t index;  // In the ring to it, or -1 if there is none.
  };

  PerPlace<Stop> stops;
  std::array<Choice, kMaxTopK> choices;
  Holdings holdings;
  std::array<std::int32_t, kMaxBatch> rows;
};

template <Warp W, Mover M>
using DispatchRole = Role<W, M, DispatchArgs, DispatchScratch>;

/// A piece, wherever it lies.
struct Cargo {
  int node;   // Of its source.
  int token;  // On its source.
  int piece;
  const std::byte* x;
  ScaleSource scales;  // From the piece's first.
};

/// The token's choices must be in the scratch before its stops are listed.
template <Warp W, Mover M>
class Scatterer : protected DispatchRole<W, M> {
  using Base = DispatchRole<W, M>;

 public:
  [[nodiscard]] SHUTTLE_HD std::uint64_t traffic() const { return traffic_; }

 protected:
  using Base::args_, Base::context_, Base::mover_, Base::peers_, Base::ring_to, Base::scratch_,
      Base::there, Base::warp_;

  SHUTTLE_HD explicit Scatterer(const Base& role) : Base(role) {}

  /// `position_at(place)` is the token's among those of its source at that neighbour, or -1.
  /// Returns a neighbour that lacks the token's row, or -1.
  template <typename PositionAt>
  [[nodiscard]] SHUTTLE_HD int list_stops(int node, int piece, PositionAt position_at) {
    int position = -1;
    bool ringed = false;
    listed_bytes_ = 0;
    stops_ = compact(
        warp_, context_.neighbours(),
        [&](int step) {
          position = position_at(context_.staggered_place(step));
          return position >= 0;
        },
        [&](int i, int step) {
          const Stop stop = make_stop(node, piece, context_.staggered_place(step), position);
          scratch_.stops[i] = stop;
          ringed |= stop.index >= 0;
          if (stop.place == context_.place()) return;
          listed_bytes_ += args_.cut.bytes(piece) + args_.scale_cut.bytes(piece) +
                           (stop.record == nullptr ? 0 : args_.record.bytes());
        });
    any_ring_ = !warp_.all(!ringed);
    if (!args_.routes.expert_major) return -1;
    const int lacking = find_first(warp_, stops_, [&](int i) { return stop(i).x == nullptr; });
    return lacking < 0 ? -1 : context_.neighbour(stop(lacking).place);
  }

  /// The first neighbour whose ring has no room for the piece, or -1.
  [[nodiscard]] SHUTTLE_HD int awaited_neighbour(int node) const {
    if (!any_ring_) return -1;
    const int full = first_unready(warp_, stops_, [&](int i) {
      return stop(i).index < 0 || ring_to(node, stop(i).place).writable(stop(i).index);
    });
    return full < 0 ? -1 : context_.neighbour(stop(full).place);
  }

  /// Writes the piece to its stops, and to `slots` further slots that `slot_at(i)` finds. Those are
  /// complete when it returns, and `meanwhile()` may add to them.
  template <typename SlotAt, typename Meanwhile>
  SHUTTLE_HD void scatter(const Cargo& cargo, int slots, SlotAt slot_at, Meanwhile meanwhile) {
    const int count = stops_ + slots;
    if (count == 0) return;
    if (any_ring_ || context_.spans_nodes()) mover_.acquire();
    const auto is_stop = [&](int i) { return slots == 0 || i < stops_; };

    // The small data goes out while the row is on its way in.
    mover_.fetch(cargo.x, args_.cut.bytes(cargo.piece));
    send_records(cargo.token);
    send_scales(cargo, count, [&](int i) {
      return is_stop(i) ? stop(i).scales : slot_at(i - stops_) + args_.scales_in_slot();
    });
    meanwhile();
    mover_.scatter(count, [&](int i) { return is_stop(i) ? stop(i).x : slot_at(i - stops_); });
    traffic_ += listed_bytes_;

    if (!any_ring_ && slots == 0) return;  // The call's `done` signal covers rows written in place.
    if (!SHUTTLE_FAULT(slot_published_before_its_row)) mover_.flush();
    for (const int i : share(warp_, stops_)) {
      if (stop(i).index >= 0) ring_to(cargo.node, stop(i).place).publish(stop(i).index);
    }
  }

 private:
  using Stop = DispatchScratch::Stop;

  [[nodiscard]] SHUTTLE_HD const Stop& stop(int i) const { return scratch_.stops[i]; }

  /// In expert-major order a token travels to its first slot's row; the receiver spreads it.
  [[nodiscard]] SHUTTLE_HD int first_row_on(int rank) const {
    int slot = 0;
    while (slot + 1 < args_.record.topk && scratch_.choices[slot].owner != rank) ++slot;
    return scratch_.choices[slot].target;
  }

  [[nodiscard]] SHUTTLE_HD Stop make_stop(int node, int piece, int place, int position) const {
    const Share& share = there(node, place);
    const int received = share.first + position;
    Stop stop{nullptr, nullptr, nullptr, place, -1};
    std::byte* record = nullptr;
    if (share.pieces > 0) {
      stop.index = position * args_.cut.pieces + piece;
      stop.x = ring_to(node, place).slot(stop.index);
      stop.scales = stop.x + args_.scales_in_slot();
      record = stop.x + args_.record_in_slot();
    } else if (piece == 0) {
      record = context_.window(place) + args_.record_offset(received);
    }
    stop.record = reinterpret_cast<std::uint32_t*>(record);
    if (const Tensors& tensors = peers_.tensors[place]; tensors.x != nullptr) {
      const int row =
          args_.routes.expert_major ? first_row_on(context_.neighbour(place)) : received;
      if (args_.routes.expert_major && (row < 0 || row >= peers_.rows[place]))
        return {nullptr, nullptr, nullptr, place, -1};
      stop.x = tensors.x + args_.cut.offset(row, piece);
      stop.scales = tensors.scales + args_.scale_cut.offset(row, piece);
    }
    return stop;
  }

  SHUTTLE_HD void send_records(int token) {
    const int topk = args_.record.topk;
    for (const int word : share(warp_, args_.record.words())) {
      // A word has one value for the rank that owns its slot's expert, and another for the rest.
      int owner = -1;
      std::uint32_t for_owner = 0;
      auto for_others = static_cast<std::uint32_t>(token);
      if (word < args_.record.token_word()) {
        const Choice& choice = scratch_.choices[word < topk ? word : word - topk];
        // Unsigned, since a waybill may hold any owner.
        owner = static_cast<int>(static_cast<unsigned>(choice.owner) - context_.neighbour(0));
        for_owner = word < topk ? static_cast<std::uint32_t>(choice.target) : choice.weight;
        for_others = word < topk ? static_cast<std::uint32_t>(kNoExpert) : 0;
      }
      for (int i = 0; i < stops_; ++i) {
        std::uint32_t* record = stop(i).record;
        if (record != nullptr) record[word] = stop(i).place == owner ? for_owner : for_others;
      }
    }
  }

  template <typename To>
  SHUTTLE_HD void send_scales(const Cargo& cargo, int count, To to) {
    const ScaleSource& source = cargo.scales;
    const int bytes = args_.scale_cut.bytes(cargo.piece);
    if (bytes == 0) return;
    with_unit(source.unit, [&]<typename U>(U /*unit*/) {
      pipeline(
          warp_, bytes / U::kSize,
          [&](int unit) { return U::load(source.data + unit * source.unit_stride); },
          [&](int unit, const U& value) {
            for (int i = 0; i < count; ++i) value.store(to(i) + unit * U::kSize);
          });
    });
  }

  int stops_ = 0;
  bool any_ring_ = false;
  int listed_bytes_ = 0;  // This member's part of what the stops on other ranks take.
  std::uint64_t traffic_ = 0;
};

}  // namespace shuttle::protocol
