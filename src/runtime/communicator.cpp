// The public methods. Each turns its arguments into a task, which `Impl` runs.
#include "shuttle/communicator.hpp"

#include <algorithm>
#include <array>

#include "runtime/calls/balance_args.hpp"
#include "runtime/calls/local_args.hpp"
#include "runtime/calls/low_latency_args.hpp"
#include "runtime/communicator_impl.hpp"
#include "runtime/setup/settings.hpp"

namespace shuttle {

using protocol::MaskArgs;
using protocol::Operation;
using runtime::BadArgument;
using runtime::message;

Backend default_backend() {
  try {
    return runtime::backend_from_environment();
  } catch (const Failure& error) {
    throw Error(ErrorCode::kSystem, -1, concat("shuttle: ", error.what()));
  }
}

std::size_t staging_bytes(const StagingShape& shape) {
  try {
    return runtime::staging_bytes_for(shape);
  } catch (const BadArgument& error) {
    throw Error(ErrorCode::kInvalidArgument, -1, concat("shuttle: staging size: ", error.what()));
  } catch (const Failure& error) {
    throw Error(ErrorCode::kInvalidArgument, -1, concat("shuttle: staging size: ", error.what()));
  }
}

std::int64_t balanced_rows(const BalanceShape& shape) {
  try {
    return runtime::balanced_rows_for(shape);
  } catch (const BadArgument& error) {
    throw Error(ErrorCode::kInvalidArgument, -1, concat("shuttle: balanced rows: ", error.what()));
  }
}

Communicator::Communicator(int rank, int ranks, const AllGather& all_gather,
                           const Options& options) {
  constexpr const char* kActivity = "start-up";
  if (ranks < 1 || ranks > kMaxRanks || rank < 0 || rank >= ranks || !all_gather) {
    throw Error(ErrorCode::kInvalidArgument, rank,
                message(rank, kActivity,
                        concat("the group has ", ranks, " ranks; give from 1 to ", kMaxRanks,
                               ", a rank among them, and an all-gather")));
  }
  try {
    impl_.reset(new Impl(runtime::connect(transport::Bootstrap(rank, ranks, all_gather), options),
                         options.interrupted));
  } catch (const transport::StartupFailure& error) {
    throw Error(ErrorCode::kSystem, error.culprit(),
                message(rank, kActivity, concat("on rank ", error.culprit(), ": ", error.what())));
  } catch (const Failure& error) {
    throw Error(ErrorCode::kSystem, rank, message(rank, kActivity, error.what()));
  }
}

/// A child has none of the threads that the destructor would wait for, and must not end the
/// parent's connections.
void Communicator::Close::operator()(Impl* impl) const {
  if (!impl->inherited()) delete impl;
}

Communicator::Impl& Communicator::own() const {
  if (!inherited()) return *impl_;
  throw Error(ErrorCode::kInvalidArgument, rank(),
              message(rank(), "forked child",
                      "the communicator belongs to the parent process; make its calls there"));
}

Communicator::~Communicator() = default;
Communicator::Communicator(Communicator&&) noexcept = default;
Communicator& Communicator::operator=(Communicator&&) noexcept = default;

int Communicator::rank() const { return impl_->context().rank; }
int Communicator::ranks() const { return impl_->context().ranks; }
int Communicator::ranks_per_node() const { return impl_->context().local_ranks(); }
NodeLink Communicator::link() const { return impl_->link(); }
Backend Communicator::backend() const { return impl_->backend(); }
Stream Communicator::stream() const {
  impl_->executor().share_stream();
  return impl_->executor().stream();
}
std::size_t Communicator::heap_bytes() const { return impl_->heap().bytes(); }

std::size_t Communicator::reserved_bytes() const { return impl_->reserved_bytes(); }

std::shared_ptr<void> Communicator::allocate_in_heap(std::size_t bytes) {
  // A peer that missed a deadline may still write, so after a failure no block is given out again.
  return own().failed() ? nullptr : impl_->heap().allocate(bytes);
}

std::shared_ptr<void> Communicator::allocate(std::size_t bytes) {
  if (auto block = allocate_in_heap(bytes)) return block;
  return impl_->translate(
      "allocate", [&] { return impl_->executor().allocate(std::max<std::size_t>(bytes, 1)); });
}

bool Communicator::in_heap(const void* data, std::size_t bytes) const {
  return impl_->heap().offset_of(data, bytes) != protocol::kNotInHeap;
}

void Communicator::layout(const ExpertIds& ids, std::int64_t tokens, int experts,
                          const LayoutOutput& output, const Launch& launch) {
  own().local_call("layout", [&] {
    impl_->start(runtime::layout_task(impl_->context(), ids, tokens, experts, output), launch);
    impl_->finish(/*writes_too=*/false);
  });
}

void Communicator::list_experts(const RoutingMap& map, const ExpertLists& lists,
                                const Launch& launch) {
  own().local_call("dispatch",
                   [&] { impl_->start(runtime::list_experts_task(map, lists), launch); });
}

void Communicator::spread_weights(const Handle& handle, const float* weights, float* probs,
                                  const Launch& launch) {
  own().local_call("combine", [&] {
    impl_->start(runtime::spread_weights_task(impl_->context(), handle, weights, probs), launch);
  });
}

std::size_t Communicator::handle_bytes(const Routing& routing) const {
  try {
    return protocol::throughput::Routes::at(nullptr,
                                            runtime::route_shape(impl_->context(), routing))
        .bytes;
  } catch (const BadArgument&) {
    return kRowAlignment;  // `plan` reports it, and unlike this call it can tell the peers.
  }
}

Handle Communicator::plan(const Routing& routing, void* memory, const Launch& launch) {
  return own().call(Operation::kPlan, launch, [&] { return impl_->plan(routing, memory, launch); });
}

void Communicator::await_counts(Handle& handle) {
  own().local_call("dispatch", [&] { impl_->await_counts(handle); });
}

void Communicator::dispatch(const Handle& handle, const DispatchInput& input,
                            const DispatchOutput& output, const Launch& launch) {
  own().call(Operation::kDispatch, launch, [&] {
    impl_->dispatch(runtime::dispatch_task(impl_->context(), impl_->heap(), handle, input, output),
                    launch);
  });
}

void Communicator::combine(const Handle& handle, const CombineInput& input,
                           const CombineOutput& output, const Launch& launch) {
  own().call(Operation::kCombine, launch, [&] {
    impl_->transfer(runtime::combine_task(impl_->context(), impl_->heap(), handle, input, output),
                    launch);
  });
}

std::size_t Communicator::balance_bytes(int experts, int replicas) const {
  try {
    return runtime::balance_bytes(impl_->context(), experts, replicas);
  } catch (const BadArgument&) {
    return kRowAlignment;  // The plan reports it, as above.
  }
}

Balance Communicator::plan_balance(const BalanceInput& input, void* memory,
                                   const BalanceOutput& output, const Launch& launch) {
  return own().call(Operation::kBalance, launch, [&] {
    const auto args = runtime::balance_task(impl_->context(), input, memory, output);
    impl_->run(args, launch);
    return Balance{memory, input.experts, input.replicas, args.physical.per_rank() * ranks(),
                   args.physical.first_slot};
  });
}

void Communicator::fetch_weights(const Balance& balance, const ExpertShape& shape,
                                 const void* weights, void* slots, const Launch& launch) {
  own().call(Operation::kDispatch, launch, [&] {
    impl_->dispatch(
        runtime::fetch_task(impl_->context(), impl_->heap(), balance, shape, weights, slots),
        launch);
  });
}

void Communicator::return_gradients(const Balance& balance, const ExpertShape& shape,
                                    const WeightGradients& gradients, void* sums,
                                    const Launch& launch) {
  own().call(Operation::kCombine, launch, [&] {
    impl_->transfer(
        runtime::return_task(impl_->context(), impl_->heap(), balance, shape, gradients, sums),
        launch);
  });
}

std::size_t Communicator::low_latency_handle_bytes(const LowLatencyHandle& handle) const {
  try {
    return protocol::low_latency::Routes::at(nullptr, runtime::shape_of(ranks(), handle)).bytes;
  } catch (const BadArgument&) {
    return kRowAlignment;  // The dispatch reports it, as above.
  }
}

Ticket Communicator::low_latency_dispatch(const LowLatencyHandle& handle,
                                          const LowLatencyDispatchInput& input,
                                          const LowLatencyDispatchOutput& output,
                                          const Launch& launch) {
  return own().call(Operation::kLowLatencyDispatch, launch, [&] {
    return impl_->send(runtime::low_latency_task(impl_->context(), handle, input, output), launch);
  });
}

Ticket Communicator::low_latency_combine(const LowLatencyHandle& handle,
                                         const LowLatencyCombineInput& input,
                                         const LowLatencyCombineOutput& output,
                                         const Launch& launch) {
  return own().call(Operation::kLowLatencyCombine, launch, [&] {
    return impl_->send(runtime::low_latency_task(impl_->context(), handle, input, output), launch);
  });
}

void Communicator::receive(Ticket ticket, const Launch& launch) {
  own().receive(ticket, launch, /*wanted=*/true);
}

void Communicator::discard(Ticket ticket, const Launch& launch) {
  own().receive(ticket, launch, /*wanted=*/false);
}

void Communicator::set_mask(int rank, bool masked, const Launch& launch) {
  own().change_masks({masked ? MaskArgs::kMask : MaskArgs::kUnmask, rank}, launch,
                     [&] { runtime::expect_range("the rank", rank, 0, ranks() - 1); });
}

void Communicator::clear_masks(const Launch& launch) {
  own().change_masks({MaskArgs::kClear}, launch, [] {});
}

void Communicator::rejoin(const Launch& launch) {
  own().change_masks({MaskArgs::kRejoin}, launch, [] {});
}

void Communicator::read_masks(std::int32_t* masked, const Launch& launch) {
  own().change_masks({MaskArgs::kRead, 0, masked}, launch,
                     [&] { runtime::expect_array("the output", masked, ranks(), 4); });
}

std::string Communicator::dump() const { return own().dump(); }

void Communicator::refuse(std::string_view reason, const Launch& launch, Collective call) {
  constexpr std::array kOperations{Operation::kDispatch, Operation::kCombine,
                                   Operation::kLowLatencyDispatch, Operation::kLowLatencyCombine};
  own().call(kOperations.at(static_cast<std::size_t>(call)), launch,
             [&] { impl_->refuse(reason, launch); });
}

void Communicator::check() const { own().check(); }

void Communicator::wait_for_calls() { own().wait_for_calls(); }

void Communicator::synchronize() { own().synchronize(); }

std::uint64_t Communicator::launches() const {
  return own().context().host_status->launches.read();
}

bool Communicator::inherited() const { return impl_->inherited(); }

void Communicator::abort() noexcept {
  if (!inherited()) impl_->abort();
}

std::uint64_t Communicator::bytes_between_ranks() {
  return own().read(impl_->context().state().bytes_between_ranks) + bytes_between_nodes();
}

std::uint64_t Communicator::bytes_between_nodes() {
  return own().read(impl_->context().state().network.bytes);
}

}  // namespace shuttle
