// Vectors of the compiler's own vector types, and the one shuffle that everything is built from.
#pragma once

#include <stdint.h>
#include <string.h>

#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define SL_INLINE inline __attribute__((always_inline))
#define SL_INLINE_LAMBDA __attribute__((always_inline))
#define SL_UNROLL _Pragma("GCC unroll 16")

// The byte dot product of x86. With SL_AVX_VNNI it has 256 bits, and is spelt in assembly, which
// needs no newer compiler and lets a processor with AVX-512 test the same code in its own encoding.
#if defined(__AVX512VNNI__) || (defined(SL_AVX_VNNI) && defined(SL_VNNI_AS_AVX512))
#define SL_VNNI "vpdpbusd"
#elif defined(SL_AVX_VNNI)
#define SL_VNNI "%{vex%} vpdpbusd"
#endif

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

// Two rows' sums must fit the registers with room to spare, and their values be cheap to reorder.
constexpr bool kSharesLoads = kVectorBytes == 64;

template <class T, int Bytes>
struct VectorType {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes = kVectorBytes>
using Vector = typename VectorType<T, Bytes>::type;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
// A vector is made of parts, within which shuffles are cheapest.
template <class T>
using Part = Vector<T, 16>;
template <class T>
constexpr int kPartLanes = 16 / sizeof(T);

template <class T>
SL_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

// Unlike memcpy, this keeps the type, and GCC then keeps a sum in one register throughout.
template <class V>
struct __attribute__((packed, may_alias)) Unaligned {
  V value;
};
static_assert(alignof(Unaligned<Vector<float>>) == 1, "an ABI may overrule `packed`");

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

// Keeps the compiler from loading a vector again for each of its uses.
template <class V>
SL_INLINE V in_register(V vector) {
#if defined(__x86_64__)
  asm("" : "+v"(vector));
#endif
  return vector;
}

constexpr int butterfly_lane(int lanes, int step, bool high, int lane) {
  return (lane & step ? lanes + lane - step : lane) + (high ? step : 0);
}

constexpr int zip_lane(int lanes, int step, int lane) {
  return lane / step % 2 * lanes + lane / 4 * 4 + (step == 1 ? lane % 4 / 2 : lane % 2);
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

// In each part of four lanes, takes runs of Step lanes from a and b in turn.
template <class T, int Step>
SL_INLINE void zip_parts(Vector<T> a, Vector<T> b, Vector<T>& low, Vector<T>& high) {
  low = pick<T>(a, b, [](int lane) { return zip_lane(kLanes<T>, Step, lane); });
  high = pick<T>(a, b, [](int lane) { return zip_lane(kLanes<T>, Step, lane) + 2; });
}

template <class T, int Step = kLanes<T> / 2>
SL_INLINE void transpose(Vector<T>* square) {
  // The last two steps as zips, each of which is one cheap instruction on every processor.
  if constexpr (Step == 2 && kPartLanes<T> == 4) {
    SL_UNROLL
    for (Vector<T>* four = square; four < square + kLanes<T>; four += 4) {
      Vector<T> pairs[4];
      zip_parts<T, 1>(four[0], four[1], pairs[0], pairs[2]);
      zip_parts<T, 1>(four[2], four[3], pairs[1], pairs[3]);
      zip_parts<T, 2>(pairs[0], pairs[1], four[0], four[1]);
      zip_parts<T, 2>(pairs[2], pairs[3], four[2], four[3]);
    }
    return;
  }
  SL_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) {
    if (!(i & Step)) butterfly<T, Step>(square[i], square[i + Step]);
  }
  if constexpr (Step > 1) transpose<T, Step / 2>(square);
}

// The 16 bytes at `from`, in every part.
template <class T>
SL_INLINE Vector<T> repeat_part(const T* from) {
#if defined(__AVX512F__)
  return (Vector<T>)_mm512_maskz_broadcast_f32x4(0xffff, read<Part<float>>(from));
#elif defined(__AVX2__)
  return (Vector<T>)_mm256_broadcastsi128_si256((__m128i)read<Part<float>>(from));
#else
  return read<Vector<T>>(from);
#endif
}

// Fills each part with one of its lanes.
template <class T, int Lane>
SL_INLINE Vector<T> spread_lane(Vector<T> vector) {
  return pick<T>(vector, vector, [](int lane) { return lane - lane % kPartLanes<T> + Lane; });
}

template <class T>
constexpr int even_lane(int lane) {
  const int within = lane % kPartLanes<T>, half = kPartLanes<T> / 2;
  return within / half * kLanes<T> + lane - within + within % half * 2;
}

// In each part, the sums of a's neighbouring lanes and then those of b's.
template <class T>
SL_INLINE Vector<T> add_neighbours(Vector<T> a, Vector<T> b) {
  return pick<T>(a, b, [](int lane) { return even_lane<T>(lane); }) +
         pick<T>(a, b, [](int lane) { return even_lane<T>(lane) + 1; });
}

template <class T, int Bytes = kVectorBytes>
SL_INLINE Part<T> add_parts(Vector<T, Bytes> vector) {
  if constexpr (Bytes == sizeof(Part<T>)) {
    return vector;
  } else {
    using Half = Vector<T, Bytes / 2>;
    const char* halves = reinterpret_cast<const char*>(&vector);
    return add_parts<T, Bytes / 2>(read<Half>(halves) + read<Half>(halves + sizeof(Half)));
  }
}

#if defined(__AVX512F__)
// The lanes that have a bit in `chosen`, moved to the front.
SL_INLINE Vector<float> compress(Vector<float> vector, uint16_t chosen) {
  return _mm512_mask_compress_ps(vector, chosen, vector);
}

// The lanes that have a bit in `chosen` take a's in turn, and the others b's.
SL_INLINE Vector<float> merge_lanes(Vector<float> a, Vector<float> b, uint16_t chosen) {
  return _mm512_mask_expand_ps(_mm512_mask_expand_ps(b, ~chosen, b), chosen, a);
}
#endif

}  // namespace
}  // namespace sl
