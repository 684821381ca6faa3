// One rank's part in a balance plan and in its transfers, in the manner of calls.hpp.
#pragma once

#include "support/balance_reference.hpp"
#include "support/calls.hpp"
#include "support/expert_case.hpp"

namespace shuttle::test {

class BalanceCall {
 public:
  BalanceCall(Rank& rank, const BalanceCase& reference, Type id_type, Place place);

  void run();
  void verify() const;
  void expect_poisoned() const;
  /// Collective. Plans a dispatch by the physical ids, which must find the rows that were promised.
  void expect_rows_of_a_dispatch() const;

  BalanceInput input;
  BalanceOutput output;
  void* memory;
  Balance balance;

 private:
  [[nodiscard]] Routing routing() const;

  Rank* rank_;
  const BalanceCase* reference_;
  Output ids_;
  Output experts_;
  Output rows_before_;
  Output rows_after_;
  Output memory_;
  Output handle_memory_;
};

class ExpertCalls {
 public:
  /// `place` is that of the arrays which peers can reach: the slots, and their gradients.
  ExpertCalls(Rank& rank, const ExpertCase& reference, Place place);

  void fetch(const Balance& balance) const;
  void return_gradients(const Balance& balance) const;
  /// The results of both.
  void verify() const;
  void expect_poisoned_slots() const { slots_.expect_poisoned(); }

  ExpertShape shape;
  const void* weights;
  void* slots;
  WeightGradients gradients;
  void* sums;

 private:
  Rank* rank_;
  const RankExperts* expected_;
  Output slots_;
  Output sums_;
};

}  // namespace shuttle::test
