// The inner loops: one tile of the pattern against one panel.
#pragma once

#include "../kernels.h"
#include "formats.h"

namespace sl {
namespace {

class Prefetcher {
 public:
  SL_INLINE Prefetcher(const Ahead& ahead, int64_t steps)
      : next_(ahead.addresses),
        end_(ahead.addresses + ahead.count),
        pace_(ahead.count / (steps + 1) + 1) {}

  SL_INLINE void step() {
    // Kept in memory: the loops need every register, and GCC would spill into the vector units.
    asm("" : "+m"(*this));
    if (next_ == end_) return;
    const char* const* const stop = smaller(next_ + pace_, end_);
    do {
      SL_UNROLL
      for (int at = 0; at < kAheadBytes; at += kLineBytes) __builtin_prefetch(*next_ + at, 0, 2);
      __builtin_prefetch(*next_ + kAheadBytes - 1, 0, 2);
    } while (++next_ != stop);
  }

 private:
  const char* const* next_;
  const char* const* end_;
  int64_t pace_;
};

// `Scaled` says whether the tile's columns are stored times kLineBytes.
template <class T, int Lines, bool Scaled>
struct Tiles {
  static constexpr int N = kLanes<T>;
  static constexpr int kWidth = Lines * kLineBytes / sizeof(T);
  static constexpr int kVectors = kWidth / N;
  using Row = Vector<T>[kVectors];  // one feature of a panel, held in registers
  // Storing a vector of 64 bytes takes as long as two FMAs, so it is folded in half first.
  static constexpr bool kIsWide = kVectorBytes == 64;
  using Dot = Vector<T, kIsWide ? kVectorBytes / 2 : kVectorBytes>;

  static SL_INLINE const T* column_of(const T* panel, size_t column) {
    const size_t bytes = column * Lines * (Scaled ? 1 : kLineBytes);
    return pinned(reinterpret_cast<const T*>(reinterpret_cast<const char*>(panel) + bytes));
  }

  static SL_INLINE void load(Row& row, const T* from) {
    SL_UNROLL
    for (int i = 0; i < kVectors; ++i) row[i] = read<Vector<T>>(from + i * N);
  }

  // The earlier sums are added last, so that no FMA waits for them to come from L2.
  template <bool Overwrite>
  static SL_INLINE void finish(const Row& row, T* sums, const Segment* segment) {
    T* to = pinned(sums + size_t{pinned(segment)->row} * kWidth);
    SL_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      write(to + i * N, Overwrite ? row[i] : row[i] + read<Vector<T>>(to + i * N));
    }
  }

  template <class Value>
  static SL_INLINE void add(Row& row, Value value, const T* column) {
    SL_UNROLL
    for (int i = 0; i < kVectors; ++i) row[i] += value * read<Vector<T>>(column + i * N);
  }

  // Loads bound the loop, so two entries share those of their values and columns.
  static SL_INLINE void add_two(Row& row, const T* values, const uint16_t* columns,
                                const T* panel) {
    const Vector<T> both = (Vector<T>)(Vector<uint64_t>{} | read<uint64_t>(values));
    const uint32_t two = read<uint32_t>(columns);
    add(row, pick<T>(both, both, [](int lane) { return lane & ~1; }),
        column_of(panel, two & 0xffff));
    add(row, pick<T>(both, both, [](int lane) { return lane | 1; }), column_of(panel, two >> 16));
  }

  // A vector whose lanes add up to the dot product.
  static SL_INLINE Dot dot(const Row& row, const T* column) {
    Vector<T> sum = row[0] * read<Vector<T>>(column);
    SL_UNROLL
    for (int i = 1; i < kVectors; ++i) sum += row[i] * read<Vector<T>>(column + i * N);
    if constexpr (kIsWide) {
      return read<Dot>(&sum) + read<Dot>(reinterpret_cast<const char*>(&sum) + sizeof(Dot));
    } else {
      return sum;
    }
  }

  template <bool Overwrite, bool InPlace>
  static void multiply(const TileEntries& tile, const T* values, const T* panel, T* sums,
                       const Ahead& ahead) {
    const Segment* segment = tile.segments;
    const Segment* const end = segment + tile.segment_count;
    const uint16_t* columns = tile.columns;
    constexpr bool kPairs = 2 * kVectors + 2 <= kRegisters;
    Prefetcher prefetcher(ahead, tile.segment_count / (kPairs ? 2 : 1));
    // Two rows at a time hide the latency of an FMA and halve the loop's own cost.
    for (; kPairs && segment + 1 < end; segment += 2) {
      const size_t longer = segment[0].length, shorter = segment[1].length;
      const T* first_values = InPlace ? values + segment[0].start : values;
      const T* second_values = InPlace ? values + segment[1].start : values + longer;
      const uint16_t* second_columns = columns + longer;
      prefetcher.step();
      Row first = {}, second = {};
      size_t k = 0;
      if constexpr (kIsWide && sizeof(T) == 4) {
        for (; k < (shorter & ~size_t{1}); k += 2) {
          add_two(first, first_values + k, columns + k, panel);
          add_two(second, second_values + k, second_columns + k, panel);
        }
      }
      for (; k < shorter; ++k) {
        add(first, first_values[k], column_of(panel, columns[k]));
        add(second, second_values[k], column_of(panel, second_columns[k]));
      }
      finish<Overwrite>(second, sums, segment + 1);
      for (; k < longer; ++k) add(first, first_values[k], column_of(panel, columns[k]));
      finish<Overwrite>(first, sums, segment);
      columns = second_columns + shorter;
      if (!InPlace) values = second_values + shorter;
    }
    for (; segment < end; ++segment) {
      const size_t length = segment->length;
      const T* own_values = InPlace ? values + segment->start : values;
      prefetcher.step();
      Row row = {};
      for (size_t k = 0; k < length; ++k) add(row, own_values[k], column_of(panel, columns[k]));
      finish<Overwrite>(row, sums, segment);
      columns += length;
      if (!InPlace) values += length;
    }
  }

  // Summing a vector's lanes is slow, so the vectors wait in a queue and N are summed at once.
  static void sample(const TileEntries& tile, const T* left, const T* panel, T* dots,
                     bool overwrite, const Ahead& ahead) {
    constexpr int kQueue = 64;
    Prefetcher prefetcher(ahead, tile.segment_count);
    alignas(kVectorBytes) Dot queue[kQueue];
    Dot* tail = queue;
    const uint16_t* column = tile.columns;
    const uint16_t* queue_end = column + kQueue;
    const uint16_t* const end = column + tile.entry_count;
    for (const Segment* segment = tile.segments; column < end; ++segment) {
      prefetcher.step();
      Row row;
      load(row, pinned(left + size_t{segment->row} * kWidth));
      const uint16_t* const segment_end = column + segment->length;
      for (; queue_end <= segment_end; queue_end += kQueue, tail = queue) {
        while (column < queue_end) *tail++ = dot(row, column_of(panel, *column++));
        _Pragma("GCC unroll 1")
        for (int at = 0; at < kQueue; at += N, dots += N) {
          const Vector<T> sums = sum_square(queue + at);
          write(dots, overwrite ? sums : sums + read<Vector<T>>(dots));
        }
      }
      while (column < segment_end) *tail++ = dot(row, column_of(panel, *column++));
    }
    finish_queue(queue, tail - queue, dots, overwrite);
  }

  static SL_INLINE Vector<T> sum_square(const Dot* dots) {
    constexpr int kEach = kVectorBytes / sizeof(Dot);
    Vector<T> square[N / kEach];
    SL_UNROLL
    for (int i = 0; i < N / kEach; ++i) square[i] = read<Vector<T>>(dots + i * kEach);
    const Vector<T> sums = sum_each<T, N / kEach / 2>(square);
    return pick<T>(sums, sums, [](int lane) { return lane / kEach + lane % kEach * (N / kEach); });
  }

  static void finish_queue(Dot* queue, int64_t queued, T* dots, bool overwrite) {
    for (int64_t at = queued; at % N; ++at) queue[at] = Dot{};
    for (int64_t at = 0; at < queued; at += N) {
      Vector<T> sums = sum_square(queue + at);
      if (!overwrite) sums += load_up_to<Plain<T, void>>(dots + at, queued - at);
      store_up_to<Plain<T, void>>(dots + at, queued - at, sums);
    }
  }
};

template <class T, int Lines, bool Scaled>
void multiply_tile_as(const TileEntries& tile, const void* values, bool in_place, const void* panel,
                      void* sums, bool overwrite, const Ahead& ahead) {
  using Loops = Tiles<T, Lines, Scaled>;
  auto* const setting =
      in_place ? Loops::template multiply<true, true> : Loops::template multiply<true, false>;
  auto* const adding =
      in_place ? Loops::template multiply<false, true> : Loops::template multiply<false, false>;
  (overwrite ? setting : adding)(tile, static_cast<const T*>(values), static_cast<const T*>(panel),
                                 static_cast<T*>(sums), ahead);
}

template <class T, int Lines>
void multiply_tile(const TileEntries& tile, const void* values, bool in_place, const void* panel,
                   void* sums, bool overwrite, const Ahead& ahead) {
  auto* const loop =
      tile.scaled ? multiply_tile_as<T, Lines, true> : multiply_tile_as<T, Lines, false>;
  loop(tile, values, in_place, panel, sums, overwrite, ahead);
}

template <class T, int Lines>
void sample_tile(const TileEntries& tile, const void* left, const void* right, void* dots,
                 bool overwrite, const Ahead& ahead) {
  auto* const loop = tile.scaled ? Tiles<T, Lines, true>::sample : Tiles<T, Lines, false>::sample;
  loop(tile, static_cast<const T*>(left), static_cast<const T*>(right), static_cast<T*>(dots),
       overwrite, ahead);
}

}  // namespace
}  // namespace sl
