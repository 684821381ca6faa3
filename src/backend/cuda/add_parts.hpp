#pragma once

#include "protocol/throughput/combine/add_parts.hpp"

struct CUstream_st;

namespace shuttle::gpu {

/// On the current device. It waits for no peer, so it may take every SM.
void add_parts(const backend::Parts& parts, CUstream_st* stream);

}  // namespace shuttle::gpu
