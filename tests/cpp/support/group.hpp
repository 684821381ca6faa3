// Runs a test's body as ranks that are threads of this process.
//
// On a GPU their kernels wait for each other, and allocating or freeing may wait for all kernels.
// So a body allocates only between barriers, and frees nothing while a rank may be in a call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shuttle/communicator.hpp"
#include "support/device.hpp"

namespace shuttle::test {

inline constexpr std::size_t kMiB = std::size_t{1} << 20U;

#ifdef __SANITIZE_THREAD__
inline constexpr bool kThreadSanitizer = true;
#else
inline constexpr bool kThreadSanitizer = false;
#endif
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
inline constexpr bool kSanitized = true;
#else
inline constexpr bool kSanitized = false;
#endif

/// Why a test of more than 8 ranks is skipped on a GPU.
inline constexpr const char* kTooFewQueues = "one CUDA context has too few hardware queues";

/// The smallest window, and a timeout of 20 s unless `SHUTTLE_TIMEOUT` is set.
Options test_options(std::size_t heap_bytes = 4 * kMiB);

enum class Place : std::uint8_t {
  kOrdinary,
  kHeap,   // Or ordinary memory, once the heap is full.
  kExact,  // Ordinary, and an output has no guards, which would hide a read from a sanitizer.
};

class Meeting;

class Rank {
 public:
  Rank(int index, Meeting& meeting) : index_(index), meeting_(&meeting) {}

  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] AllGather all_gather() const;
  void barrier() const;

  /// Collective. The new communicator takes the place of any earlier one.
  void connect(const Options& options);
  /// For a rank that runs alone.
  void connect(int ranks, const AllGather& all_gather, const Options& options);
  /// Ends the communicators now, and not with the group.
  void disconnect() { communicators_.clear(); }
  [[nodiscard]] Communicator& communicator() { return communicators_.back(); }
  [[nodiscard]] Launch launch() const { return {.stream = device_.stream(), .sms = sms_}; }
  void set_sms(int sms) { sms_ = sms; }

  /// Memory that holds `contents` and lasts as long as the group. Null if there are none.
  [[nodiscard]] std::byte* store(const Bytes& contents, Place place = Place::kOrdinary);
  [[nodiscard]] const float* store_floats(const std::vector<float>& values) {
    return reinterpret_cast<const float*>(store(to_bytes(values)));
  }
  /// Collective. Frees all that was stored.
  void free_memory();

 private:
  int index_;
  Meeting* meeting_;
  int sms_ = 2;
  Device device_;
  std::vector<std::shared_ptr<void>> memory_;
  std::list<Communicator> communicators_;
};

using Body = std::function<void(Rank&)>;

/// An exception that leaves `body` fails the test.
void run_unconnected(int ranks, const Body& body);
/// On this thread, for a rank whose peers are other processes. Its barriers wait for nobody.
void run_alone(int index, const Body& body);
void run_ranks(int ranks, const Body& body, const Options& options = test_options());

struct ExpectedError {
  ErrorCode code;
  std::optional<int> culprit;        // Absent if ranks may name different ones.
  std::vector<std::string> phrases;  // That its message must hold.
};

void expect_error(const ExpectedError& expected, const std::function<void()>& action);
/// Also synchronizes, because a GPU reports a fault only after the call has returned.
void expect_failure(Rank& rank, const ExpectedError& expected, const std::function<void()>& call);

/// Sets an environment variable for a scope. Make it while no ranks run.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value);
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable();

 private:
  const char* name_;
  std::optional<std::string> before_;
};

}  // namespace shuttle::test
