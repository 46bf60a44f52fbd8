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
extern const Kernels avx512vbmi2, avx512vnni, avx2vnni, avx2, neondot, baseline;
}
namespace fused::tables {
extern const Kernels avx512vnni, avx512, avx2vnni, avx2, neondot, baseline;
}
namespace heads::tables {
extern const Kernels avx512, avx2, baseline;
}

namespace {

std::atomic<const InstructionSet*> active{nullptr};

std::vector<InstructionSet> detect_instruction_sets() {
  std::vector<InstructionSet> found;
  const auto add = [&](bool runs, const InstructionSet& set) {
    if (runs) found.push_back(set);
  };
  [[maybe_unused]] const Features& has = features();
  namespace i8 = int8::tables;
  namespace fu = fused::tables;
  namespace he = heads::tables;
#if defined(__x86_64__)
  const bool has_vnni = has.bmi && has.avx512_vnni, has_vbmi2 = has_vnni && has.avx512_vbmi2;
  const int8::Kernels* int8_avx2 = has.bmi ? &i8::avx2 : &i8::baseline;
  add(has_vbmi2, {"avx512vbmi2", &tables::avx512, &i8::avx512vbmi2, &fu::avx512vnni, &he::avx512});
  add(has_vnni, {"avx512vnni", &tables::avx512, &i8::avx512vnni, &fu::avx512vnni, &he::avx512});
  add(has.avx512, {"avx512", &tables::avx512, int8_avx2, &fu::avx512, &he::avx512});
  add(has.bmi && has.avx2_vnni,
      {"avx2vnni", &tables::avx2, &i8::avx2vnni, &fu::avx2vnni, &he::avx2});
  add(has.avx2, {"avx2", &tables::avx2, int8_avx2, &fu::avx2, &he::avx2});
  add(true, {"baseline", &tables::baseline, &i8::baseline, &fu::baseline, &he::baseline});
#elif defined(__aarch64__)
  add(has.neon_dot_product, {"neondot", &tables::neon, &i8::neondot, &fu::neondot, &he::baseline});
  add(true, {"neon", &tables::neon, &i8::baseline, &fu::baseline, &he::baseline});
#else
  add(true, {"baseline", &tables::baseline, &i8::baseline, &fu::baseline, &he::baseline});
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
