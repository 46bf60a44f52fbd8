// Lines of a panel, and the arithmetic that several kernels share.
#pragma once

#include <type_traits>

#include "../../simd/exponential.h"
#include "../kernels.h"

namespace sl::fused {
namespace {

using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;
constexpr int kWidth = kLanes<float>;
constexpr int kLine = kPanelVectors * kWidth;
constexpr float kInfinity = __builtin_inff();

#define SL_EACH(index, count) SL_UNROLL for (int index = 0; index < (count); ++index)

// Calls body with the number of vectors as a constant, so that their sums stay in registers.
template <class Body>
SL_INLINE void with_vectors(int vectors, const Body& body) {
  if (vectors == 4) return body(std::integral_constant<int, 4>{});
  if (vectors == 3) return body(std::integral_constant<int, 3>{});
  if (vectors == 2) return body(std::integral_constant<int, 2>{});
  body(std::integral_constant<int, 1>{});
}

SL_INLINE Floats get(const float* lines, int64_t line, int vector) {
  return read<Floats>(lines + line * kLine + vector * kWidth);
}

SL_INLINE void put(float* lines, int64_t line, int vector, Floats value) {
  write(lines + line * kLine + vector * kWidth, value);
}

}  // namespace
}  // namespace sl::fused
