// __builtin_cpu_supports would need a runtime library that not every toolchain links.
#include "processor.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace sl {
namespace {

#if defined(__x86_64__)
struct Leaf {
  unsigned eax, ebx, ecx, edx;
};

// All zeros if the processor has no such leaf.
Leaf read_leaf(unsigned number, unsigned part = 0) {
  Leaf leaf{};
  __get_cpuid_count(number, part, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
  return leaf;
}

// A bit for each kind of register that the system saves when it switches threads.
unsigned saved_registers() {
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

Features detect_features() {
  constexpr unsigned kAvxRegisters = 0x06, kAvx512Registers = 0xe0;
  const Leaf basic = read_leaf(1), extended = read_leaf(7);
  const Leaf newer = extended.eax >= 1 ? read_leaf(7, 1) : Leaf{};
  const unsigned saved = basic.ecx & bit_OSXSAVE ? saved_registers() : 0;
  Features found{};
  found.is_amd = read_leaf(0).ebx == signature_AMD_ebx;
  found.bmi = has_all(extended.ebx, bit_BMI) && has_all(basic.ecx, bit_POPCNT);
  found.avx2 = has_all(saved, kAvxRegisters) && has_all(basic.ecx, bit_AVX | bit_FMA) &&
               has_all(extended.ebx, bit_AVX2);
  found.avx512 = found.avx2 && has_all(saved, kAvx512Registers) &&
                 has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  found.avx512_vnni = found.avx512 && has_all(extended.ecx, bit_AVX512VNNI);
  found.avx512_vbmi2 = found.avx512 && has_all(extended.ecx, bit_AVX512VBMI2);
  found.avx512_bfloat16 = found.avx512 && has_all(newer.eax, 1 << 5);  // older headers lack a name
#ifdef SL_VNNI_AS_AVX512
  found.avx2_vnni = found.avx512_vnni;
#else
  found.avx2_vnni = found.avx2 && has_all(newer.eax, 1 << 4);
#endif
  return found;
}
#else
Features detect_features() {
  Features found{};
#if defined(__ARM_FEATURE_DOTPROD)  // the compiler counts on it, as it does for every Mac
  found.neon_dot_product = true;
#elif defined(__aarch64__) && defined(__linux__)
  found.neon_dot_product = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
  return found;
}
#endif

}  // namespace

const Features& features() {
  static const Features detected = detect_features();
  return detected;
}

}  // namespace sl
