// Spreads a rank's puts over several carriers, each with a NIC of its own. A put stays whole, so
// its signal still follows its bytes. Nothing orders two puts.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "net/proxy/carrier.hpp"

namespace shuttle::transport {

class StripedCarrier final : public Carrier {
 public:
  void add(std::unique_ptr<Carrier> carrier) { stripes_.push_back({std::move(carrier)}); }

  [[nodiscard]] bool needs_disconnects() const override {
    return stripes_.front().carrier->needs_disconnects();
  }

  /// Gives the put to the carrier that has had the fewest bytes, of those that will take it. The
  /// next put may go to another, so none is promised more.
  bool start(const protocol::Put& put, std::uint64_t id, bool /*more*/) override {
    for (auto stripe = stripes_.begin(); stripe != stripes_.end(); ++stripe) {
      if (!stripe->carrier->start(put, id, /*more=*/false)) continue;
      stripe->bytes += put.bytes;
      const auto behind =
          std::ranges::upper_bound(stripe + 1, stripes_.end(), stripe->bytes, {}, &Stripe::bytes);
      std::rotate(stripe, stripe + 1, behind);
      return true;
    }
    return false;
  }

  void progress(Events& events) override {
    for (const Stripe& stripe : stripes_) stripe.carrier->progress(events);
  }

 private:
  struct Stripe {
    std::unique_ptr<Carrier> carrier;
    std::uint64_t bytes = 0;  // That it has been given.
  };

  std::vector<Stripe> stripes_;  // By their bytes.
};

}  // namespace shuttle::transport
