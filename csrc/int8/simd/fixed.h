// Products with the dense and N:16 layouts. A vector holds four weights each of several matrix
// rows.
#pragma once

#include "../kernels.h"
#include "primitives.h"
#include "warmer.h"

namespace sl::int8 {
namespace {

constexpr int kStepBytes = 4 * kStripRows;
constexpr int kStripVectors = kStripRows / kWidth;
constexpr int kTileRows = 8;

// Kept is the number of weights stored for 16 columns of a row.
template <int Kept, int Group = kFixedGroup>
struct Fixed {
  static constexpr int kSteps = Group / 16 * Kept / 4;
  static constexpr int kValueBytes = kSteps * kStepBytes;
  static constexpr int kIndexBytes = Kept == 16 ? 0 : kValueBytes / 2;

  // Some vectors of one or two chunks, and the rows of the panel that they have yet to meet.
  template <int Vectors>
  struct Tile {
    const char* values[Vectors];
    const char* index[Vectors];
    Ints start[Vectors];
    const char* inputs;
    const float* scales;
    float* sums;
    int64_t stride;
    bool is_first;
  };

  template <int Rows, bool Skewed, int Vectors>
  static SL_INLINE void add_rows(Tile<Vectors>& tile) {
    Ints sums[Rows][Vectors];
    SL_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i)
      sums[i / Vectors][i % Vectors] = tile.start[i % Vectors];
    // Two steps share the bytes of their positions.
#pragma GCC unroll 1
    for (int pair = 0; pair < kSteps / 2; ++pair) {
      SL_UNROLL
      for (int half = 0; half < 2; ++half) {
        Bytes weights[Vectors], picks[Vectors];
        SL_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          weights[v] = read<Bytes>(tile.values[v] + (2 * pair + half) * kStepBytes);
          if constexpr (Kept < 16) {
            const auto both = read<Vector<uint16_t>>(tile.index[v] + pair * kStepBytes);
            picks[v] = (Bytes)(both >> 4 * half) & 15;
          }
        }
        const char* inputs = tile.inputs + pair * (128 / Kept) + half * (Kept == 16 ? 4 : 0);
        SL_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const char* at = inputs + row * Group + (Kept == 4 ? 16 * half : 0);
          const Bytes given = Kept == 16 ? repeat_quad(at) : repeat_lane(at);
          SL_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            Bytes picked = given;
            if constexpr (Kept < 16) picked = shuffle(given, picks[v]);
            sums[row][v] = (Skewed ? skewed_dot : dot)(sums[row][v], picked, weights[v]);
          }
        }
      }
    }
    SL_UNROLL
    for (int row = 0; row < Rows; ++row, tile.sums += tile.stride) {
      const Floats scale = splat(tile.scales[row]);
      SL_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* at = tile.sums + v * kWidth;
        const Floats before = tile.is_first ? Floats{} : read<Floats>(at);
        write(at, multiply_add(__builtin_convertvector(sums[row][v], Floats), scale, before));
      }
    }
    tile.inputs += Rows * Group;
    tile.scales += Rows;
  }

  // What cancels the inputs' offset, or the skew: the opposite of the product with zeros.
  template <bool Skewed>
  static SL_INLINE Ints start_for(const char* values) {
    if constexpr (!kInputOffset && !Skewed) return Ints{};
    Ints sums[2] = {};
    SL_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const Bytes weights = read<Bytes>(values + step * kStepBytes);
      sums[step % 2] = skewed_dot(sums[step % 2], splat(kInputOffset), weights);
    }
    return -(sums[0] + sums[1]);
  }

  // The tile's weights meet every row of the panel. Many says whether those may fill a tile.
  template <bool Many, int Vectors>
  static SL_INLINE void add_panel(Tile<Vectors>& tile, const Panel& panel, int64_t group,
                                  float* sums, int64_t stride, Warmer& warmer) {
    constexpr bool kSkewed = Many && kIsSkewed;
    SL_UNROLL
    for (int v = 0; v < Vectors; ++v) tile.start[v] = start_for<kSkewed>(tile.values[v]);
    tile.inputs = panel.bytes + group * panel.group_bytes;
    tile.scales = panel.scales + group * panel.room;
    tile.sums = sums;
    tile.stride = stride;
    tile.is_first = group == 0;
    int left = panel.count;
    for (; Many && left >= kTileRows; left -= kTileRows) {
      warmer.tick();
      add_rows<kTileRows, kSkewed>(tile);
    }
    if (left & 4) add_rows<4, kSkewed>(tile);
    if (left & 2) add_rows<2, kSkewed>(tile);
    if (left & 1) add_rows<1, kSkewed>(tile);
  }

  // Adds up as many strips as Vectors vectors span, and at least one.
  template <int Vectors, bool Many>
  static void add_strips(const Matrix& matrix, int64_t strip, const Panel& panel, float* sums,
                         int64_t stride, Warmer& warmer) {
    const int64_t groups = matrix.groups;
    for (int64_t group = 0; group < groups; ++group) {
      for (int first = 0; first < kStripVectors; first += Vectors) {
        Tile<Vectors> tile;
        SL_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const int64_t chunk = (strip + (first + v) / kStripVectors) * groups + group;
          const int within = (first + v) % kStripVectors * kVectorBytes;
          tile.values[v] = matrix.values + chunk * kValueBytes + within;
          tile.index[v] = matrix.index + chunk * kIndexBytes + within;
          // For few rows the stream is steady, and the processor's own prefetching does better.
          if (Many && within == 0) prefetch_next(tile.values[v], tile.index[v]);
        }
        add_panel<Many>(tile, panel, group, sums + first * kWidth, stride, warmer);
      }
    }
  }

  static SL_INLINE void prefetch_next(const char* values, const char* index) {
    SL_UNROLL
    for (int at = 0; at < kValueBytes; at += 64) prefetch(values, kValueBytes + at);
    SL_UNROLL
    for (int at = 0; at < kIndexBytes; at += 64) prefetch(index, kIndexBytes + at);
  }

  static bool multiply(const Matrix& matrix, int64_t first_strip, int strips, const Panel& panel,
                       const Sums& sums) {
    // Two vectors share each load of an input. Few rows wait for memory, which likes one stream.
    constexpr int kVectors = kRegisters == 32 ? 2 : 1, kStrips = kVectors > kStripVectors ? 2 : 1;
    const int64_t tiles = strips * kStripVectors / kVectors * (panel.count / kTileRows);
    Warmer warmer(sums.destination, tiles * matrix.groups);
    for (int done = 0; done < strips; ++done) {
      float* to = sums.data + done * kStripRows;
      if (panel.count < kTileRows) {
        add_strips<kStripVectors, false>(matrix, first_strip + done, panel, to, sums.stride,
                                         warmer);
      } else if (done + kStrips > strips) {
        add_strips<1, true>(matrix, first_strip + done, panel, to, sums.stride, warmer);
      } else {
        add_strips<kVectors, true>(matrix, first_strip + done, panel, to, sums.stride, warmer);
        done += kStrips - 1;
      }
    }
    return true;
  }
};

}  // namespace
}  // namespace sl::int8
