// Vectors of the compiler's own vector types, and the one shuffle that everything is built from.
#pragma once

#include <stdint.h>
#include <string.h>

#include <utility>

#define SL_INLINE inline __attribute__((always_inline))
#define SL_INLINE_LAMBDA __attribute__((always_inline))
#define SL_UNROLL _Pragma("GCC unroll 16")

namespace sl {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

template <class T, int Bytes>
struct VectorType {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes = kVectorBytes>
using Vector = typename VectorType<T, Bytes>::type;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
SL_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

// Unlike memcpy, this keeps the type, and GCC then keeps a sum in one register throughout.
template <class V>
struct __attribute__((packed, may_alias)) Unaligned {
  V value;
};

template <class V>
SL_INLINE V read(const void* from) {
  return static_cast<const Unaligned<V>*>(from)->value;
}

template <class V>
SL_INLINE void write(void* to, V value) {
  static_cast<Unaligned<V>*>(to)->value = value;
}

template <class T>
SL_INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};  // unlike adding zero, this is exact and so costs nothing
}

// Keeps an address in one register. Intel cores split an FMA that has an indexed operand in two.
template <class T>
SL_INLINE T* pinned(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

constexpr int butterfly_lane(int lanes, int step, bool high, int lane) {
  return (lane & step ? lanes + lane - step : lane) + (high ? step : 0);
}

template <class V, class Source, int... Lane>
SL_INLINE V pick_lanes(V a, V b, Source source, std::integer_sequence<int, Lane...>) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a, b, source(Lane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){source(Lane)...});
#endif
}

// Lane i of the result is lane source(i) of a followed by b. `source` may capture nothing.
template <class T, class Source>
SL_INLINE Vector<T> pick(Vector<T> a, Vector<T> b, Source source) {
  return pick_lanes(a, b, source, std::make_integer_sequence<int, kLanes<T>>{});
}

// Swaps a's odd runs of Step lanes with b's even runs.
template <class T, int Step>
SL_INLINE void butterfly(Vector<T>& a, Vector<T>& b) {
  Vector<T> low =
      pick<T>(a, b, [](int lane) { return butterfly_lane(kLanes<T>, Step, false, lane); });
  b = pick<T>(a, b, [](int lane) { return butterfly_lane(kLanes<T>, Step, true, lane); });
  a = low;
}

template <class T, int Step = kLanes<T> / 2>
SL_INLINE void transpose(Vector<T>* square) {
  SL_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) {
    if (!(i & Step)) butterfly<T, Step>(square[i], square[i + Step]);
  }
  if constexpr (Step > 1) transpose<T, Step / 2>(square);
}

// Lane i of the result is the sum of square[i]'s lanes.
template <class T, int Step = kLanes<T> / 2>
SL_INLINE Vector<T> sum_each(Vector<T>* square) {
  SL_UNROLL
  for (int i = 0; i < Step; ++i) {
    butterfly<T, Step>(square[i], square[i + Step]);
    square[i] += square[i + Step];
  }
  if constexpr (Step > 1) return sum_each<T, Step / 2>(square);
  return square[0];
}

}  // namespace
}  // namespace sl
