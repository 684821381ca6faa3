#include "memory/clique.hpp"

#include <dlfcn.h>

namespace shuttle::transport {
namespace {

/// NVML's nvmlGpuFabricInfo_v2_t. Its header is an optional part of the CUDA toolkit.
struct FabricInfo {
  static constexpr std::uint8_t kCompleted = 3;

  std::uint32_t version = sizeof(FabricInfo) | 2U << 24U;
  std::array<std::uint8_t, 16> cluster{};
  int status = 0;  // Of the GPU's registration with the fabric, once that is completed.
  std::uint32_t clique = 0;
  std::uint8_t state = 0;
  std::uint32_t health = 0;
};
static_assert(sizeof(FabricInfo) == 36);

/// False if NVML lacks the function, as before driver 550, or if that fails.
template <typename... Arguments>
bool call_nvml(void* nvml, const char* name, Arguments... arguments) {
  auto* const function = reinterpret_cast<int (*)(Arguments...)>(::dlsym(nvml, name));
  return function != nullptr && function(arguments...) == 0;
}

}  // namespace

std::optional<Clique> find_clique(const char* pci_address, const char* library) {
  // It stays loaded. It counts its users, so the shutdown below ends no other's session.
  void* nvml = ::dlopen(library, RTLD_NOW | RTLD_LOCAL);
  if (nvml == nullptr || !call_nvml(nvml, "nvmlInit_v2")) return std::nullopt;
  void* gpu = nullptr;
  FabricInfo info;
  const bool answered = call_nvml(nvml, "nvmlDeviceGetHandleByPciBusId_v2", pci_address, &gpu) &&
                        call_nvml(nvml, "nvmlDeviceGetGpuFabricInfoV", gpu, &info);
  call_nvml(nvml, "nvmlShutdown");
  // The NVSwitch fabric of a single host completes too, with a UUID of zeros.
  if (!answered || info.state != FabricInfo::kCompleted || info.status != 0 ||
      info.cluster == Clique{}.cluster) {
    return std::nullopt;
  }
  return Clique{info.cluster, info.clique};
}

}  // namespace shuttle::transport
