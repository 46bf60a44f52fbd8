// Unstructured weights times many rows. Any four make a block, once their columns are interleaved.
#pragma once

#include "../kernels.h"
#include "masks.h"

namespace sl::int8 {
namespace {

// A group's columns are followed by one of zeros, or where weights are unsigned by their opposites.
constexpr int kGroupColumns = SL_UNSIGNED_WEIGHTS ? 2 * kMaskedGroup : kMaskedGroup + 1;

// A column's rows come in the order that `interleave` turns back into that of the quads.
void to_columns(const Panel& quads) {
  const int room = quads.room, sets = room / kVectorBytes;
  for (int64_t group = 0; group < quads.groups; ++group) {
    char* at = quads.bytes + group * quads.group_bytes;
    for (int col = 0; col < kMaskedGroup; col += 4, at += 4 * room) {
      Bytes vectors[kPanelVectors];
      SL_UNROLL
      for (int i = 0; i < kPanelVectors; ++i) {
        vectors[i] = i < 4 * sets ? read<Bytes>(at + i * kVectorBytes) : Bytes{};
      }
      SL_UNROLL
      for (int set = 0; set < kPanelVectors / 4; ++set) {
        if (set >= sets) break;
        Bytes* four = vectors + 4 * set;
        interleave(four);
        interleave(four);
        SL_UNROLL
        for (int i = 0; i < 4; ++i) {
          char* to = at + i * room + set * kVectorBytes;
          write(to, four[i]);
          if (SL_UNSIGNED_WEIGHTS) write(to + kMaskedGroup * room, -four[i]);
        }
      }
    }
    if (!SL_UNSIGNED_WEIGHTS) memset(at, 0, room);
  }
}

// The columns of the weights in each segment of a chunk.
class Entries {
 public:
  SL_INLINE void list(const char* masks, [[maybe_unused]] const char* values) {
    for (int row = 0; row < kStripRows; ++row, masks += kMaskedGroup / 8) {
      uint8_t* end = list_bits(masks + 8, 64, list_bits(masks, 0, columns_[row]));
      write<uint32_t>(end, kMaskedGroup * 0x01010101u);  // fills up a last block
      counts_[row] = end - columns_[row];
    }
#if SL_UNSIGNED_WEIGHTS
    static_assert(kMaskedGroup == 128, "a weight's sign bit chooses the opposite column");
    for (int row = 0; row < kStripRows; values += counts_[row++]) {
      for (int at = 0; at == 0 || at < counts_[row]; at += kVectorBytes) {
        const Bytes weights = read<Bytes>(values + at);
        write(columns_[row] + at, read<Bytes>(columns_[row] + at) | (weights & 128));
        write(magnitudes_[row] + at, magnitudes_of(weights));
      }
      write<uint32_t>(magnitudes_[row] + counts_[row], 0);
    }
#endif
  }

  template <int Vectors>
  SL_INLINE void add(int row, Ints* sums, const char* inputs, const char*& values) const {
    const int64_t count = counts_[row];
    for (int64_t at = 0; at < count; at += 4) {
      const Bytes weights = repeat_quad((SL_UNSIGNED_WEIGHTS ? magnitudes_[row] : values) + at);
      const char* columns[4];
      SL_UNROLL
      for (int i = 0; i < 4; ++i)
        columns[i] = inputs + size_t{columns_[row][at + i]} * Vectors * kWidth;
      SL_UNROLL
      for (int set = 0; set < Vectors / 4; ++set) {
        Bytes four[4];
        SL_UNROLL
        for (int i = 0; i < 4; ++i)
          four[i] = in_register(read<Bytes>(columns[i] + set * kVectorBytes));
        interleave(four);
        SL_UNROLL
        for (int i = 0; i < 4; ++i) {
#if SL_UNSIGNED_WEIGHTS
          sums[4 * set + i] = dot_magnitudes(sums[4 * set + i], four[i], weights);
#else
          sums[4 * set + i] = dot(sums[4 * set + i], four[i], weights);
#endif
        }
      }
    }
    values += count;
  }

 private:
  alignas(64) uint8_t columns_[kStripRows][kMaskedGroup + 64];
  alignas(64) char magnitudes_[kStripRows][SL_UNSIGNED_WEIGHTS ? kMaskedGroup + 32 : 1];
  int counts_[kStripRows];
};

}  // namespace
}  // namespace sl::int8
