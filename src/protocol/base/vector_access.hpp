// Plain loads and stores, for what is too small or too oddly aligned for a mover.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <tuple>

#include "protocol/base/thread_group.hpp"

namespace shuttle::protocol {

/// `kBytes` bytes that move in one aligned access.
template <int kBytes>
struct Unit {
#ifdef __CUDA_ARCH__
  using Bits =
      std::tuple_element_t<std::countr_zero(unsigned{kBytes}),
                           std::tuple<unsigned char, unsigned short, unsigned, uint2, uint4>>;
#else
  using Bits = std::array<std::byte, kBytes>;
#endif
  static constexpr int kSize = kBytes;
  Bits bits;

  SHUTTLE_HD static Unit load(const std::byte* from) {
#ifdef __CUDA_ARCH__
    return {*reinterpret_cast<const Bits*>(from)};
#else
    Unit unit{};
    std::memcpy(&unit.bits, from, kBytes);
    return unit;
#endif
  }

  SHUTTLE_HD void store(std::byte* to) const {
#ifdef __CUDA_ARCH__
    *reinterpret_cast<Bits*>(to) = bits;
#else
    std::memcpy(to, &bits, kBytes);
#endif
  }
};

/// These move a small struct in one access, where a compiler would go field by field.
template <typename T>
SHUTTLE_HD T load_whole(const void* from) {
  return std::bit_cast<T>(Unit<sizeof(T)>::load(static_cast<const std::byte*>(from)));
}

/// For what is read once, and so should be the first that a GPU's L2 cache lets go.
template <typename T>
SHUTTLE_HD T load_once(const void* from) {
#ifdef __CUDA_ARCH__
  return std::bit_cast<T>(__ldcs(static_cast<const Unit<sizeof(T)>::Bits*>(from)));
#else
  return load_whole<T>(from);
#endif
}

template <typename T>
SHUTTLE_HD void store_whole(void* to, const T& value) {
  std::bit_cast<Unit<sizeof(T)>>(value).store(static_cast<std::byte*>(to));
}

/// The widest unit that divides `bytes`, which may be several sizes and addresses or-ed together.
SHUTTLE_HD constexpr int widest_unit(std::uint64_t bytes) {
  if (bytes % 16 == 0) return 16;
  if (bytes % 4 == 0) return 4;
  return bytes % 2 == 0 ? 2 : 1;
}

/// Calls `use` with a Unit of `size` bytes, for its type.
template <typename Use>
SHUTTLE_HD void with_unit(int size, Use use) {
  if (size == 16) {
    use(Unit<16>{});
  } else if (size == 4) {
    use(Unit<4>{});
  } else if (size == 2) {
    use(Unit<2>{});
  } else {
    use(Unit<1>{});
  }
}

inline constexpr std::uint8_t kZeros = 0;
/// All ones: NaN in every floating-point type that has one, and -1 in every integer type.
inline constexpr std::uint8_t kPoison = 0xff;

/// Sets elements `first` to `last` of an array, which may be null, to bytes of `value`.
template <ThreadSet C>
SHUTTLE_HD void fill(const C& threads, void* array, std::int64_t element_bytes, std::int64_t first,
                     std::int64_t last, std::uint8_t value) {
  if (array == nullptr) return;
  std::byte* start = static_cast<std::byte*>(array) + first * element_bytes;
  const std::int64_t bytes = (last - first) * element_bytes;
  with_unit(widest_unit(reinterpret_cast<std::uintptr_t>(start) | bytes), [&](auto unit) {
    memset(&unit.bits, value, unit.kSize);
    for (const auto i : strided(threads, bytes / unit.kSize)) unit.store(start + i * unit.kSize);
  });
}

}  // namespace shuttle::protocol
