#include "backend/cuda/nvtx.hpp"

#include <nvtx3/nvToolsExt.h>

namespace shuttle::gpu {
namespace {

nvtxDomainHandle_t domain() {
  static auto* const kDomain = nvtxDomainCreateA("shuttle");
  return kDomain;
}

}  // namespace

Range::Range(const char* name) {
  nvtxEventAttributes_t event{};
  event.version = NVTX_VERSION;
  event.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  event.messageType = NVTX_MESSAGE_TYPE_ASCII;
  event.message.ascii = name;
  nvtxDomainRangePushEx(domain(), &event);
}

Range::~Range() { nvtxDomainRangePop(domain()); }

}  // namespace shuttle::gpu
