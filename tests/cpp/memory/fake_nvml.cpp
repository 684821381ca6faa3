// A made-up NVML. A GPU's address is what it tells of its fabric: "state status cluster clique".
#include <cstdint>
#include <cstring>
#include <sstream>

namespace {

constexpr int kUninitialised = 1;
constexpr int kNotSupported = 3;
constexpr int kWrongVersion = 25;

thread_local int sessions = 0;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): these are NVML's names.
#pragma GCC visibility push(default)
extern "C" {

int nvmlInit_v2() { return ++sessions, 0; }
int nvmlShutdown() { return --sessions, 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char* address, const void** gpu) {
  *gpu = address;
  return sessions == 1 ? 0 : kUninitialised;
}

/// The offsets are those of nvml.h's nvmlGpuFabricInfo_v2_t.
int nvmlDeviceGetGpuFabricInfoV(const void* gpu, unsigned char* info) {
  std::uint32_t version = 0;
  std::memcpy(&version, info, sizeof(version));
  if (version != 0x02000024) return kWrongVersion;
  int state = 0;
  int status = 0;
  int cluster = 0;
  int clique = 0;
  std::istringstream text(static_cast<const char*>(gpu));
  if (!(text >> state >> status >> cluster >> clique)) return kNotSupported;
  std::memset(info + 4, cluster, 16);
  std::memcpy(info + 20, &status, 4);
  std::memcpy(info + 24, &clique, 4);
  info[28] = static_cast<unsigned char>(state);
  return 0;
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)
