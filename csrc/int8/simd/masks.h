// Reads values that are stored without their gaps, and the mask that says where they belong.
#pragma once

#include "primitives.h"

namespace sl {
namespace {

constexpr uint8_t kGap = 128;  // a pick that gives zero, even with up to 8 added

struct MaskTables {
  // For 16 bytes, the picks are the sum of those for the mask's low and high byte.
  alignas(16) uint8_t low[256][16], high[256][16];
  alignas(16) uint8_t quads[16][16];
  uint64_t set_bits[256];  // a byte for the position of each
};

constexpr MaskTables mask_tables() {
  MaskTables tables{};
  for (int mask = 0; mask < 256; ++mask) {
    int seen = 0;
    for (int bit = 0; bit < 8; ++bit) {
      const bool is_set = mask >> bit & 1;
      tables.low[mask][bit] = tables.high[mask][8 + bit] = is_set ? seen : kGap;
      for (int byte = 0; byte < 4 && mask < 16 && bit < 4; ++byte) {
        tables.quads[mask][4 * bit + byte] = is_set ? 4 * seen + byte : kGap;
      }
      if (is_set) tables.set_bits[mask] |= uint64_t(bit) << 8 * seen++;
    }
    for (int bit = 8; bit < 16; ++bit) tables.low[mask][bit] = seen;
  }
  return tables;
}
constexpr MaskTables kMaskTables = mask_tables();

#if defined(__AVX512VBMI2__)
constexpr int kExpandCycles = 10;
#else
constexpr int kExpandCycles = 30;
#endif

// Vector number `vector` of a segment's weights, gaps included, where each bit of `mask` stands
// for Unit bytes. `values` moves past those that it holds.
template <int Unit>
SL_INLINE Bytes expand(const char* mask, int vector, const char*& values) {
#if defined(__AVX512F__)
  if constexpr (Unit == 4) {
    const uint16_t bits = read<uint16_t>(mask + 2 * vector);
    const __m512i stored = read<__m512i>(values);
    values += 4 * count_bits(bits);
    return (Bytes)_mm512_maskz_expand_epi32(bits, stored);
  }
#endif
#if defined(__AVX512VBMI2__)
  const uint64_t bits = read<uint64_t>(mask + 8 * vector);
  const __m512i stored = read<__m512i>(values);
  values += count_bits(bits);
  return (Bytes)_mm512_maskz_expand_epi8(bits, stored);
#else
  constexpr int kCount = kVectorBytes / 16;
  Lane stored[kCount], picks[kCount];
  SL_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const int lane = vector * kCount + i;
    stored[i] = read<Lane>(values);
    if constexpr (Unit == 4) {
      const unsigned bits = read<uint8_t>(mask + lane / 2) >> lane % 2 * 4 & 15;
      picks[i] = read<Lane>(kMaskTables.quads[bits]);
      values += 4 * count_bits(bits);
    } else {
      const unsigned bits = read<uint16_t>(mask + 2 * lane);
      picks[i] = read<Lane>(kMaskTables.low[bits & 255]) + read<Lane>(kMaskTables.high[bits >> 8]);
      values += count_bits(bits);
    }
  }
  return shuffle(join(stored), join(picks));
#endif
}

// Writes `first` plus the position of each set bit, and up to 64 bytes in all. Returns their end.
SL_INLINE uint8_t* list_bits(const char* mask, uint8_t first, uint8_t* list) {
#if defined(__AVX512VBMI2__)
  constexpr uint64_t kEight = 0x0808'0808'0808'0808, kCounting = 0x0706'0504'0302'0100;
  const Bytes positions = (Bytes)(Vector<uint64_t>{0, 1, 2, 3, 4, 5, 6, 7} * kEight + kCounting);
  const uint64_t bits = read<uint64_t>(mask);
  write(list, _mm512_maskz_compress_epi8(bits, (__m512i)(positions + first)));
  return list + count_bits(bits);
#else
  SL_UNROLL
  for (int byte = 0; byte < 8; ++byte) {
    const unsigned bits = read<uint8_t>(mask + byte);
    write<uint64_t>(list, kMaskTables.set_bits[bits] + (first + 8 * byte) * 0x0101'0101'0101'0101u);
    list += count_bits(bits);
  }
  return list;
#endif
}

}  // namespace
}  // namespace sl
