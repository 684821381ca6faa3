// Makes SHUTTLE_FAULT constant true for the one fault that SHUTTLE_PLANTED_FAULT names.
#pragma once

#include <string_view>
#include <type_traits>

#define SHUTTLE_FAULT(name) \
  (::std::bool_constant<::std::string_view(#name) == SHUTTLE_PLANTED_FAULT>::value)
