// What the processor has: instructions and caches. All that is asked of the system about it.
#pragma once

#include <stdint.h>

namespace sl {

// Each is true only if the system also saves the registers that it needs.
struct Features {
  bool is_amd;
  bool avx2;    // with FMA
  bool bmi;     // with POPCNT
  bool avx512;  // F, BW, DQ and VL, with AVX2
  bool avx2_vnni, avx512_vnni, avx512_vbmi2, avx512_bfloat16;
  bool neon_dot_product;
};
const Features& features();

// Of one core, in bytes.
struct Caches {
  int64_t level1_bytes;
  int64_t level2_bytes;
};
const Caches& caches();
// Not while a pattern exists, since its plans were made for the sizes before.
void assume_caches(const Caches& sizes);

}  // namespace sl
