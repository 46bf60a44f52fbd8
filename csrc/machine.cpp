#include "machine.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>

namespace sl {
namespace tables {
#if defined(__x86_64__)
extern const Kernels avx512, avx2, baseline;
#elif defined(__aarch64__)
extern const Kernels neon;
#else
extern const Kernels baseline;
#endif
}  // namespace tables

namespace {

std::atomic<const Kernels*> active{nullptr};

std::vector<const Kernels*> detect_kernels() {
#if defined(__x86_64__)
  std::vector<const Kernels*> found;
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back(&tables::avx512);
  }
  if (has_avx2) found.push_back(&tables::avx2);
  found.push_back(&tables::baseline);
  return found;
#elif defined(__aarch64__)
  return {&tables::neon};
#else
  return {&tables::baseline};
#endif
}

Caches detect_caches() {
  int64_t level1 = 0, level2 = 0;
#ifdef _SC_LEVEL1_DCACHE_SIZE
  level1 = sysconf(_SC_LEVEL1_DCACHE_SIZE);
  level2 = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
  // Where the system does not say, assume small ones. A large L2 is shared between cores.
  return {std::clamp<int64_t>(level1 > 0 ? level1 : 32 << 10, 16 << 10, 128 << 10),
          std::clamp<int64_t>(level2 > 0 ? level2 : 512 << 10, 256 << 10, 2 << 20)};
}

}  // namespace

const std::vector<const Kernels*>& supported_kernels() {
  static const std::vector<const Kernels*> supported = detect_kernels();
  return supported;
}

const Kernels& active_kernels() {
  const Kernels* chosen = active.load();
  return chosen ? *chosen : *supported_kernels().front();
}

void activate(const Kernels& kernels) { active.store(&kernels); }

bool is_amd() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

bool has_fast_bfloat16() {
#if defined(__x86_64__)
  // The loops need the dot product to run as often as an FMA, which is known only of AMD's.
  return is_amd() && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

const Caches& caches() {
  static const Caches detected = detect_caches();
  return detected;
}

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace sl
