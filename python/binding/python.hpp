// Ways into Python that cost no frame and no string lookup, for calls that last microseconds.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <string>
#include <string_view>

namespace shuttle::binding {

namespace nb = nanobind;

template <std::size_t kSize>
struct Literal {
  std::array<char, kSize> text{};

  // NOLINTNEXTLINE(modernize-avoid-c-arrays): that is what a string literal is.
  constexpr Literal(const char (&given)[kSize]) { std::copy_n(given, kSize, text.begin()); }
};

/// An attribute's name, interned once.
template <Literal kName>
nb::handle operator""_name() {
  static const nb::handle kInterned = PyUnicode_InternFromString(kName.text.data());
  return kInterned;
}

/// Takes over what a function of Python's C API returned.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

/// Python's `bool(value)`.
inline bool truth(nb::handle value) { return static_cast<bool>(nb::bool_(value)); }

/// Python's `str(value)`.
inline std::string text_of(nb::handle value) {
  return nb::bytes(nb::str(value).attr("encode")("utf-8", "replace")).c_str();
}

/// Text from C++ may quote the environment or a peer, which need not be UTF-8.
inline nb::object decoded(std::string_view text) {
  return checked(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

inline std::string type_name_of(nb::handle value) { return text_of(value.type().attr("__name__")); }

/// Something that a module holds. It is never released, and so needs no GIL at exit.
inline nb::handle module_member(const char* module, const char* name) {
  return nb::object(nb::module_::import_(module).attr(name)).release();
}

}  // namespace shuttle::binding
