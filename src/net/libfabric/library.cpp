#include "net/libfabric/library.hpp"

#include <dlfcn.h>

#include <csignal>
#include <mutex>

namespace shuttle::transport::libfabric {
namespace {

constexpr std::uint32_t kOldest = FI_VERSION(1, 17);
constexpr const char* kInstall =
    "install libfabric 1.17 or later (libfabric1 on Debian and Ubuntu), or add its folder to "
    "LD_LIBRARY_PATH";

/// Debian's libfabric links to PSM, which takes these signals over as it loads. Ctrl-C would then
/// end a Python program without running its handlers.
class KeptSignals {
 public:
  KeptSignals() {
    for (std::size_t i = 0; i < kSignals.size(); ++i) ::sigaction(kSignals[i], nullptr, &kept_[i]);
  }
  KeptSignals(const KeptSignals&) = delete;
  KeptSignals& operator=(const KeptSignals&) = delete;
  ~KeptSignals() {
    for (std::size_t i = 0; i < kSignals.size(); ++i) ::sigaction(kSignals[i], &kept_[i], nullptr);
  }

 private:
  static constexpr std::array kSignals{SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT};
  std::array<struct sigaction, kSignals.size()> kept_{};
};

void* open_file(const char* file) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (void* loaded = ::dlopen(file, RTLD_NOW | RTLD_NOLOAD)) return loaded;
  const KeptSignals kept;
  if (void* loaded = ::dlopen(file, RTLD_NOW | RTLD_LOCAL)) return loaded;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps a message for each thread.
  throw Failure(concat("cannot load libfabric: ", ::dlerror()), kInstall);
}

}  // namespace

Library Library::load(const char* file) {
  void* handle = open_file(file);
  // A symbol's default version takes the structures of the library's own release. These take those
  // of 1.17, with which every later release's begin.
  const auto look_up = [&]<typename Function>(Function& function, const char* name,
                                              const char* abi) {
    function = reinterpret_cast<Function>(::dlvsym(handle, name, abi));
    if (function == nullptr) throw Failure(concat(file, " lacks ", name, "@", abi), kInstall);
  };
  Library library{};
  decltype(&::fi_version) version = nullptr;
  look_up(version, "fi_version", "FABRIC_1.0");
  library.version = version();
  if (library.version < kOldest) {
    throw Failure(concat("libfabric ", FI_MAJOR(library.version), ".", FI_MINOR(library.version),
                         " is too old"),
                  kInstall);
  }
  look_up(library.getinfo, "fi_getinfo", "FABRIC_1.3");
  look_up(library.dupinfo, "fi_dupinfo", "FABRIC_1.3");
  look_up(library.freeinfo, "fi_freeinfo", "FABRIC_1.3");
  look_up(library.fabric, "fi_fabric", "FABRIC_1.1");
  look_up(library.strerror, "fi_strerror", "FABRIC_1.0");
  return library;
}

}  // namespace shuttle::transport::libfabric
