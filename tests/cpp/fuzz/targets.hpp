// Each target returns whether Shuttle turned the damage down, and aborts if it went wrong.
#pragma once

#include "fuzz/input.hpp"

namespace shuttle::test::fuzz {

bool fuzz_heartbeat(Input input);
bool fuzz_messages(Input input);
bool fuzz_startup(Input input);

/// Each check on a peer's messages, with damage made for it.
void check_rejections();

}  // namespace shuttle::test::fuzz
