// NVSHMEM's host library, found at run time: Shuttle must load on a machine that has none.
#pragma once

#include <nvshmem_host.h>

#include <functional>
#include <string>

#include "common/failure.hpp"

namespace shuttle::transport::nvshmem {

#define SHUTTLE_NVSHMEM_FUNCTIONS(X)    \
  X(nvshmemx_vendor_get_version_info)   \
  X(nvshmemx_init_status)               \
  X(nvshmemx_get_uniqueid)              \
  X(nvshmemx_set_attr_uniqueid_args)    \
  X(nvshmemx_hostlib_init_attr)         \
  X(nvshmemx_culibrary_init)            \
  X(nvshmemx_buffer_register_symmetric) \
  X(nvshmem_barrier_all)                \
  X(nvshmem_ptr)

struct Library {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name being declared.
#define SHUTTLE_DECLARE(name) decltype(&::name) name;
  SHUTTLE_NVSHMEM_FUNCTIONS(SHUTTLE_DECLARE)
#undef SHUTTLE_DECLARE
  std::string version;  // Such as "3.4.5".
};

/// Throws a Failure unless it is of the kernels' minor release. NVSHMEM promises more, but 3.5
/// transposed the table of queue pairs that the kernels of 3.4 read.
Library library_of(const std::function<void*(const char* name)>& symbol);
/// The process's own. Throws a Failure if there is none that suits the kernels.
const Library& library();

/// A reason why NVSHMEM cannot serve. The other port always remains as a remedy.
inline Failure refusal(const std::string& problem, const std::string& remedy = "") {
  return {problem, concat(remedy, remedy.empty() ? "" : ", or ", "set SHUTTLE_NETWORK=libfabric")};
}

}  // namespace shuttle::transport::nvshmem
