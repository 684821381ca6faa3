#include "backend/cuda/nvtx.hpp"

#include <nvtx3/nvToolsExt.h>

namespace shuttle::cuda_backend {
namespace {

nvtxDomainHandle_t domain() {
  static auto* const kDomain = nvtxDomainCreateA("shuttle");
  return kDomain;
}

}  // namespace

NvtxRange::NvtxRange(const char* name) {
  nvtxEventAttributes_t event{};
  event.version = NVTX_VERSION;
  event.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  event.messageType = NVTX_MESSAGE_TYPE_ASCII;
  event.message.ascii = name;
  nvtxDomainRangePushEx(domain(), &event);
}

NvtxRange::~NvtxRange() { nvtxDomainRangePop(domain()); }

}  // namespace shuttle::cuda_backend
