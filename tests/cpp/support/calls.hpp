// One rank's part in the calls of a reference case. Constructors allocate, `run` makes the call and
// `verify` compares every byte. The arguments are public, so that a test can spoil them first.
#pragma once

#include <cstddef>

#include "shuttle/communicator.hpp"
#include "support/group.hpp"
#include "support/reference.hpp"

namespace shuttle::test {

/// An array for the library to write, between guard bytes. It is aligned to 16 bytes and no more.
class Output {
 public:
  Output(Rank& rank, const char* name, std::size_t bytes, Place place = Place::kOrdinary);

  /// Null if the array is empty.
  template <typename T = void>
  [[nodiscard]] T* data() const {
    return bytes_ == 0 ? nullptr : reinterpret_cast<T*>(start_ + guard_bytes_);
  }

  /// Like all that follow, this also checks the guards.
  [[nodiscard]] Bytes read() const;
  void expect_starts_with(const Bytes& expected) const;
  /// All ones: NaN, or -1.
  void expect_poisoned() const;

 private:
  static constexpr std::size_t kGuardBytes = 80;

  const Device* device_;
  const char* name_;
  std::size_t bytes_;
  std::size_t guard_bytes_;
  std::byte* start_;
};

class PlanCall {
 public:
  PlanCall(Rank& rank, const RoutingCase& reference);

  void run();
  void verify() const;
  void expect_zero_counts() const;

  Routing routing;
  Handle handle;

 private:
  Rank* rank_;
  const RoutingCase* reference_;
  Output tokens_per_rank_;
  Output tokens_per_expert_;
  Output token_in_rank_;
  Output tokens_per_node_;
  Output token_rows_;
  Output overflowed_;
  Output memory_;
};

class DispatchCall {
 public:
  DispatchCall(Rank& rank, const RoutingCase& routing, const DispatchCase& reference, Place x_place,
               Place scales_place);

  void run(const Handle& handle) const;
  void verify() const;
  void expect_poisoned() const;

  DispatchInput input;
  DispatchOutput output;

 private:
  /// Row-major. It checks that nothing was written between columns.
  [[nodiscard]] Bytes read_scales() const;

  Rank* rank_;
  const DispatchSpec* spec_;
  const RankDispatch* expected_;
  std::int64_t rows_;
  std::int64_t column_stride_;
  Bytes expected_ids_;
  Output x_;
  Output scales_;
  Output ids_;
  Output weights_;
  Output sources_;
  Output gradients_;
};

class CombineCall {
 public:
  CombineCall(Rank& rank, const RoutingCase& routing, const CombineCase& reference, Place place);

  void run(const Handle& handle) const;
  /// First overwrites the input, as a caller may once its call has ended. A peer that was still
  /// reading would then get a wrong result.
  void verify() const;
  void expect_poisoned() const;
  [[nodiscard]] const void* result() const { return x_.data(); }

  CombineInput input;

 private:
  Rank* rank_;
  const RankCombine* expected_;
  std::byte* rows_;
  Output x_;
  Output weights_;
};

/// A plan, a dispatch and a combine.
struct RoundCase {
  explicit RoundCase(const RoutingSpec& routing_spec, const DispatchSpec& dispatch_spec = {},
                     const CombineSpec& combine_spec = {})
      : routing(routing_spec), dispatch(routing, dispatch_spec), combine(routing, combine_spec) {}

  RoutingCase routing;
  DispatchCase dispatch;
  CombineCase combine;
};

struct Round {
  /// Collective, as it allocates between barriers.
  static Round prepare(Rank& rank, const RoundCase& reference, Place place = Place::kHeap);

  void run_and_verify();

  PlanCall plan;
  DispatchCall dispatch;
  CombineCall combine;
};

}  // namespace shuttle::test
