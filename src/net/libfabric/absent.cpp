// The libfabric port of a build that found no libfabric headers.
#include "net/ports.hpp"

namespace shuttle::transport {

Port open_libfabric(const Bootstrap& bootstrap, const PortRequest& /*request*/) {
  // Another rank's build may have the port, and is then in its first round.
  bootstrap.run([] {
    throw Failure("this build of Shuttle has no libfabric port",
                  "install libfabric's headers (libfabric-dev on Debian and Ubuntu), and build "
                  "Shuttle again");
  });
  return {};
}

}  // namespace shuttle::transport
