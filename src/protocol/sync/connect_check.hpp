// The start-up check of a port that has no proxy to make it: a rank rings a bell on every peer that
// it will write to. The hosts then look for the bells that stay silent.
#pragma once

#include "protocol/sync/call.hpp"

namespace shuttle::protocol {

struct GreetArgs {};

template <Crew C>
SHUTTLE_HD void run_greet(const C& crew, const Context& context) {
  if (!context.spans_nodes()) return;
  const Call call(context, Operation::kPlan);
  const Chime chime = Chime::of(context.network().layout.greeting_bell(context.rank));
  for (const int peer : share(crew, context.ranks)) {
    if (context.writes_to(peer)) call.send({peer, 0, 0, 0, chime});
  }
}

}  // namespace shuttle::protocol
