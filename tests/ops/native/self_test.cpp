// Runs the C ABI against plain loops, without Python: for sanitizers, emulators and many threads.
#include <string>

#include "convolution_case.h"
#include "heads_case.h"

namespace {

template <class Kind>
void run(Kind&& product) {
  // Spoilt indices must be noticed both while planning and once there is a plan.
  if (below(8)) product.run_all();
  if (below(3) == 0) {
    product.spoil();
    product.run_all();
  }
  ++case_number;
}

void run_case(int64_t rows, int64_t cols, int64_t width, int64_t row_length) {
  assume_random_caches();
  run(Case(rows, cols, width, row_length));
}

void run_convolution(const sl_convolution& c, int64_t inputs, int64_t outputs, int64_t row_length) {
  assume_random_caches();
  run(ConvolutionCase(c, inputs, outputs, row_length));
}

void run_convolutions() {
  for (int small = 0; small < 240; ++small) {
    const int axes = 1 + small % 3;
    const sl_convolution c = random_convolution(axes, axes == 1 ? 200 : axes == 2 ? 20 : 6);
    const int64_t most = c.groups > 1 ? 4 : 36;
    run_convolution(c, 1 + below(most), 1 + below(most), 1 + below(8));
  }
  for (int repeat = 0; repeat < 6; ++repeat) {
    run_convolution(random_convolution(2, 8), 150, 150, 30);  // many tiles
    run_convolution(random_convolution(1, 60), 20, 1100, 2);  // many blocks
    run_convolution(random_convolution(2, 120), 3, 2, 12);    // many bands
  }
}

void run_heads() {
  for (int small = 0; small < 60; ++small) {
    run(HeadsCase(1 + below(40), 1 + below(90), 1 + below(small % 3 ? 20 : 150), 1 + below(40)));
  }
  for (int shared = 0; shared < 6; ++shared) run(HeadsCase(400, 300, 35, 12));  // among threads
}

// A set whose name extends a later one's, as avx512vnni does, adds only integer kernels.
bool repeats_float_kernels(int index) {
  const std::string name = sl_instruction_set(index);
  while (sl_instruction_set(++index)) {
    if (name.find(sl_instruction_set(index)) == 0) return true;
  }
  return false;
}

}  // namespace

int main() {
  sl_use_parallel_for(thread_for_each);
  std::printf("caches: %d and %d KiB\n", int(sl_cache_bytes(1) >> 10), int(sl_cache_bytes(2) >> 10));
  for (int index = 0; sl_instruction_set(index); ++index) {
    if (repeats_float_kernels(index)) continue;
    expect(sl_use_instruction_set(index) == SL_OK, "a listed instruction set was refused");
    const int first = case_number;
    for (int small = 0; small < 400; ++small) {
      run_case(1 + below(70), 1 + below(70), one_of<int64_t>({1, 1 + below(150)}), 1 + below(30));
    }
    for (int tiled = 0; tiled < 40; ++tiled) {
      const int64_t width = one_of<int64_t>({1, 1 + below(20), 1 + below(200)});
      run_case(1 + below(2500), 1 + below(2500), width, one_of({1, 8, 100}));
    }
    for (int repeat = 0; repeat < 2; ++repeat) {
      run_case(40, 70000, 3, 40000);  // longer rows than a 16-bit length
      run_case(300, 70000, 70, 20);   // a panel that outgrows the caches
      run_case(70000, 300, 17, 2);
      run_case(60, 500, 1500, 100);  // many panels
    }
    run_convolutions();
    run_heads();
    std::printf("%s: %d cases passed\n", sl_instruction_set(index), case_number - first);
  }
}
