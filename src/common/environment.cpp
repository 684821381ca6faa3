#include "common/environment.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <sstream>
#include <utility>

#include "common/failure.hpp"

namespace shuttle {
namespace {

template <typename Number>
std::optional<Number> parse(std::string_view text) {
  Number value = 0;
  const auto [stop, status] = std::from_chars(text.begin(), text.end(), value);
  if (status != std::errc() || stop != text.end()) return std::nullopt;
  return value;
}

Failure bad_value(const char* name, const std::string& text, const std::string& wanted) {
  return {concat(name, " is '", text, "'"), "set it to " + wanted};
}

std::string lower_case(std::string text) {
  for (char& letter : text)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

/// A number times the unit that follows it.
std::optional<double> quantity(const std::string& text,
                               std::initializer_list<std::pair<std::string_view, double>> units) {
  const std::size_t digits = text.find_last_of("0123456789.") + 1;
  const auto number = plain_number(std::string_view(text).substr(0, digits));
  const std::string unit = lower_case(trimmed(text.substr(digits)));
  const auto* found = std::ranges::find(units, unit, &std::pair<std::string_view, double>::first);
  if (!number || found == units.end()) return std::nullopt;
  return *number * found->second;
}

}  // namespace

std::string trimmed(std::string_view text) {
  constexpr const char* kBlanks = " \t\r\n";
  const std::size_t first = text.find_first_not_of(kBlanks);
  if (first == std::string::npos) return {};
  return std::string(text.substr(first, text.find_last_not_of(kBlanks) + 1 - first));
}

std::vector<std::string> items_of(const std::string& list) {
  std::vector<std::string> items;
  std::istringstream stream(list);
  for (std::string item; std::getline(stream, item, ',');) items.push_back(trimmed(item));
  return items;
}

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): only start-up reads it.
  std::string text = trimmed(value == nullptr ? "" : value);
  if (text.empty()) return std::nullopt;
  return text;
}

std::optional<double> plain_number(std::string_view text) {
  const auto value = parse<double>(text);
  return value && std::isfinite(*value) && *value >= 0 ? value : std::nullopt;
}

std::optional<std::size_t> bytes_variable(const char* name) {
  const auto text = variable(name);
  if (!text) return std::nullopt;
  constexpr double kKi = 0x1p10;
  constexpr double kMi = 0x1p20;
  constexpr double kGi = 0x1p30;
  const auto bytes = quantity(*text, {{"", 1},
                                      {"b", 1},
                                      {"k", kKi},
                                      {"ki", kKi},
                                      {"kb", kKi},
                                      {"kib", kKi},
                                      {"m", kMi},
                                      {"mi", kMi},
                                      {"mb", kMi},
                                      {"mib", kMi},
                                      {"g", kGi},
                                      {"gi", kGi},
                                      {"gb", kGi},
                                      {"gib", kGi}});
  // 0.1G may be rounded, but 1.5 lacks a unit.
  const bool fraction = bytes && *bytes < kKi && *bytes != std::floor(*bytes);
  if (!bytes || fraction || *bytes >= 0x1p63)
    throw bad_value(name, *text, "a whole number of bytes, or a size such as 512M or 1.5G");
  return static_cast<std::size_t>(*bytes);
}

std::optional<double> seconds_variable(const char* name) {
  const auto text = variable(name);
  if (!text) return std::nullopt;
  const auto seconds = quantity(
      *text, {{"", 1}, {"ms", 1e-3}, {"s", 1}, {"sec", 1}, {"m", 60}, {"min", 60}, {"h", 3600}});
  if (!seconds) throw bad_value(name, *text, "a number of seconds, or a time such as 90s or 30m");
  return seconds;
}

std::optional<int> integer_variable(const char* name) {
  const auto text = variable(name);
  if (!text) return std::nullopt;
  const auto value = parse<int>(*text);
  if (!value) throw bad_value(name, *text, "a whole number");
  return value;
}

bool flag_variable(const char* name, bool otherwise) {
  const auto choice =
      choice_variable(name, {"0", "1", "false", "true", "no", "yes", "off", "on"}, "0 or 1");
  return choice ? *choice % 2 == 1 : otherwise;
}

std::optional<std::string> path_variable(const char* name) {
  auto path = variable(name);
  const auto home = variable("HOME");
  if (path && home && (path == "~" || path->starts_with("~/"))) path->replace(0, 1, *home);
  return path;
}

std::optional<int> choice_variable(const char* name, const std::vector<std::string_view>& choices,
                                   const std::string& offered) {
  const auto text = variable(name);
  if (!text) return std::nullopt;
  const auto found = std::ranges::find(choices, lower_case(*text));
  if (found == choices.end()) throw bad_value(name, *text, offered);
  return static_cast<int>(found - choices.begin());
}

}  // namespace shuttle
