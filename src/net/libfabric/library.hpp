// libfabric, loaded at run time: users get their site's build, and one node needs none. All of its
// calls but these few are inline, and go through the objects that these return.
#pragma once

#include <rdma/fabric.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "common/failure.hpp"

namespace shuttle::transport::libfabric {

struct Library {
  decltype(&::fi_getinfo) getinfo;
  decltype(&::fi_dupinfo) dupinfo;
  decltype(&::fi_freeinfo) freeinfo;
  decltype(&::fi_fabric) fabric;
  decltype(&::fi_strerror) strerror;
  std::uint32_t version;

  /// It stays loaded, since providers leave threads and hooks behind.
  static Library load(const char* file = "libfabric.so.1");

  /// Throws if `status`, which a call returned, is an error.
  void require(std::ptrdiff_t status, const std::string& action, const std::string& remedy) const {
    if (status >= 0) return;
    throw Failure(concat("libfabric cannot ", action, ": ", strerror(static_cast<int>(-status))),
                  remedy);
  }
};

/// Shuttle may ask for a later interface than its headers describe. The library then reads or
/// writes the members that a structure has gained since, and finds zeros here.
template <typename Structure>
struct Extended {
  Structure known{};
  std::array<std::byte, 64> later{};
};

struct Closer {
  template <typename Object>
  void operator()(Object* object) const {
    fi_close(&object->fid);
  }
};
template <typename Object>
using Owned = std::unique_ptr<Object, Closer>;

}  // namespace shuttle::transport::libfabric
