// Products with the layouts that have a mask, of which a bit stands for Unit columns: 4 or 1.
#pragma once

#include "../kernels.h"
#include "entries.h"
#include "fixed.h"
#include "masks.h"
#include "warmer.h"

namespace sl::int8 {
namespace {

// Up to so many rows, spreading the weights out again for each is quicker than rearranging them.
constexpr int kLoneRows = 1 + kRearrangeCycles / kExpandCycles;

template <int Unit>
struct Masked {
  static constexpr int kMaskBytes = kMaskedGroup / Unit / 8;  // of a segment
  static constexpr int kSegmentVectors = kMaskedGroup / kVectorBytes;
  static constexpr int kChunkMaskBytes = kStripRows * kMaskBytes;
  static constexpr int kChunkSumBytes = (Unit == 4 ? 2 : 1) * kStripRows * sizeof(int16_t);

  // Null if the strip claims to start outside the values.
  static SL_INLINE const char* values_of(const Matrix& matrix, int64_t strip) {
    const int64_t start = read<int64_t>(matrix.starts + strip * sizeof start);
    return start >= 0 && start <= matrix.value_bytes ? matrix.values + start : nullptr;
  }

  // Whether a chunk's values end in time. Only the last few chunks need to be counted.
  static SL_INLINE bool fits(const Matrix& matrix, const char* masks, const char* values) {
    int64_t left = matrix.values + matrix.value_bytes - values;
    if (left >= kStripRows * kMaskedGroup) return true;
    for (int at = 0; at < kChunkMaskBytes; at += 8) {
      left -= Unit * count_bits(read<uint64_t>(masks + at));
    }
    return left >= 0;
  }

  // What cancels the inputs' offset, or the skew, for kWidth segments.
  template <bool Skewed>
  static SL_INLINE Ints starts_for(const Matrix& matrix, int64_t chunk, int first_row) {
    const int at = (first_row + Skewed * kStripRows) * sizeof(int16_t);
    const auto sums =
        read<Vector<int16_t, kVectorBytes / 2>>(matrix.sums + chunk * kChunkSumBytes + at);
    return __builtin_convertvector(sums, Ints) * (Skewed ? -1 : -kInputOffset);
  }

  // A lone row times kWidth segments, whose weights are spread out to meet it.
  static SL_INLINE Ints dot_segments(const char* inputs, const char* masks, const char*& values) {
    Ints sums[kWidth];
    SL_UNROLL
    for (int row = 0; row < kWidth; ++row) {
      prefetch(values, kStripRows * kMaskedGroup);
      sums[row] = Ints{};
      SL_UNROLL
      for (int v = 0; v < kSegmentVectors; ++v) {
        const Bytes weights = expand<Unit>(masks + row * kMaskBytes, v, values);
        sums[row] = dot(sums[row], read<Bytes>(inputs + v * kVectorBytes), weights);
      }
    }
    return totals_of(sums);
  }

  // For more rows, kWidth segments are put in the dense layout once.
  static __attribute__((noinline)) const char* add_expanded(const char* masks, const char* values,
                                                            const Panel& panel, int64_t group,
                                                            float* sums, int64_t stride,
                                                            Warmer& warmer) {
    using Dense = Fixed<16, kMaskedGroup>;
    Bytes rows[kWidth][kSegmentVectors];
    for (int row = 0; row < kWidth; ++row) {
      prefetch(values, kStripRows * kMaskedGroup);
      SL_UNROLL
      for (int v = 0; v < kSegmentVectors; ++v) {
        rows[row][v] = expand<Unit>(masks + row * kMaskBytes, v, values);
      }
    }
    alignas(kStepBytes) char steps[Dense::kValueBytes];
    for (int v = 0; v < kSegmentVectors; ++v) {
      transpose_quads(reinterpret_cast<const char*>(&rows[0][v]), kMaskedGroup,
                      steps + v * kWidth * kStepBytes, kStepBytes);
    }
    Dense::Tile<1> tile;
    tile.values[0] = steps;
    Dense::add_panel<true>(tile, panel, group, sums, stride, warmer);
    return values;
  }

  static bool by_row(const Matrix& matrix, int64_t first_strip, int strips, const Panel& panel,
                     const Sums& sums) {
    const int64_t tiles = strips * kStripVectors * (panel.count / kTileRows);
    Warmer warmer(sums.destination, tiles * matrix.groups);
    for (int strip = 0; strip < strips; ++strip) {
      const char* values = values_of(matrix, first_strip + strip);
      if (!values) return false;
      for (int64_t group = 0; group < matrix.groups; ++group) {
        const int64_t chunk = (first_strip + strip) * matrix.groups + group;
        const char* masks = matrix.index + chunk * kChunkMaskBytes;
        if (!fits(matrix, masks, values)) return false;
        for (int at = 0; at < kChunkMaskBytes; at += 64) prefetch(masks, 4 * kChunkMaskBytes + at);
        prefetch(matrix.sums, (chunk + 8) * kChunkSumBytes);
        for (int first = 0; first < kStripRows; first += kWidth, masks += kWidth * kMaskBytes) {
          float* to = sums.data + strip * kStripRows + first;
          if (panel.count > kLoneRows) {
            values = add_expanded(masks, values, panel, group, to, sums.stride, warmer);
            continue;
          }
          const char* const begin = values;
          for (int row = 0; row < panel.count; ++row, to += sums.stride) {
            values = begin;
            const char* inputs = panel.bytes + group * panel.group_bytes + row * kMaskedGroup;
            const Ints exact =
                starts_for<false>(matrix, chunk, first) + dot_segments(inputs, masks, values);
            write(to, multiply_add(__builtin_convertvector(exact, Floats),
                                   splat(panel.scales[group * panel.room + row]),
                                   group ? read<Floats>(to) : Floats{}));
          }
        }
      }
    }
    return true;
  }

  // A block is one broadcast, and one dot product for each vector of quads.
  template <int Vectors>
  static SL_INLINE void add_blocks(Ints* sums, const char* quads, uint32_t bits,
                                   const char*& values) {
    for (; bits; bits &= bits - 1, values += 4) {
      const char* inputs = pinned(quads + unsigned(__builtin_ctz(bits) * Vectors * kVectorBytes));
      const Bytes weights = repeat_quad(values);
      SL_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums[v] = skewed_dot(sums[v], read<Bytes>(inputs + v * kVectorBytes), weights);
      }
    }
  }

  template <int Vectors>
  static SL_INLINE const char* add_chunk(const Matrix& matrix, int64_t chunk, const char* values,
                                         const char* next_values, const char* inputs,
                                         const float* scales, bool is_first, float* to,
                                         Warmer& warmer) {
    const char* masks = matrix.index + chunk * kChunkMaskBytes;
    constexpr bool kSkewed = kIsSkewed && Unit == 4;
    int32_t starts[kStripRows];
    for (int row = 0; row < kStripRows; row += kWidth) {
      write(starts + row, starts_for<kSkewed>(matrix, chunk, row));
    }
    [[maybe_unused]] Entries entries;
    if constexpr (Unit == 1) entries.list(masks, values);
    const int64_t ahead = next_values - values;
    Floats scale[Vectors];
    SL_UNROLL
    for (int v = 0; v < Vectors; ++v) scale[v] = read<Floats>(scales + v * kWidth);
    inputs = pinned(inputs);
    for (int row = 0; row < kStripRows; ++row, to += Vectors * kWidth) {
      prefetch(values, ahead);
      warmer.tick();
      Ints sums[Vectors];
      SL_UNROLL
      for (Ints& sum : sums) sum = kInputOffset || kSkewed ? splat(starts[row]) : Ints{};
      if constexpr (Unit == 1) {
        entries.add<Vectors>(row, sums, inputs, values);
      } else {
        add_blocks<Vectors>(sums, inputs, read<uint32_t>(masks + row * kMaskBytes), values);
      }
      static constexpr float kZeros[Vectors * kWidth] = {};
      const float* before = pinned(is_first ? kZeros : to);
      SL_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        write(to + v * kWidth, multiply_add(__builtin_convertvector(sums[v], Floats), scale[v],
                                            read<Floats>(before + v * kWidth)));
      }
    }
    return values;
  }

  // A group of the panel stays in L1 while all the strips meet it.
  template <int Vectors = kPanelVectors>
  static bool by_feature(const Matrix& given, int64_t first_strip, int strips, const Panel& panel,
                         const Sums& sums) {
    if constexpr (constexpr int kFewer = Vectors - (Unit == 1 ? 4 : 1); kFewer > 0) {
      if (panel.room <= kFewer * kWidth) {
        return by_feature<kFewer>(given, first_strip, strips, panel, sums);
      }
    }
    const Matrix matrix = given;
    Warmer warmer(sums.destination, strips * matrix.groups * kStripRows);
    const char* values[kMaxStrips];
    for (int strip = 0; strip < strips; ++strip) {
      if (!(values[strip] = values_of(matrix, first_strip + strip))) return false;
    }
    for (int64_t group = 0; group < matrix.groups; ++group) {
      for (int strip = 0; strip < strips; ++strip) {
        const int64_t chunk = (first_strip + strip) * matrix.groups + group;
        if (!fits(matrix, matrix.index + chunk * kChunkMaskBytes, values[strip])) return false;
        for (int at = 0; at < kChunkMaskBytes; at += 64) {
          prefetch(matrix.index, (chunk + matrix.groups) * kChunkMaskBytes + at);
        }
        prefetch(matrix.sums, (chunk + matrix.groups) * kChunkSumBytes);
        values[strip] = add_chunk<Vectors>(
            matrix, chunk, values[strip], values[strip + 1 < strips ? strip + 1 : 0],
            panel.bytes + group * panel.group_bytes, panel.scales + group * panel.room, group == 0,
            sums.data + strip * kStripRows * Vectors * kWidth, warmer);
      }
    }
    return true;
  }
};

}  // namespace
}  // namespace sl::int8
