#include "machine.h"

#include <atomic>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace sl {

// CMakeLists.txt builds those that suit the target.
namespace tables {
extern const Kernels avx512, avx2, neon, baseline;
}
namespace int8::tables {
extern const Kernels avx512vbmi2, avx512vnni, avx2, neondot, baseline;
}

namespace {

std::atomic<const InstructionSet*> active{nullptr};

std::vector<InstructionSet> detect_instruction_sets() {
  std::vector<InstructionSet> found;
  const auto add = [&](bool runs, const InstructionSet& set) {
    if (runs) found.push_back(set);
  };
  [[maybe_unused]] const Features& has = features();
#if defined(__x86_64__)
  const bool has_vnni = has.bmi && has.avx512_vnni;
  const int8::Kernels* int8_avx2 = has.bmi ? &int8::tables::avx2 : &int8::tables::baseline;
  add(has_vnni && has.avx512_vbmi2, {"avx512vbmi2", &tables::avx512, &int8::tables::avx512vbmi2});
  add(has_vnni, {"avx512vnni", &tables::avx512, &int8::tables::avx512vnni});
  add(has.avx512, {"avx512", &tables::avx512, int8_avx2});
  add(has.avx2, {"avx2", &tables::avx2, int8_avx2});
  add(true, {"baseline", &tables::baseline, &int8::tables::baseline});
#elif defined(__aarch64__)
  add(has.neon_dot_product, {"neondot", &tables::neon, &int8::tables::neondot});
  add(true, {"neon", &tables::neon, &int8::tables::baseline});
#else
  add(true, {"baseline", &tables::baseline, &int8::tables::baseline});
#endif
  return found;
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> supported = detect_instruction_sets();
  return supported;
}

const InstructionSet& active_instruction_set() {
  const InstructionSet* chosen = active.load();
  return chosen ? *chosen : instruction_sets().front();
}

void activate(const InstructionSet& set) { active.store(&set); }

// The loops need the dot product to run as often as an FMA, which is known only of AMD's.
bool has_fast_bfloat16() { return features().is_amd && features().avx512_bfloat16; }

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace sl
