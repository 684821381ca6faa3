// Makes SHUTTLE_FAULT true for the one fault that the command line names.
#pragma once

#include <array>
#include <string_view>

namespace shuttle::test::schedule {

inline constexpr std::array kFaults{SHUTTLE_FAULT_NAMES};  // From Schedules.cmake.

/// The index in `kFaults` of the fault that is switched on, or -1.
inline int planted = -1;

/// A name that is not listed runs past the end, and so does not compile.
consteval int listed_fault(std::string_view name) {
  int index = 0;
  while (kFaults.at(index) != name) ++index;
  return index;
}

}  // namespace shuttle::test::schedule

#define SHUTTLE_FAULT(name) \
  (::shuttle::test::schedule::planted == ::shuttle::test::schedule::listed_fault(#name))
