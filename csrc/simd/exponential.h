// The exponential of a vector of floats.
#pragma once

#include "vector.h"

namespace sl {
namespace {

using Floats = Vector<float>;
// Adding this rounds a small float to an integer, which its lowest bits then hold.
constexpr float kRounder = 0x1.8p23f;
constexpr uint32_t kRounderBits = 0x4b400000;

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
  return power * (Floats)((Vector<uint32_t>)shifted << 23);
}

constexpr float kLog2OfE = 1.44269504f;

}  // namespace
}  // namespace sl
