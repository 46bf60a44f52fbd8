// Round floats to bytes, and multiply those by int8 weights. The dot product is all that differs
// between instruction sets.
#pragma once

#include "lines.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace sl::fused {
namespace {

// The sums are spelt in assembly, since with intrinsics GCC copies each of them at every step.
#if defined(SL_VNNI) || defined(__ARM_FEATURE_DOTPROD)
constexpr int kWeightLimit = 0;

// Adds the products of a lane's four bytes with four weights to it, for two blocks.
SL_INLINE Ints add_products(Ints sums, const Ints* inputs, const Ints* weights) {
  SL_EACH(i, 2) {
#if defined(SL_VNNI)
    asm(SL_VNNI " %2, %1, %0" : "+v"(sums) : "v"(inputs[i]), "v"(weights[i]));
#else
    sums = (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)inputs[i], (int8x16_t)weights[i]);
#endif
  }
  return sums;
}
#else
// Without a dot product, two products of each block are summed in 16 bits. The matrix pairs its
// blocks so that this cannot overflow, which saves a quarter of the multiplications.
constexpr int kWeightLimit = INT16_MAX / UINT8_MAX;
using Shorts = Vector<int16_t>;

SL_INLINE Shorts sums_of_two(Ints inputs, Ints weights) {
#if defined(__AVX512BW__)
  return (Shorts)_mm512_maddubs_epi16((__m512i)inputs, (__m512i)weights);
#elif defined(__AVX2__)
  return (Shorts)_mm256_maddubs_epi16((__m256i)inputs, (__m256i)weights);
#else
  const Vector<uint16_t> x = (Vector<uint16_t>)inputs, w = (Vector<uint16_t>)weights;
  return (Shorts)(x & 255) * ((Shorts)(w << 8) >> 8) + (Shorts)(x >> 8) * ((Shorts)w >> 8);
#endif
}

SL_INLINE Ints add_products(Ints sums, const Ints* inputs, const Ints* weights) {
  const Shorts halves = sums_of_two(inputs[0], weights[0]) + sums_of_two(inputs[1], weights[1]);
#if defined(__AVX2__)
  Ints products;
  asm("vpmaddwd %2, %1, %0" : "=v"(products) : "v"(halves), "v"(Shorts{} + 1));
  asm("vpaddd %1, %0, %0" : "+v"(sums) : "v"(products));
  return sums;
#else
  return sums + ((Ints)((Words)halves << 16) >> 16) + ((Ints)halves >> 16);
#endif
}
#endif

// Arm's dot product takes signed inputs, and the others unsigned ones.
#if defined(__ARM_FEATURE_DOTPROD)
constexpr uint32_t kByteShift = 128;
#else
constexpr uint32_t kByteShift = 0;
#endif

// Maps a range that includes zero to bytes, so that zero is exact.
struct Coder {
  Floats scale, inverse, zero;

  Coder() = default;
  SL_INLINE Coder(Floats low, Floats high) {
    // A little under the last level, since both ends are rounded.
    scale = at_least(splat(1e-30f), high - low) * (1 / 254.9f);
    inverse = 1 / scale;
    zero = kRounder - (low * inverse + kRounder);
  }

  SL_INLINE Floats offset() const { return (float(kByteShift) - zero) * scale; }

  SL_INLINE Floats bytes_of(const Floats* four) const {
    Words bytes = Words{} - kRounderBits * 0x01010101u;
    SL_EACH(i, 4) bytes += (Words)(four[i] * inverse + (zero + kRounder)) << 8 * i;
    return (Floats)(bytes ^ kByteShift * 0x01010101u);
  }
};

// The lines of a quad. Past the last feature the factor is zero, and any line serves.
struct Quad {
  int64_t lines[4];
  Floats factors[4];

  SL_INLINE Quad(int64_t first, int64_t features, const float* all_factors) {
    SL_EACH(i, 4) {
      lines[i] = smaller(first + i, features - 1);
      factors[i] = splat(all_factors[first + i]);
    }
  }

  SL_INLINE Floats bytes_of(const float* input, int vector, const Coder& coder) const {
    Floats four[4];
    SL_EACH(i, 4) four[i] = get(input, lines[i], vector) * factors[i];
    return coder.bytes_of(four);
  }
};

void find_range(const float* input, const float* factors, int64_t features, int vectors,
                float* range) {
  with_vectors(vectors, [&](auto count) {
    constexpr int V = count;
    Floats low[V] = {}, high[V] = {}, total[V] = {};
    for (int64_t line = 0; line < features; ++line) {
      SL_EACH(v, V) {
        const Floats x = get(input, line, v) * factors[line];
        low[v] = at_most(low[v], x);
        high[v] = at_least(high[v], x);
        total[v] += x;
      }
    }
    // A comparison forgets NaN, and the sum does not.
    SL_EACH(v, V) put(range, 0, v, low[v]), put(range, 1, v, high[v] + total[v] * 0);
  });
}

void round(const float* input, const float* factors, int64_t features, int vectors, float* output,
           float* coding) {
  find_range(input, factors, features, vectors, coding);
  with_vectors(vectors, [&](auto count) {
    constexpr int V = count;
    Coder coders[V];
    SL_EACH(v, V) {
      coders[v] = Coder(get(coding, 0, v), get(coding, 1, v));
      put(coding, 0, v, coders[v].scale), put(coding, 1, v, coders[v].offset());
    }
    for (int64_t first = 0; first < features; first += 4) {
      const Quad quad(first, features, factors);
      SL_EACH(v, V) put(output, first / 4, v, quad.bytes_of(input, v, coders[v]));
    }
  });
}

}  // namespace
}  // namespace sl::fused
