// Python's numbers, names and options. They arrive as plain objects and are converted inside the
// call, so that a bad one is a BadArgument of which peers can be told.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "python.hpp"
#include "runtime/calls/checks.hpp"
#include "runtime/calls/tensor.hpp"
#include "shuttle/communicator.hpp"

namespace shuttle::binding {

using runtime::BadArgument;

/// A parameter that takes any object, None included.
inline auto any(const char* name) { return nb::arg(name).none(); }
/// The same, with None as its default.
inline auto optional(const char* name) { return any(name) = nb::none(); }

/// Anything with `__index__`, such as NumPy's integers.
std::int64_t checked_number(const runtime::Limit& limit, nb::handle value);

template <typename T = std::int64_t>
T number(const runtime::Limit& limit, nb::handle value) {
  return static_cast<T>(checked_number(limit, value));
}

template <typename T = std::int64_t>
std::optional<T> number_or_none(const runtime::Limit& limit, nb::handle value) {
  return value.is_none() ? std::nullopt : std::optional(number<T>(limit, value));
}

/// Which of `choices` a string is. None gives nothing.
std::optional<int> choice(const char* name, nb::handle value,
                          std::span<const std::string_view> choices);

template <typename Enumeration>
std::optional<Enumeration> enumerator(const char* name, nb::handle value,
                                      std::span<const std::string_view> choices) {
  const std::optional<int> index = choice(name, value, choices);
  return index ? std::optional(static_cast<Enumeration>(*index)) : std::nullopt;
}

/// A tensor, a list or tuple of up to two, or None.
std::array<runtime::Object, 2> biases_of(nb::handle bias);

/// `Options`, `Launch`, `staging_bytes` and `checked_number`.
void bind_arguments(nb::module_& module);

}  // namespace shuttle::binding
