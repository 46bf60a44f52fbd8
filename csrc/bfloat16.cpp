// Decides whether a product may use the processor's bfloat16 instructions.
#include <utility>

#include "machine.h"
#include "products.h"

namespace sl {
namespace {

// A bfloat16 with the biased exponent e is a multiple of 2^(e - 134). If two exponents add up to
// this, every product and every sum is a multiple of 2^-126, and so none is subnormal.
constexpr int kSafeExponents = 2 * 134 - 126;

// Part `part` of `parts` of an operand. Zero if its elements lie apart.
int lowest_exponent(const Kernels& kernels, const Factor& operand, int parts, int part) {
  const Dense& dense = operand.dense;
  int64_t count = dense.feature_stride ? operand.features : 1, step = dense.feature_stride;
  int64_t runs = dense.width_stride ? operand.width : 1, stride = dense.width_stride;
  if (count == 1 || (step != 1 && runs > 1)) std::swap(count, runs), std::swap(step, stride);
  if (step != 1 && count > 1) return 0;
  if (stride == count) count *= std::exchange(runs, 1);
  const uint16_t* data = static_cast<const uint16_t*>(dense.data);
  int64_t& split = runs > 1 ? runs : count;
  const int64_t first = share(split, parts, part);
  data += first * (runs > 1 ? stride : 1);
  split = share(split, parts, part + 1) - first;
  return kernels.lowest_exponent(data, runs, stride, count);
}

}  // namespace

bool has_bfloat16_kernels(const Request& request) {
  return request.dtype == SL_BFLOAT16 && request.instruction_set.bfloat16_dots &&
         has_fast_bfloat16();
}

Request with_fastest_kernels(const Request& request, const Factor& first, const Factor& second) {
  if (!has_bfloat16_kernels(request)) return request;
  const Kernels& kernels = request.instruction_set;
  const double elements = 1.0 * first.features * first.width + 1.0 * second.features * second.width;
  const int workers = workers_for(elements / 8, request.threads);
  std::vector<int> firsts(workers), seconds(workers);
  run_tasks(workers, workers, [&](int64_t part) {
    firsts[part] = lowest_exponent(kernels, first, workers, part);
    seconds[part] = lowest_exponent(kernels, second, workers, part);
  });
  const int a = *std::min_element(firsts.begin(), firsts.end());
  const int b = *std::min_element(seconds.begin(), seconds.end());
  Request fastest = request;
  if (a > 0 && b > 0 && a + b >= kSafeExponents) fastest.chosen = kernels.bfloat16_dots;
  return fastest;
}

}  // namespace sl
