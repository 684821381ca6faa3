#pragma once

#include "protocol/throughput/combine/add_parts.hpp"

struct CUstream_st;

namespace shuttle::cuda_backend {

/// On the current device. It waits for no peer, so it may take every SM.
void add_parts(const protocol::throughput::Parts& parts, CUstream_st* stream);

}  // namespace shuttle::cuda_backend
