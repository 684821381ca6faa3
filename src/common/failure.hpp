#pragma once

#include <cerrno>
#include <sstream>
#include <stdexcept>
#include <string>
#include <system_error>

namespace shuttle {

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

/// The system refused something. `what()` is "problem; remedy", and the runtime adds the rank.
class Failure : public std::runtime_error {
 public:
  Failure(const std::string& problem, const std::string& remedy)
      : std::runtime_error(problem + "; " + remedy) {}

  static Failure from_errno(const char* action, const char* remedy) {
    const int code = errno;
    return {concat("cannot ", action, ": ", std::generic_category().message(code)),
            code == EMFILE ? "raise the limit on open files (ulimit -n)" : remedy};
  }

  /// The same failure, saying what was being done.
  [[nodiscard]] Failure within(const std::string& activity) const {
    return Failure(activity + ": " + what());
  }

 private:
  explicit Failure(const std::string& text) : std::runtime_error(text) {}
};

}  // namespace shuttle
