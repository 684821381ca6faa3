// Shuttle's C++ API. Pointers are device pointers on the CUDA back end, and arrays are row-major
// and contiguous unless strides are given. A pointer to no elements may be null.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shuttle/balance.hpp"
#include "shuttle/error.hpp"
#include "shuttle/low_latency.hpp"
#include "shuttle/network.hpp"
#include "shuttle/types.hpp"

// CUDA's own names for these, so that this header needs none of CUDA's.
struct CUstream_st;
struct CUevent_st;

namespace shuttle {

using Stream = CUstream_st*;  // cudaStream_t
using Event = CUevent_st*;    // cudaEvent_t

/// Gathers `mine` from every rank into `all`, in rank order. Only the constructor calls it.
using AllGather = std::function<void(std::span<const std::byte> mine, std::span<std::byte> all)>;

enum class Backend : std::uint8_t { kCpu, kCuda };

/// Where the memory lies that the ranks of a node share.
enum class NodeLink : std::uint8_t {
  kPeer,    // In the GPUs of one host, which have peer access.
  kFabric,  // In the GPUs of several hosts, which multi-node NVLink joins.
  kHost,    // In host memory: on the CPU, and for GPUs without peer access.
};

/// `SHUTTLE_BACKEND` if it is set; otherwise CUDA where there is a GPU, and else the CPU.
Backend default_backend();

struct Options {
  std::optional<Backend> backend{};         // Default: `default_backend()`.
  std::optional<std::size_t> heap_bytes{};  // Default: `SHUTTLE_HEAP_BYTES`, or 1 GiB. May be 0.
  /// At least 4 MiB, and the same on every rank. Default: 32 MiB, or 128 across nodes; with staging
  /// and no heap, 4 MiB or 32 KiB for each rank, whichever is more. Without peer access, one node
  /// takes at most 8 MiB.
  std::optional<std::size_t> window_bytes{};
  std::size_t staging_bytes = 0;            // For low-latency calls; the same on every rank.
  std::optional<double> timeout_seconds{};  // Default: `SHUTTLE_TIMEOUT`, or 1800; masks: 100.
  double warning_seconds = 30;              // How often a wait names the late rank on stderr.
  /// Whether hosts that NVLink joins may be one node. Default: `SHUTTLE_ALLOW_MNNVL`, or `!masks`.
  std::optional<bool> allow_mnnvl{};
  Stream stream = nullptr;  // The communication stream. Default: a new one.
  NetworkOptions network{};
  /// A thread that has waited long for peers calls this from time to time. True aborts. Of
  /// this communicator's methods it may call `abort` and `dump`.
  std::function<bool()> interrupted{};
  /// Low-latency calls mask a rank that is lost, and go on without it. The same on every rank.
  bool masks = false;
  /// A fault in a captured call ends the process, before later work on the stream can use its
  /// results. Default: `SHUTTLE_EXIT_ON_GRAPH_FAULT`, or true.
  std::optional<bool> exit_on_graph_fault{};
  /// On a GPU a call fails after it has returned. If this is set, the call then holds its stream,
  /// so that no later work sees its results, until this has returned. It runs once, on a thread of
  /// its own, and gets the call's number as `launches` counts. If it throws, or takes more than 5
  /// s, the process ends with status 70.
  std::function<void(const Error&, std::uint64_t launch)> on_fault{};
  /// Whether `on_fault` is used. Default: `SHUTTLE_ASYNC_ERRORS`, or true.
  std::optional<bool> async_errors{};
  /// It gets up to 3 s, on a thread of its own, before Shuttle ends the process. C's streams are
  /// flushed in any case.
  std::function<void()> before_exit{};
  /// A promise that nothing else is queued on `stream` until `Communicator::stream` has been
  /// called. Calls then need not ask CUDA whether they have any such work to follow.
  bool exclusive_stream = false;
  /// If every rank sets this, the first plan, dispatch or combine that is not refused makes the
  /// heap, and the host waits for the peers in it. If any rank cannot get the memory, it warns, and
  /// no rank ever has a heap. Nor if that call is captured, on which ranks must agree.
  bool defer_heap = false;
  /// If this is false on any rank, rows pass through pinned host memory and no rank has a heap, as
  /// when GPUs cannot map each other. Ranks that all set it to false may differ in their back end.
  /// Default: `SHUTTLE_PEER_ACCESS`, or true.
  std::optional<bool> peer_access{};
};

/// The calls that peers count on. A plan of either kind is the start of a dispatch. Fetching
/// weights is a dispatch, and returning their gradients is a combine.
enum class Collective : std::uint8_t {
  kDispatch,
  kCombine,
  kLowLatencyDispatch,
  kLowLatencyCombine,
};

/// How one call is ordered with the caller's work. The CPU back end finishes every call before it
/// returns, and reads only `sms` and `send_only`.
struct Launch {
  Stream stream = nullptr;  // The caller's stream.
  Event after = nullptr;    // Start after this alone, not after all work queued on `stream`.
  Event done = nullptr;     // Recorded when the results are complete.
  bool wait = true;         // Whether `stream` waits for the results.
  /// The most SMs to use. By default a large call that overlaps nothing takes all, as does a
  /// low-latency call, and any other 16. Through host memory no call takes more than 4. On the CPU
  /// it counts threads, 1 by default.
  int sms = 0;
  bool send_only = false;  // Low-latency calls: leave the rest to `receive`.
};

struct LayoutOutput {
  std::int32_t* tokens_per_rank = nullptr;    // [ranks]
  std::int32_t* tokens_per_expert = nullptr;  // [experts]; counts each slot.
  bool* token_in_rank = nullptr;              // [tokens, ranks]
  std::int32_t* tokens_per_node = nullptr;    // Optional, [ranks / ranks_per_node].
};

/// A routing with a column for each expert, as Megatron-Core keeps it.
struct RoutingMap {
  const bool* chosen = nullptr;  // [tokens, experts]
  const float* probs = nullptr;  // Optional, [tokens, experts]; read only where chosen.
  std::int64_t tokens = 0;
  int experts = 0;
};

/// Each token's experts in ascending order, and then -1.
struct ExpertLists {
  std::int64_t* ids = nullptr;  // [tokens, topk]
  float* weights = nullptr;     // With probs, [tokens, topk]; 0 beside -1.
  int topk = kMaxTopK;
};

/// Quantisation scales, [tokens, columns]. Strides count elements.
struct Scales {
  const void* data = nullptr;
  Type type = Type::kFloat32;
  std::int64_t columns = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 1;
};

struct DispatchInput {
  const void* x = nullptr;  // [tokens, hidden]
  std::int64_t hidden = 0;
  Type type = Type::kBFloat16;
  std::optional<Scales> scales{};
  std::optional<ExpertIds> ids{};         // Rank-major: ids to send along.
  std::optional<const float*> weights{};  // [tokens, topk]; rank-major output needs `ids` too.
  /// Whether a backward pass is to follow. That is collective too, so ranks must agree on it.
  bool backward = false;
  /// Quantises bfloat16 rows without `scales` as they leave, with the bits of a low-latency
  /// dispatch. The output's scales are then [rows, words]. The same on every rank.
  Quantization quantization = Quantization::kNone;
  const float* global_scale = nullptr;  // One float, for NVFP4. Ranks need not agree on it.
};

/// What happens when a rank has more rows than its `max_rows`.
enum class Overflow : std::uint8_t {
  kError,
  /// The rows that would lie past `max_rows`, rounded down to the alignment, are not sent. The plan
  /// and all calls with its handle behave as if their tokens had not chosen those experts.
  kDrop,
};

struct Routing {
  std::int64_t tokens = 0;
  int experts = 0;
  std::optional<ExpertIds> ids{};
  Order order = Order::kRankMajor;
  int alignment = 1;  // Expert-major: each expert's rows start at a multiple of this.
  /// The rows of a worst-case output. With it, `plan` does not wait and can be captured in a graph.
  std::optional<std::int64_t> max_rows{};
  /// Without `max_rows`: `plan` returns at once, and `await_counts` completes its handle.
  bool defer_counts = false;
  /// Rank-major: [tokens, ranks]. It decides the routing, whatever the ids say.
  std::optional<const bool*> token_in_rank{};
  /// Rank-major: [experts]. Reported to the receivers instead of a count of the ids.
  std::optional<const std::int32_t*> tokens_per_expert{};
  /// What will be dispatched, if that is known. A bad one, or one that differs between ranks, then
  /// fails the plan, which the host may wait for, and not the dispatch, which it never does.
  std::optional<DispatchInput> payload{};
  /// For this rank's own rows; ranks need not agree. `kDrop` needs `max_rows`, and goes without
  /// `tokens_per_expert`. A peer's, like a combine's `order_by`, is used as it is given.
  Overflow overflow = Overflow::kError;
  bool* overflowed = nullptr;  // Optional: gets whether any rank of the group dropped a row.
  std::int32_t* overflowed_here = nullptr;  // Optional: gets 1 if this rank did, and else 0.
};

/// A planned routing. It lives in the caller's memory, can be used any number of times and in any
/// order, and works with any communicator of the same ranks and nodes.
struct Handle {
  void* memory = nullptr;
  std::int64_t tokens = 0;
  int experts = 0;
  int topk = 0;
  Order order = Order::kRankMajor;
  int alignment = 1;
  /// Of dispatch's output and combine's input. A combine needs none after the last token's.
  std::int64_t rows = 0;
  /// Expert-major: the caller supplies [rows, topk] before the first dispatch, which fills it in.
  std::int32_t* token_rows = nullptr;

  // What `plan` found. Later calls read none of these.
  int local_experts = 0;
  const std::int32_t* counts = nullptr;       // [local_experts]: entries received, unaligned.
  const std::int32_t* source_ends = nullptr;  // [s][d]: tokens that d receives from ranks 0..s.
  std::vector<std::int32_t> host_counts{};    // A copy of `counts`; empty with `max_rows`.
};

/// Makes a dispatch the backward pass of a combine with factors. Ranks need not agree on this. The
/// handle's `rows` must be those of that combine's input.
struct RowFactors {
  const float* factors = nullptr;  // [rows]: each row is multiplied by its own as it arrives.
  /// Optional, and both or neither: the combine's input, and [rows] for the dot product of each of
  /// its rows with the row that arrives, before that is multiplied. Padding gets zeros.
  const void* combined_rows = nullptr;
  float* gradients = nullptr;
};

/// In rank-major order, peers write `x` in place if it lies in the heap. So that they can, `scales`
/// should lie there too if it has more than a few megabytes. Otherwise this rank pulls its rows.
struct DispatchOutput {
  void* x = nullptr;                      // [rows, hidden]
  void* scales = nullptr;                 // [rows, columns]
  void* ids = nullptr;                    // [rows, topk]: the local expert, or -1.
  float* weights = nullptr;               // [rows, topk], 0 beside -1; expert-major: [rows].
  std::int32_t* source_tokens = nullptr;  // Optional, [rows]: each row's index on its source.
  // Optional: copies of the handle's, which the caller may change.
  std::int32_t* counts = nullptr;
  std::int32_t* source_ends = nullptr;
  std::int32_t* total_counts = nullptr;  // Optional, [local_experts]; the counts are added to it.
  /// For a handle that still awaits its counts, and whose `rows` the caller has set to a guess. If
  /// the plan finds more, the call does nothing: dispatch again after `await_counts`. Otherwise the
  /// rows that are left over hold zeros in every output. Ranks need not agree on this.
  bool tentative = false;
  bool clear_spare_rows = false;  // Those of a `max_rows` output that no token fills.
  std::optional<RowFactors> factors{};
  /// Unless this is 0, `scales` is column-major, with this many elements from one column to the
  /// next: at least `rows`. Ranks need not agree on this.
  std::int64_t scale_column_stride = 0;
  std::int64_t* padded_counts = nullptr;  // Optional: `counts`, rounded up to the alignment.
};

/// Where a combine may add and round a token's rows before they reach its origin.
enum class PartialSums : std::uint8_t {
  kAll,      // In each rank, and then in each node.
  kInRanks,  // Each rank's sum returns by itself.
  /// Each row returns by itself, and the origin weighs and adds them, and rounds once. Expert-major
  /// rows are added in the order of their top-k slots. With distinct ids the bits are then those of
  /// a low-latency combine, for any ranks, nodes and placement.
  kNone,
};

struct CombineInput {
  const void* x = nullptr;  // [rows, hidden]. Peers read it in place if it lies in the heap.
  std::int64_t hidden = 0;
  Type type = Type::kBFloat16;
  std::optional<const float*> weights{};  // Shaped as dispatch gave them; summed slot by slot.
  int topk = 0;                           // Columns of the weights that come out.
  std::array<const void*, 2> biases{};    // Each null or [tokens, hidden].
  /// The plan's ids. With them, ranks and nodes are added in the order of the last slot that names
  /// one of their experts. They change nothing but that order.
  std::optional<ExpertIds> order_by{};
  bool backward = false;  // As in dispatch.
  /// [rows]. Each row is multiplied by its own and then added, both in FP32 and not fused. With
  /// partial sums the experts' rank does that and rounds once, and peers never read `x` in place.
  std::optional<const float*> factors{};
  /// The same on every rank. Unless it is `kAll`, no token may have gone to more ranks than top-k.
  PartialSums partial_sums = PartialSums::kAll;
};

struct CombineOutput {
  void* x = nullptr;         // [tokens, hidden]
  float* weights = nullptr;  // [tokens, topk]
};

/// One rank's end of an expert-parallel group. Expert e lives on rank e * ranks / experts.
///
/// The constructor, the plans, and the dispatches and combines are collective: every rank makes
/// them in the same order. A failure between ranks is final. The failed call leaves NaN, -1 ids and
/// zero counts, the next call that sees it throws, and so does every later one.
///
/// In a forked child every call throws, and the destructor does nothing.
class Communicator {
 public:
  /// Binds the current CUDA device.
  Communicator(int rank, int ranks, const AllGather& all_gather, const Options& options = {});
  /// Waits for this rank's calls. Ranks may end in any order.
  ~Communicator();
  Communicator(Communicator&&) noexcept;
  Communicator& operator=(Communicator&&) noexcept;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  [[nodiscard]] int rank() const;
  [[nodiscard]] int ranks() const;
  /// Nodes are equal blocks of consecutive ranks.
  [[nodiscard]] int ranks_per_node() const;
  [[nodiscard]] NodeLink link() const;
  [[nodiscard]] Backend backend() const;
  [[nodiscard]] Stream stream() const;
  [[nodiscard]] std::size_t heap_bytes() const;
  /// What this rank holds besides: its signals, window, staging and network buffers.
  [[nodiscard]] std::size_t reserved_bytes() const;

  /// Memory from the heap, or null if no free block is large enough. It stays valid after the
  /// communicator is gone. Release it only when the work that uses it has finished.
  [[nodiscard]] std::shared_ptr<void> allocate_in_heap(std::size_t bytes);
  /// The same, but falls back to ordinary memory of the back end.
  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes);
  [[nodiscard]] bool in_heap(const void* data, std::size_t bytes) const;

  /// Counts where this rank's tokens go. Local, and not needed before `plan`.
  void layout(const ExpertIds& ids, std::int64_t tokens, int experts, const LayoutOutput& output,
              const Launch& launch = {});

  /// Makes the ids and weights that `plan` and `dispatch` take. It is local, but a token with more
  /// than `topk` experts fails the plan that follows.
  void list_experts(const RoutingMap& map, const ExpertLists& lists, const Launch& launch = {});
  /// The way back, which is local too: from a combine's `weights`, [tokens, topk], it makes
  /// `probs`, [tokens, experts], with zeros for experts that got no row. The handle is
  /// expert-major. If several slots name one expert, any one of them counts.
  void spread_weights(const Handle& handle, const float* weights, float* probs,
                      const Launch& launch = {});

  /// The size of the memory that `plan` needs for its handle.
  [[nodiscard]] std::size_t handle_bytes(const Routing& routing) const;
  /// Gives every token its rows. Without `max_rows`, the host waits for the counts.
  [[nodiscard]] Handle plan(const Routing& routing, void* memory, const Launch& launch = {});

  /// Waits for the latest plan, which deferred its counts, and fills in `rows` and `host_counts`.
  void await_counts(Handle& handle);

  /// Carries each token to the ranks of its experts.
  void dispatch(const Handle& handle, const DispatchInput& input, const DispatchOutput& output,
                const Launch& launch = {});

  /// Brings rows back and adds, in FP32, the biases and then the rows by ascending rank. Across
  /// nodes, each node's rows are first added and rounded, and then the nodes are added in order.
  void combine(const Handle& handle, const CombineInput& input, const CombineOutput& output,
               const Launch& launch = {});

  /// The size of the memory that `plan_balance` needs.
  [[nodiscard]] std::size_t balance_bytes(int experts, int replicas) const;
  /// Chooses the replicas for one batch, and the rows that each takes. Every rank finds the same
  /// ones, and the host does not wait.
  [[nodiscard]] Balance plan_balance(const BalanceInput& input, void* memory,
                                     const BalanceOutput& output, const Launch& launch = {});
  /// Fills `slots`, [replicas, elements], from the owners' `weights`, [local experts, elements].
  /// Empty slots get zeros.
  void fetch_weights(const Balance& balance, const ExpertShape& shape, const void* weights,
                     void* slots, const Launch& launch = {});
  /// Fills `sums`, [local experts, elements]. It adds, in FP32, the owner's gradient and then those
  /// of the expert's replicas by ascending rank, and rounds once. Across nodes it first adds and
  /// rounds the replicas'.
  void return_gradients(const Balance& balance, const ExpertShape& shape,
                        const WeightGradients& gradients, void* sums, const Launch& launch = {});

  /// The size of the memory that `handle` needs.
  [[nodiscard]] std::size_t low_latency_handle_bytes(const LowLatencyHandle& handle) const;

  /// Carries each token to its experts, with no wait on the host. With `launch.send_only` it waits
  /// for no peer either, and returns a ticket. A call is refused while the call before the last
  /// one has not been received.
  Ticket low_latency_dispatch(const LowLatencyHandle& handle, const LowLatencyDispatchInput& input,
                              const LowLatencyDispatchOutput& output, const Launch& launch = {});

  /// Brings the rows back. Each is multiplied by its weight and then added, in FP32 and in slot
  /// order, and the sum is rounded once.
  Ticket low_latency_combine(const LowLatencyHandle& handle, const LowLatencyCombineInput& input,
                             const LowLatencyCombineOutput& output, const Launch& launch = {});

  /// Completes a call that only sent. Ranks need not receive two calls in the same order.
  void receive(Ticket ticket, const Launch& launch = {});

  /// Takes the place of `receive` if the results are not wanted. Nothing is added to statistics and
  /// a combine writes nothing, but a dispatch still fills its handle and its other outputs. It is
  /// refused for a captured call, and for a combine with eager delivery.
  void discard(Ticket ticket, const Launch& launch = {});

  /// These four need `Options::masks`. They are local, and run in order with the other calls.
  void set_mask(int rank, bool masked, const Launch& launch = {});
  void clear_masks(const Launch& launch = {});
  /// Clears the masks too. Every rank calls it at the same point in the program, waits for it, and
  /// then enters a barrier with the others. Their next dispatches then belong together, even if
  /// some have made fewer.
  void rejoin(const Launch& launch = {});
  /// Fills `masked`, [ranks], with 1 for each rank that is masked and 0 for the others.
  void read_masks(std::int32_t* masked, const Launch& launch = {});

  /// Stands in for a collective call that this rank cannot make: ranks that do make it fail with
  /// `reason` instead of waiting. If every rank refuses the same `call`, the communicator stays
  /// usable; if they refuse different ones, the next call fails.
  void refuse(std::string_view reason, const Launch& launch = {},
              Collective call = Collective::kDispatch);

  /// Fails this rank. Any thread may call it, at any time: within 0.2 s it ends every wait for a
  /// peer, on the host and on the GPU. Peers that wait for this rank hear of it within 2 s.
  void abort() noexcept;

  /// This rank's last calls, waits, masks and failure, as JSON. Any thread may call it, at any
  /// time.
  [[nodiscard]] std::string dump() const;

  /// Throws if a call has failed by now.
  void check() const;
  /// Waits for this rank's calls, then checks.
  void wait_for_calls();
  /// The same, and also waits until their writes to other nodes have landed or the peer is lost.
  /// The process may then end at once. On the CPU every call does that before it returns.
  void synchronize();
  /// How many calls and parts of calls this rank has launched. Any thread may call it.
  [[nodiscard]] std::uint64_t launches() const;
  /// Whether this is a copy in a forked child.
  [[nodiscard]] bool inherited() const;
  /// The bytes that this rank has written to or read from other ranks so far. Synchronizes.
  [[nodiscard]] std::uint64_t bytes_between_ranks();
  /// The bytes that it has handed to the network so far, headers included. Synchronizes.
  [[nodiscard]] std::uint64_t bytes_between_nodes();

 private:
  class Impl;
  struct Close {
    void operator()(Impl* impl) const;
  };
  /// Throws in a forked child.
  [[nodiscard]] Impl& own() const;

  std::unique_ptr<Impl, Close> impl_;
};

}  // namespace shuttle
