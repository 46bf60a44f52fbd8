// What suits this machine: the kernels of its instruction sets, and its pages.
#pragma once

#include <vector>

#include "kernels.h"
#include "processor.h"

namespace sl {

namespace int8 {
struct Kernels;
}
namespace fused {
struct Kernels;
}
namespace heads {
struct Kernels;
}

// For each family of kernels, the best table that a processor with these instructions runs.
struct InstructionSet {
  const char* name;
  const Kernels* floats;
  const int8::Kernels* int8;
  const fused::Kernels* fused;
  const heads::Kernels* heads;
};

// Those that this processor runs, best first.
const std::vector<InstructionSet>& instruction_sets();
const InstructionSet& active_instruction_set();
void activate(const InstructionSet& set);

bool has_fast_bfloat16();

// For memory that is about to be written whole. If it is fresh, a fault for every small page would
// take three times as long as a sparse convolution.
void prefer_huge_pages(void* memory, int64_t bytes);

}  // namespace sl
