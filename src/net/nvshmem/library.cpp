#include "net/nvshmem/library.hpp"

#include <dlfcn.h>

#include <filesystem>
#include <vector>

#include "net/nvshmem/environment.hpp"

namespace shuttle::transport::nvshmem {
namespace {

std::string how_to_install() {
  return concat("install nvidia-nvshmem-cu", CUDART_VERSION / 1000,
                "==", NVSHMEM_VENDOR_MAJOR_VERSION, ".", NVSHMEM_VENDOR_MINOR_VERSION,
                ".*, point NVSHMEM_HOME at its folder (site-packages/nvidia/nvshmem)");
}

/// Where to look, in order. The library finds its plug-ins beside itself.
std::vector<std::filesystem::path> folders() {
  std::vector<std::filesystem::path> found;
  if (const auto home = variable("NVSHMEM_HOME")) found = {*home + "/lib", *home + "/lib64"};
  if (Dl_info self{}; ::dladdr(reinterpret_cast<void*>(&folders), &self) != 0) {
    // NVIDIA's Python package lies beside Shuttle's.
    const std::filesystem::path package = std::filesystem::path(self.dli_fname).parent_path();
    if (package.filename() == "shuttle_ep") {
      found.push_back(package.parent_path() / "nvidia/nvshmem/lib");
    }
  }
  found.emplace_back();  // The loader's own search.
  return found;
}

void* open_library() {
  const std::string name = concat("libnvshmem_host.so.", NVSHMEM_VENDOR_MAJOR_VERSION);
  // A second copy beside PyTorch's would hide whether NVSHMEM is in use.
  if (void* loaded = ::dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD)) return loaded;
  for (const std::filesystem::path& folder : folders()) {
    if (void* loaded = ::dlopen((folder / name).c_str(), RTLD_NOW)) return loaded;
  }
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread.
  throw refusal(concat("cannot load NVSHMEM: ", ::dlerror()), how_to_install());
}

template <typename Function>
void look_up(void* address, const char* name, Function& function) {
  function = reinterpret_cast<Function>(address);
  if (function == nullptr) throw refusal(concat("NVSHMEM lacks ", name), how_to_install());
}

}  // namespace

Library library_of(const std::function<void*(const char* name)>& symbol) {
  Library loaded{};
#define SHUTTLE_LOOK_UP(name) look_up(symbol(#name), #name, loaded.name);
  // The version comes first, since it is why other functions would be missing.
  SHUTTLE_LOOK_UP(nvshmemx_vendor_get_version_info)
  int major = 0;
  int minor = 0;
  int patch = 0;
  loaded.nvshmemx_vendor_get_version_info(&major, &minor, &patch);
  loaded.version = concat(major, ".", minor, ".", patch);
  if (major != NVSHMEM_VENDOR_MAJOR_VERSION || minor != NVSHMEM_VENDOR_MINOR_VERSION) {
    throw refusal(concat("this process has NVSHMEM ", loaded.version,
                         ", and Shuttle's kernels run only with ", NVSHMEM_VENDOR_MAJOR_VERSION,
                         ".", NVSHMEM_VENDOR_MINOR_VERSION, ", which they were built with"),
                  "build Shuttle again beside this PyTorch (pip install --no-cache-dir "
                  "--force-reinstall --no-deps), load the NVSHMEM that it was built with");
  }
  SHUTTLE_NVSHMEM_FUNCTIONS(SHUTTLE_LOOK_UP)
#undef SHUTTLE_LOOK_UP
  return loaded;
}

const Library& library() {
  static const Library kLoaded = [] {
    void* const handle = open_library();
    return library_of([&](const char* name) { return ::dlsym(handle, name); });
  }();
  return kLoaded;
}

}  // namespace shuttle::transport::nvshmem
