// What libfabric offers on this host, of the endpoints that the carrier can drive.
#pragma once

#include <memory>
#include <vector>

#include "net/libfabric/library.hpp"
#include "net/libfabric/offer.hpp"

namespace shuttle::transport::libfabric {

class Catalogue {
 public:
  struct Extras {
    bool gpu_memory;
    bool ordered;
  };

  /// Lists offers with the extras, and then those without, which explain a refusal.
  Catalogue(const Library& library, Extras wanted);

  [[nodiscard]] const std::vector<Offer>& offers() const { return offers_; }
  [[nodiscard]] fi_info& info(std::size_t offer) const { return *infos_[offer]; }

 private:
  using List = std::unique_ptr<fi_info, decltype(Library::freeinfo)>;

  void add(const Library& library, Extras extras);

  std::vector<List> lists_;
  std::vector<Offer> offers_;
  std::vector<fi_info*> infos_;
};

}  // namespace shuttle::transport::libfabric
