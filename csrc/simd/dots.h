// The inner loop of a sampled product: a dot product for each entry of one tile.
#pragma once

#include "tiles.h"

namespace sl {
namespace {

// Adds the products of two vectors of a panel to the lanes of a sum.
template <class T>
struct PlainTerms {
  using Sum = T;
  static SL_INLINE Vector<T> first(Vector<T> a, Vector<T> b) { return a * b; }
  static SL_INLINE Vector<T> next(Vector<T> sum, Vector<T> a, Vector<T> b) { return sum + a * b; }
};

// Summing a vector's lanes is slow, so the dots of a run of entries share that work.
template <int Count, class T, class Dot>
SL_INLINE void sample_run(const uint16_t* columns, T* dots, bool overwrite, const Dot& dot) {
  Vector<T> low, high;
  if constexpr (Count == 1) {
    low = dot(*columns);
    high = low = add_neighbours<T>(low, low);
  } else {
    const ColumnRun<Count> at(columns);
    low = dot(at[0]);
    high = low = add_neighbours<T>(low, dot(at[1]));
    if constexpr (Count == 4) {
      high = dot(at[2]);
      high = add_neighbours<T>(high, dot(at[3]));
    }
  }
  const Part<T> sums = add_parts<T>(kPartLanes<T> == 4 ? add_neighbours<T>(low, high) : low);
  if constexpr (Count == kPartLanes<T>) {
    write(dots, overwrite ? sums : sums + read<Part<T>>(dots));
  } else {
    for (int i = 0; i < Count; ++i) dots[i] = overwrite ? sums[i] : sums[i] + dots[i];
  }
}

// Calls dot(column) for each of `count` entries in turn, and moves past them. The lanes of its
// result add up to the entry's dot product.
template <class T, class Dot>
SL_INLINE void sample_segment(size_t count, const uint16_t*& columns, T*& dots, bool overwrite,
                              const Dot& dot) {
  constexpr int kRun = kPartLanes<T>;
  for (; count >= kRun; count -= kRun, columns += kRun, dots += kRun) {
    sample_run<kRun>(columns, dots, overwrite, dot);
  }
  if (count & 2) {
    sample_run<2>(columns, dots, overwrite, dot);
    columns += 2, dots += 2;
  }
  if (count & 1) sample_run<1>(columns++, dots++, overwrite, dot);
}

template <class Terms, int Lines, bool Scaled>
struct Sampler {
  using T = typename Terms::Sum;
  using Feature = Row<T, Lines>;
  static constexpr int kVectors = Feature::kVectors;

  static SL_INLINE void load_left(Feature& left, const void* rows, const Segment* segment) {
    const char* row = pinned(static_cast<const char*>(rows) + segment[0].row * sizeof left);
    const char* later = pinned(static_cast<const char*>(rows) + segment[2].row * sizeof left);
    SL_UNROLL
    for (int i = 0; i < kVectors; ++i) left.vectors[i] = read<Vector<T>>(row + i * kVectorBytes);
    SL_UNROLL
    for (int line = 0; line < Lines; ++line) __builtin_prefetch(later + line * kLineBytes);
  }

  static void sample(const TileEntries& tile, const void* rows, const void* panel, T* dots,
                     bool overwrite, const Ahead& ahead) {
    Prefetcher prefetcher(ahead, tile.segment_count);
    const uint16_t* columns = tile.columns;
    const uint16_t* const end = columns + tile.entry_count;
    for (const Segment* segment = tile.segments; columns < end; ++segment) {
      prefetcher.step();
      Feature left;
      load_left(left, rows, segment);
      const auto dot = [&](size_t column) SL_INLINE_LAMBDA {
        const char* right = column_of<Lines, Scaled>(panel, column);
        Vector<T> sum = Terms::first(left.vectors[0], read<Vector<T>>(right));
        SL_UNROLL
        for (int i = 1; i < kVectors; ++i) {
          sum = Terms::next(sum, left.vectors[i], read<Vector<T>>(right + i * kVectorBytes));
        }
        return sum;
      };
      sample_segment(segment->length, columns, dots, overwrite, dot);
    }
  }

  // Both gradients of a product read the same column, so each load serves two FMAs (Nikdan et
  // al., "SparseProp", ICML 2023).
  static void multiply_and_sample(const TileEntries& tile, const T* values, const void* panel,
                                  const void* rows, void* sums, bool overwrite_sums, T* dots,
                                  bool overwrite_dots, const Ahead& ahead) {
    Prefetcher prefetcher(ahead, tile.segment_count);
    const uint16_t* columns = tile.columns;
    const Segment* const end = tile.segments + tile.segment_count;
    for (const Segment* segment = tile.segments; segment < end; ++segment) {
      prefetcher.step();
      Feature left, row = {};
      load_left(left, rows, segment);
      const auto both = [&](size_t column) SL_INLINE_LAMBDA {
        const char* right = column_of<Lines, Scaled>(panel, column);
        const Vector<T> value = splat(*values++);
        Vector<T> sum = {};
        SL_UNROLL
        for (int i = 0; i < kVectors; ++i) {
          const Vector<T> input = in_register(read<Vector<T>>(right + i * kVectorBytes));
          sum = i ? Terms::next(sum, left.vectors[i], input) : Terms::first(left.vectors[i], input);
          row.vectors[i] += value * input;
        }
        return sum;
      };
      sample_segment(segment->length, columns, dots, overwrite_dots, both);
      row.finish(sums, segment, overwrite_sums);
    }
  }
};

template <class T, int Lines>
void multiply_and_sample_tile(const TileEntries& tile, const void* values, const void* panel,
                              const void* left, void* sums, bool overwrite_sums, void* dots,
                              bool overwrite_dots, const Ahead& ahead) {
  auto* const loop = tile.scaled ? Sampler<PlainTerms<T>, Lines, true>::multiply_and_sample
                                 : Sampler<PlainTerms<T>, Lines, false>::multiply_and_sample;
  loop(tile, static_cast<const T*>(values), panel, left, sums, overwrite_sums,
       static_cast<T*>(dots), overwrite_dots, ahead);
}

template <class Terms, int Lines>
void sample_tile(const TileEntries& tile, const void* left, const void* right, void* dots,
                 bool overwrite, const Ahead& ahead) {
  auto* const loop =
      tile.scaled ? Sampler<Terms, Lines, true>::sample : Sampler<Terms, Lines, false>::sample;
  loop(tile, left, right, static_cast<typename Terms::Sum*>(dots), overwrite, ahead);
}

}  // namespace
}  // namespace sl
