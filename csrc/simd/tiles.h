// The inner loop of a product: one tile of the pattern against one panel.
//
// Loads and stores bound it, not the arithmetic. So a run of entries shares one load of values and
// one of columns, and two rows share the loads of the columns that they have in common.
#pragma once

#include "formats.h"
#include "prefetcher.h"

namespace sl {
namespace {

// Where a column lies in a panel of `Lines` for each feature. `Scaled` says whether the tile's
// columns are stored times kLineBytes.
template <int Lines, bool Scaled>
SL_INLINE const char* column_of(const void* panel, size_t column) {
  return pinned(static_cast<const char*>(panel) + column * Lines * (Scaled ? 1 : kLineBytes));
}

// Two or four of a tile's columns, from one load.
template <int Count>
class ColumnRun {
 public:
  SL_INLINE explicit ColumnRun(const uint16_t* columns)
      : word_(Count == 4 ? read<uint64_t>(columns) : read<uint32_t>(columns)) {}

  SL_INLINE size_t operator[](int at) const {
    if (at == 3) return word_ >> 48;
    const uint32_t half = at == 2 ? word_ >> 32 : word_;
    return at == 1 ? half >> 16 : half & 0xffff;
  }

 private:
  uint64_t word_;
};

// One feature of a panel, held in registers.
template <class T, int Lines>
struct Row {
  static constexpr int kVectors = Lines * kLineBytes / kVectorBytes;
  Vector<T> vectors[kVectors];

  // The earlier sums are added last, so that no FMA waits for them to come from L2.
  SL_INLINE void finish(void* sums, const Segment* segment, bool overwrite) {
    char* to = pinned(static_cast<char*>(sums) + size_t{pinned(segment)->row} * sizeof vectors);
    if (__builtin_expect(!overwrite, true)) {
      SL_UNROLL
      for (int i = 0; i < kVectors; ++i) vectors[i] += read<Vector<T>>(to + i * kVectorBytes);
    }
    SL_UNROLL
    for (int i = 0; i < kVectors; ++i) write(to + i * kVectorBytes, vectors[i]);
  }
};

template <class T, int Lines, bool Scaled>
struct Tiles {
  using Sums = Row<T, Lines>;
  static constexpr int kVectors = Sums::kVectors, kRun = kPartLanes<T>;
  static constexpr bool kPairs = 2 * kVectors + 4 <= kRegisters;

  static SL_INLINE void add(Sums& row, Vector<T> value, const void* panel, size_t column) {
    const char* from = column_of<Lines, Scaled>(panel, column);
    SL_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      row.vectors[i] += value * read<Vector<T>>(from + i * kVectorBytes);
    }
  }

  static SL_INLINE void add_to_both(Sums& first, Sums& second, Vector<T> first_value,
                                    Vector<T> second_value, const void* panel, size_t column) {
    const char* from = column_of<Lines, Scaled>(panel, column);
    SL_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const Vector<T> input = in_register(read<Vector<T>>(from + i * kVectorBytes));
      first.vectors[i] += first_value * input;
      second.vectors[i] += second_value * input;
    }
  }

  static SL_INLINE void add_run(Sums& row, const T* values, const uint16_t* columns,
                                const void* panel) {
    const Vector<T> run = repeat_part(values);
    const ColumnRun<kRun> at(columns);
    add(row, spread_lane<T, 0>(run), panel, at[0]);
    add(row, spread_lane<T, 1>(run), panel, at[1]);
    if constexpr (kRun == 4) {
      add(row, spread_lane<T, 2>(run), panel, at[2]);
      add(row, spread_lane<T, 3>(run), panel, at[3]);
    }
  }

  template <bool InPlace>
  static void multiply(const TileEntries& tile, const void* all_values, const void* panel,
                       void* sums, bool overwrite, const Ahead& ahead) {
    const Segment* segment = tile.segments;
    const Segment* const end = segment + tile.segment_count;
    const uint16_t* columns = tile.columns;
    const T* values = static_cast<const T*>(all_values);
    Prefetcher prefetcher(ahead, tile.segment_count / (kPairs ? 2 : 1));
    // Two rows at a time hide the latency of an FMA and halve the loop's own cost.
    for (; kPairs && segment + 1 < end; segment += 2) {
      const size_t longer = segment[0].length, shorter = segment[1].length;
      const T* first_values = InPlace ? values + segment[0].start : values;
      const T* second_values = InPlace ? values + segment[1].start : values + longer;
      const uint16_t* second_columns = columns + longer;
      prefetcher.step();
      if (InPlace) prefetch_later_values(values, segment);
      if (InPlace) prefetch_later_values(values, segment + 1);
      Sums first = {}, second = {};
      size_t k = 0;
      if constexpr (kSharesLoads && sizeof(T) == 4) {
        for (const size_t shared = __builtin_popcount(segment->shared); k < shared; ++k) {
          add_to_both(first, second, splat(first_values[k]), splat(second_values[k]), panel,
                      columns[k]);
        }
      }
      for (; k + kRun <= shorter; k += kRun) {
        add_run(first, first_values + k, columns + k, panel);
        add_run(second, second_values + k, second_columns + k, panel);
      }
      for (; k < shorter; ++k) {
        add(first, splat(first_values[k]), panel, columns[k]);
        add(second, splat(second_values[k]), panel, second_columns[k]);
      }
      second.finish(sums, segment + 1, overwrite);
      for (; k < longer; ++k) add(first, splat(first_values[k]), panel, columns[k]);
      first.finish(sums, segment, overwrite);
      columns = second_columns + shorter;
      if (!InPlace) values = second_values + shorter;
    }
    for (; segment < end; ++segment) {
      const uint16_t* const last = columns + segment->length;
      const T* value = InPlace ? values + segment->start : values;
      prefetcher.step();
      if (InPlace) prefetch_later_values(values, segment);
      Sums row = {};
      for (; !kPairs && last - columns >= kRun; columns += kRun, value += kRun) {
        add_run(row, value, columns, panel);
      }
      while (columns < last) add(row, splat(*value++), panel, *columns++);
      row.finish(sums, segment, overwrite);
      if (!InPlace) values = value;
    }
  }
};

template <class Scaled, class Unscaled>
void multiply_tile(const TileEntries& tile, const void* values, bool in_place, const void* panel,
                   void* sums, bool overwrite, const Ahead& ahead) {
  auto* const direct =
      tile.scaled ? Scaled::template multiply<true> : Unscaled::template multiply<true>;
  auto* const ordered =
      tile.scaled ? Scaled::template multiply<false> : Unscaled::template multiply<false>;
  (in_place ? direct : ordered)(tile, values, panel, sums, overwrite, ahead);
}

}  // namespace
}  // namespace sl
