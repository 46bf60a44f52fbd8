// Loads and stores that convert between a tensor's dtype and the type that sums are kept in.
#pragma once

#include "vector.h"

namespace sl {
namespace {

using Words = Vector<uint32_t>;
using Halves = Vector<uint16_t, kVectorBytes / 2>;

template <class T, class Unsigned>
struct Plain {
  using Stored = T;
  using Sum = T;
  using Bits = Unsigned;
  static SL_INLINE Vector<T> load(const T* from) { return read<Vector<T>>(from); }
  static SL_INLINE void store(T* to, Vector<T> vector) { write(to, vector); }
};
using Float32 = Plain<float, uint32_t>;
using Float64 = Plain<double, uint64_t>;

struct BFloat16 {
  using Stored = uint16_t;
  using Sum = float;
  using Bits = uint16_t;

  static SL_INLINE Vector<float> load(const uint16_t* from) {
    return (Vector<float>)(__builtin_convertvector(read<Halves>(from), Words) << 16);
  }

  static SL_INLINE void store(uint16_t* to, Vector<float> vector) {
    Words bits = (Words)vector;
    Words nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    Words nan = Words{} + 0x7fc0;
    write(to, __builtin_convertvector(vector == vector ? nearest_even : nan, Halves));
  }
};

// Binary16 has 5 exponent bits biased by 15 and 10 fraction bits; binary32 has 8, 127 and 23.
struct Float16 {
  using Stored = uint16_t;
  using Sum = float;
  using Bits = uint16_t;
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static SL_INLINE Vector<float> load(const uint16_t* from) {
    Words half = __builtin_convertvector(read<Halves>(from), Words);
    Words magnitude = half & 0x7fff;
    Words normal = (magnitude << 13) + kRebias;
    Vector<float> count = __builtin_convertvector((Vector<int32_t>)magnitude, Vector<float>);
    Words bits = magnitude < 0x400 ? (Words)(count * 0x1p-24f) : normal;
    bits = magnitude >= 0x7c00 ? normal + kRebias : bits;
    return (Vector<float>)(bits | ((half & 0x8000) << 16));
  }

  static SL_INLINE void store(uint16_t* to, Vector<float> vector) {
    Words magnitude = (Words)vector & 0x7fffffff;
    Words normal = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    // Beside 0.5 a float's last place is 2^-24, so this sum rounds to a subnormal's fraction.
    Words subnormal = (Words)((Vector<float>)magnitude + 0.5f) - (Words)splat(0.5f);
    Words half = magnitude < kRebias + (1 << 23) ? subnormal : normal;
    half = magnitude >= (127u + 16) << 23 ? Words{} + 0x7c00 : half;
    half = vector == vector ? half : Words{} + 0x7e00;
    write(to, __builtin_convertvector(half | (((Words)vector >> 16) & 0x8000), Halves));
  }
};

// `count` elements, `stride` apart. The other lanes are zero.
template <class Format>
Vector<typename Format::Sum> load_some(const typename Format::Stored* from, int64_t stride,
                                       int64_t count) {
  typename Format::Stored staged[kLanes<typename Format::Sum>] = {};
  for (int64_t lane = 0; lane < count; ++lane) staged[lane] = from[lane * stride];
  return Format::load(staged);
}

template <class Format>
void store_some(typename Format::Stored* to, int64_t stride, int64_t count,
                Vector<typename Format::Sum> vector) {
  typename Format::Stored staged[kLanes<typename Format::Sum>];
  Format::store(staged, vector);
  for (int64_t lane = 0; lane < count; ++lane) to[lane * stride] = staged[lane];
}

#if defined(__AVX512F__)
// A bit for each 16-bit word of the first `count` elements, which one vector must hold.
template <class Stored>
SL_INLINE uint32_t words_of(int64_t count) {
  return (uint64_t{1} << count * (sizeof(Stored) / 2)) - 1;
}

template <class Format>
SL_INLINE void store_words(typename Format::Stored* to, uint32_t words,
                           Vector<typename Format::Sum> vector) {
  typename Format::Stored staged[kVectorBytes / sizeof *to] = {};
  Format::store(staged, vector);
  _mm512_mask_storeu_epi16(to, words, read<__m512i>(staged));
}
#endif

// As many of `count` contiguous elements as a vector holds. Small images are mostly such ends, so
// they take a masked load where there is one.
template <class Format>
SL_INLINE Vector<typename Format::Sum> load_up_to(const typename Format::Stored* from,
                                                  int64_t count) {
  if (count >= kLanes<typename Format::Sum>) return Format::load(from);
#if defined(__AVX512F__)
  typename Format::Stored staged[kVectorBytes / sizeof *from];
  write(staged, _mm512_maskz_loadu_epi16(words_of<typename Format::Stored>(count), from));
  return Format::load(staged);
#elif defined(__AVX2__)
  if constexpr (sizeof *from >= 4) {
    const auto mask = Vector<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count * (sizeof *from / 4));
    return (Vector<typename Format::Sum>)_mm256_maskload_ps((const float*)from, (__m256i)mask);
  }
#endif
  return load_some<Format>(from, 1, count);
}

template <class Format>
SL_INLINE void store_up_to(typename Format::Stored* to, int64_t count,
                           Vector<typename Format::Sum> vector) {
  if (count >= kLanes<typename Format::Sum>) return Format::store(to, vector);
#if defined(__AVX512F__)
  store_words<Format>(to, words_of<typename Format::Stored>(count), vector);
#else
  store_some<Format>(to, 1, count, vector);  // AMD's masked stores of AVX2 are slower than this
#endif
}

template <class Format>
SL_INLINE typename Format::Sum load_one(const typename Format::Stored* from) {
  if constexpr (sizeof(typename Format::Stored) == sizeof(typename Format::Sum)) return *from;
  return load_some<Format>(from, 0, 1)[0];
}

}  // namespace
}  // namespace sl
