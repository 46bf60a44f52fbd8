// All that differs between instruction sets. Each primitive gives the same integers on every one.
#pragma once

#include "../../simd/vector.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// AVX2 multiplies inputs by the weights' magnitudes, and the signs must reach the inputs somehow.
#if defined(__AVX2__) && !defined(SL_VNNI)
#define SL_UNSIGNED_WEIGHTS 1
#else
#define SL_UNSIGNED_WEIGHTS 0
#endif

namespace sl {
namespace {

using Bytes = Vector<uint8_t>;
using Lane = Vector<uint8_t, 16>;  // the reach of a byte shuffle
using Ints = Vector<int32_t>;
using Unsigneds = Vector<uint32_t>;
using Floats = Vector<float>;
constexpr int kWidth = kLanes<float>;

// VNNI multiplies unsigned by signed bytes, so there an input is stored with 128 added, and a sum
// starts at -128 times the sum of its weights.
#if defined(SL_VNNI)
constexpr uint8_t kInputOffset = 128;
#else
constexpr uint8_t kInputOffset = 0;
#endif
constexpr bool kIsSkewed = SL_UNSIGNED_WEIGHTS;  // whether skewed_dot differs from dot

#if SL_UNSIGNED_WEIGHTS
// Adds up the products of `magnitudes` with `inputs`, through sums of two that have only 16 bits.
SL_INLINE Ints dot_magnitudes(Ints sums, Bytes inputs, Bytes magnitudes) {
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)magnitudes, (__m256i)inputs);
  sums += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  asm volatile("" : "+x"(sums));  // or the compiler regroups the additions, and spills the sums
  return sums;
}

SL_INLINE Bytes magnitudes_of(Bytes weights) { return (Bytes)_mm256_abs_epi8((__m256i)weights); }
#endif

// Adds the four products of each 32-bit lane to it. Inputs are within ±127, and weights any int8.
SL_INLINE Ints dot(Ints sums, Bytes inputs, Bytes weights) {
#if defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)inputs, (__m512i)weights);
#elif defined(SL_VNNI)
  asm(SL_VNNI " %2, %1, %0" : "+x"(sums) : "x"(inputs), "xm"(weights));
  return sums;
#elif defined(__AVX2__)
  // With the weight's sign moved to the input, a pair is at most 2 × 128 × 127 and cannot saturate.
  return dot_magnitudes(sums, (Bytes)_mm256_sign_epi8((__m256i)inputs, (__m256i)weights),
                        magnitudes_of(weights));
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)inputs, (int8x16_t)weights);
#else
  using Shorts = Vector<int16_t>;
  const auto low = [](Bytes bytes) { return (Shorts)((Vector<uint16_t>)bytes << 8) >> 8; };
  // Unsigned, since an input that is NaN may be -128, and the sum then wraps.
  const auto pairs = (Vector<uint16_t>)(low(inputs) * low(weights)) +
                     (Vector<uint16_t>)(((Shorts)inputs >> 8) * ((Shorts)weights >> 8));
  return sums + ((Ints)((Unsigneds)pairs << 16) >> 16) + ((Ints)pairs >> 16);
#endif
}

// Like `dot`, but off by an amount that depends on the weights alone: on AVX2, the sum of the
// negative ones. An XOR turns x into -x - 1, and unlike a negation leaves the multipliers free.
// A pair is then at least 2 × 128 × -128, which still fits.
SL_INLINE Ints skewed_dot(Ints sums, Bytes inputs, Bytes weights) {
#if SL_UNSIGNED_WEIGHTS
  Bytes is_negative = (Bytes)((Vector<int8_t>)weights < 0);
  asm("" : "+x"(is_negative));  // or the compiler makes a blend of the XOR
  return dot_magnitudes(sums, inputs ^ is_negative, magnitudes_of(weights));
#else
  return dot(sums, inputs, weights);
#endif
}

// Each byte is the one of its lane of `table` that `picks` names, or zero for a pick from 128 on.
SL_INLINE Bytes shuffle(Bytes table, Bytes picks) {
#if defined(__AVX512BW__)
  return (Bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)picks);
#elif defined(__AVX2__)
  return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)picks);
#elif defined(__aarch64__)
  return (Bytes)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)picks);
#else
  uint8_t from[16], result[16];
  write(from, table);
  write(result, picks);
  for (uint8_t& byte : result) byte = from[byte & 15];
  return read<Bytes>(result) & (Bytes)(picks < 128);
#endif
}

SL_INLINE Bytes join(const Lane* lanes) {
#if defined(__AVX512F__)
  const __m256i low = _mm256_set_m128i((__m128i)lanes[1], (__m128i)lanes[0]);
  const __m256i high = _mm256_set_m128i((__m128i)lanes[3], (__m128i)lanes[2]);
  return (Bytes)_mm512_maskz_inserti64x4(0xff, _mm512_castsi256_si512(low), high, 1);
#elif defined(__AVX2__)
  return (Bytes)_mm256_set_m128i((__m128i)lanes[1], (__m128i)lanes[0]);
#else
  return lanes[0];
#endif
}

SL_INLINE Bytes repeat_lane(const char* from) {
#if defined(__AVX512F__)
  return (Bytes)_mm512_maskz_broadcast_i32x4(0xffff, read<__m128i>(from));
#elif defined(__AVX2__)
  return (Bytes)_mm256_broadcastsi128_si256(read<__m128i>(from));
#else
  return read<Bytes>(from);
#endif
}

SL_INLINE Bytes repeat_quad(const char* from) { return (Bytes)splat(read<int32_t>(from)); }

// Spelt out, so that every kernel rounds alike and a row's result does not depend on the batch.
SL_INLINE Floats multiply_add(Floats a, Floats b, Floats addend) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, addend);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, addend);
#elif defined(__aarch64__)
  return vfmaq_f32(addend, a, b);
#else
  return a * b + addend;
#endif
}

// To the nearest integer, and from a tie to the even one. NaN gives any number.
SL_INLINE Ints rounded(Floats values) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtps_epi32(0xffff, values);
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtps_epi32(values);
#elif defined(__SSE2__)
  return (Ints)_mm_cvtps_epi32(values);
#elif defined(__aarch64__)
  return (Ints)vcvtnq_s32_f32(values);
#else
  Ints result;
  for (int lane = 0; lane < kWidth; ++lane) result[lane] = __builtin_lrintf(values[lane]);
  return result;
#endif
}

// Four vectors of small integers as one of bytes, in order.
SL_INLINE Bytes narrowed(const Ints* four) {
#if defined(__AVX512BW__)
  const __m512i bytes = _mm512_packs_epi16(_mm512_packs_epi32((__m512i)four[0], (__m512i)four[1]),
                                           _mm512_packs_epi32((__m512i)four[2], (__m512i)four[3]));
  return (Bytes)pick<int32_t>((Ints)bytes, (Ints)bytes, [](int i) { return i % 4 * 4 + i / 4; });
#elif defined(__AVX2__)
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)four[0], (__m256i)four[1]),
                                           _mm256_packs_epi32((__m256i)four[2], (__m256i)four[3]));
  return (Bytes)pick<int32_t>((Ints)bytes, (Ints)bytes, [](int i) { return i % 2 * 4 + i / 2; });
#elif defined(__SSE2__)
  return (Bytes)_mm_packs_epi16(_mm_packs_epi32((__m128i)four[0], (__m128i)four[1]),
                                _mm_packs_epi32((__m128i)four[2], (__m128i)four[3]));
#else
  const auto evens = [](Bytes a, Bytes b) {
    return pick<uint8_t>(a, b, [](int i) { return 2 * i; });
  };
  return evens(evens((Bytes)four[0], (Bytes)four[1]), evens((Bytes)four[2], (Bytes)four[3]));
#endif
}

// In each lane, the first or second half of a's bytes, alternating with b's.
template <int Half>
SL_INLINE Bytes zip(Bytes a, Bytes b) {
  return pick<uint8_t>(
      a, b, [](int i) { return i % 2 * kVectorBytes + i / 16 * 16 + Half * 8 + i % 16 / 2; });
}

// From four vectors of bytes to four of quads, each with a byte from every vector. Done three
// times, it changes nothing.
SL_INLINE void interleave(Bytes* four) {
  const Bytes low_even = zip<0>(four[0], four[2]), low_odd = zip<0>(four[1], four[3]);
  const Bytes high_even = zip<1>(four[0], four[2]), high_odd = zip<1>(four[1], four[3]);
  four[0] = zip<0>(low_even, low_odd);
  four[1] = zip<1>(low_even, low_odd);
  four[2] = zip<0>(high_even, high_odd);
  four[3] = zip<1>(high_even, high_odd);
}

SL_INLINE void transpose_quads(const char* from, int64_t from_stride, char* to, int64_t to_stride) {
  Ints square[kWidth];
  SL_UNROLL
  for (int i = 0; i < kWidth; ++i)
    square[i] = read<Ints>(i ? from = pinned(from + from_stride) : from);
  transpose<int32_t>(square);
  SL_UNROLL
  for (int i = 0; i < kWidth; ++i) write(i ? to = pinned(to + to_stride) : to, square[i]);
}

// Lane i of the result is the sum of square[i]'s lanes.
template <int Step = kWidth / 2>
SL_INLINE Ints totals_of(Ints* square) {
  SL_UNROLL
  for (int i = 0; i < Step; ++i) {
    butterfly<int32_t, Step>(square[i], square[i + Step]);
    square[i] += square[i + Step];
  }
  if constexpr (Step > 1) return totals_of<Step / 2>(square);
  return square[0];
}

SL_INLINE int count_bits(uint64_t bits) { return __builtin_popcountll(bits); }

// The address need not be valid.
SL_INLINE void prefetch(const void* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

}  // namespace
}  // namespace sl
