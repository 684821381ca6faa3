// Runs a fuzz target on seeded inputs.
//
//   seeded_fuzz heartbeat|messages|startup FIRST_SEED COUNT
//   seeded_fuzz rejections
#include <string_view>

#include "fuzz/targets.hpp"
#include "support/random.hpp"

namespace shuttle::test::fuzz {
namespace {

std::uint64_t running_seed = 0;

void name_seed() { std::ignore = std::fprintf(stderr, "seed %zu failed\n", running_seed); }

void run_seeds(bool (*target)(Input), std::uint64_t first, std::uint64_t count) {
  std::uint64_t refused = 0;
  for (running_seed = first; running_seed < first + count; ++running_seed) {
    Random random(running_seed);
    std::array<std::uint8_t, 256> bytes{};
    for (std::uint8_t& byte : bytes) byte = random.bits();
    refused += target(Input(bytes)) ? 1 : 0;
  }
  std::printf("%zu of %zu inputs were turned down\n", refused, count);
  require(count < 100 || (refused > count / 20 && refused < count - count / 20),
          "so the damage either misses, or never gets past the first check");
}

}  // namespace
}  // namespace shuttle::test::fuzz

// An abort, which is also how UBSan then ends, gives a stack and the seed.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" void __sanitizer_set_death_callback(void (*callback)());
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "handle_abort=1";
}
extern "C" [[gnu::visibility("default")]] const char* __ubsan_default_options() {
  return "abort_on_error=1";
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

int main(int count, char** arguments) {
  using namespace shuttle::test::fuzz;  // NOLINT(google-build-using-namespace)
  const std::string_view name = count > 1 ? arguments[1] : "";
  if (name == "rejections") return check_rejections(), 0;
  const auto target = name == "heartbeat"  ? fuzz_heartbeat
                      : name == "messages" ? fuzz_messages
                      : name == "startup"  ? fuzz_startup
                                           : nullptr;
  require(target != nullptr && count == 4,
          "give heartbeat, messages or startup, a first seed and a count");
  __sanitizer_set_death_callback(name_seed);
  run_seeds(target, std::strtoull(arguments[2], nullptr, 10),
            std::strtoull(arguments[3], nullptr, 10));
}
