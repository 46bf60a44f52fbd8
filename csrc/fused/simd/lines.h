// Lines of a panel, and the arithmetic that several kernels share.
#pragma once

#include <type_traits>

#include "../../simd/vector.h"
#include "../kernels.h"

namespace sl::fused {
namespace {

using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;
constexpr int kWidth = kLanes<float>;
constexpr int kLine = kPanelVectors * kWidth;
constexpr float kInfinity = __builtin_inff();
// Adding this rounds a small float to an integer, which its lowest bits then hold.
constexpr float kRounder = 0x1.8p23f;
constexpr uint32_t kRounderBits = 0x4b400000;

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

// Both give x if either is NaN.
SL_INLINE Floats at_least(Floats bound, Floats x) {
  bound = in_register(bound);  // with a constant, GCC compares and blends
  return bound > x ? bound : x;
}

SL_INLINE Floats at_most(Floats bound, Floats x) {
  bound = in_register(bound);
  return bound < x ? bound : x;
}

// 2 to the power of x ≤ 127, to float32's precision. It is zero from -127 down.
SL_INLINE Floats power_of_two(Floats x) {
  x = at_least(splat(-127.0f), x);
  const Floats shifted = x + (kRounder + 127);
  const Floats rest = x - (shifted - (kRounder + 127));
  Floats power = splat(0.0013264746f);
  for (const float term : {0.0096715204f, 0.0555073377f, 0.2402224197f, 0.6931469775f, 1.0f}) {
    power = power * rest + term;
  }
  return power * (Floats)((Words)shifted << 23);
}

constexpr float kLog2OfE = 1.44269504f;

}  // namespace
}  // namespace sl::fused
