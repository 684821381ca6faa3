// The parts of sysfs that show NICs and GPUs, in a temporary folder.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>

namespace shuttle::test {

class FakeSysfs {
 public:
  struct Adapter {
    int numa_node = 0;
    std::string state = "4: ACTIVE";
    std::string link_layer = "InfiniBand";
    std::string node_type = "1: CA";
    std::string driver = "mlx5_core";
    std::string rate = "400 Gb/sec (4X NDR)";
    bool has_device = true;
  };

  FakeSysfs() {
    std::string folder = std::filesystem::temp_directory_path() / "shuttle-sysfs-XXXXXX";
    if (::mkdtemp(folder.data()) == nullptr) throw std::runtime_error("cannot make " + folder);
    root_ = std::filesystem::canonical(folder) / "sys";
    std::filesystem::create_directory(root_);
  }
  FakeSysfs(const FakeSysfs&) = delete;
  FakeSysfs& operator=(const FakeSysfs&) = delete;
  ~FakeSysfs() {
    std::error_code ignored;
    std::filesystem::remove_all(root_.parent_path(), ignored);
  }

  [[nodiscard]] const std::filesystem::path& root() const { return root_; }

  /// `path` leads from a root complex to the device, such as "pci0000:00/0000:00:01.0".
  void add_device(const std::string& path, int numa_node) const {
    const std::filesystem::path device = root_ / "devices" / path;
    write(device / "numa_node", std::to_string(numa_node));
    link(root_ / "bus/pci/devices" / device.filename(), device);
  }

  void add_nic(const std::string& name, const std::string& path, const Adapter& adapter) const {
    add_device(path, adapter.numa_node);
    const std::filesystem::path device = root_ / "devices" / path;
    const std::filesystem::path driver = root_ / "bus/pci/drivers" / adapter.driver;
    std::filesystem::create_directories(driver);
    link(device / "driver", driver);

    const std::filesystem::path nic = device / "infiniband" / name;
    write(nic / "node_type", adapter.node_type);
    write(nic / "ports/1/state", adapter.state);
    write(nic / "ports/1/link_layer", adapter.link_layer);
    link(nic / "device", device);
    link(root_ / "class/infiniband" / name, nic);
    write(nic / "ports/1/rate", adapter.rate);
    const std::string verbs = "uverbs-" + name;
    write(root_ / "class/infiniband_verbs" / verbs / "ibdev", name);
    if (adapter.has_device) write(root_.parent_path() / "dev/infiniband" / verbs, "");
  }

  void add_gid(const std::string& nic, const std::string& index, const std::string& gid) const {
    write(root_ / "class/infiniband" / nic / "ports/1/gids" / index, gid);
  }

 private:
  static void write(const std::filesystem::path& file, const std::string& line) {
    std::filesystem::create_directories(file.parent_path());
    std::ofstream(file) << line << '\n';
  }
  static void link(const std::filesystem::path& name, const std::filesystem::path& target) {
    std::filesystem::create_directories(name.parent_path());
    std::filesystem::create_directory_symlink(target, name);
  }

  std::filesystem::path root_;
};

}  // namespace shuttle::test
