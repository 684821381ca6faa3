// Reads Shuttle's variables. A bad value is a Failure that names the variable.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shuttle {

/// Without the blanks that an env file may leave around it.
std::string trimmed(std::string_view text);
/// The items of a comma-separated list, each trimmed.
std::vector<std::string> items_of(const std::string& list);
/// Nothing if it is unset or blank.
std::optional<std::string> variable(const char* name);

/// A finite number that is not negative; nothing if `text` is anything else.
std::optional<double> plain_number(std::string_view text);
/// A whole number of bytes, such as 1048576, 1M, 1MB or 1.5 GiB. Every unit is a power of 1024.
std::optional<std::size_t> bytes_variable(const char* name);
/// Such as 90, 90s, 1.5m or 500 ms.
std::optional<double> seconds_variable(const char* name);
std::optional<int> integer_variable(const char* name);
/// 1, true, yes or on; or 0, false, no or off.
bool flag_variable(const char* name, bool otherwise = false);
/// With a leading ~ as the home folder, since no shell expands one that is quoted or in an env
/// file.
std::optional<std::string> path_variable(const char* name);
/// The index of its value, in any case, among `choices`. `offered` lists those that an error should
/// name.
std::optional<int> choice_variable(const char* name, const std::vector<std::string_view>& choices,
                                   const std::string& offered);

}  // namespace shuttle
