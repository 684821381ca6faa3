#pragma once

namespace shuttle::cpu {

#ifdef __x86_64__
template <typename Loop>
[[gnu::target("avx2")]] void with_avx2(const Loop& loop) {
  loop();
}
#endif

/// Runs `loop`, which must always be inlined. On x86 it is compiled twice, and the AVX2 version is
/// picked at run time.
template <typename Loop>
void vectorised(const Loop& loop) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    with_avx2(loop);
    return;
  }
#endif
  loop();
}

}  // namespace shuttle::cpu
