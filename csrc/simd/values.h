// Move a matrix's values between row-major order and plan order.
#pragma once

#include "formats.h"
#include "prefetcher.h"

namespace sl {
namespace {

template <class Format>
struct Values {
  using Stored = typename Format::Stored;
  using T = typename Format::Sum;
  using Sums = Plain<T, void>;
  static constexpr int N = kLanes<T>;
  static constexpr bool kShares = kSharesLoads && sizeof(T) == 4;

  static void order_values(const TileEntries& tile, const uint32_t* order, const void* source,
                           int64_t nnz, void* ordered) {
    const Stored* values = static_cast<const Stored*>(source);
    T* to = static_cast<T*>(ordered);
    if (order) return permute(values, order, tile.entry_count, to);
    const T* const end = to + tile.entry_count;
    for (const Segment* segment = tile.segments; to < end; to += segment++->length) {
      const int64_t start = segment->start, length = segment->length;
      prefetch_later_values(values, segment);
      // Copying past a segment's end is harmless, since the next one overwrites it.
      const auto load = [&](int64_t k) SL_INLINE_LAMBDA {
        return load_up_to<Format>(values + start + k, nnz - start - k);
      };
      const auto store = [&](int64_t k, Vector<T> run) SL_INLINE_LAMBDA {
        store_up_to<Sums>(to + k, end - to - k, run);
      };
      int64_t k = 0;
      if constexpr (kShares) {
        const uint32_t shared = segment->shared;
        const int in_low = __builtin_popcount(shared & 0xffff), all = __builtin_popcount(shared);
        const Vector<T> low = load(0), high = length > N ? load(N) : low;
        store(0, compress(low, shared));
        if (length > N) store(in_low, compress(high, shared >> N));
        store(all, compress(low, ~shared));
        if (length > N) store(all + N - in_low, compress(high, ~shared >> N));
        k = kMostShared;
      }
      for (; k < length; k += N) store(k, load(k));
    }
  }

  static void permute(const Stored* values, const uint32_t* order, int64_t count, T* to) {
    if constexpr (sizeof(Stored) == sizeof(T)) {
      SL_UNROLL
      for (int64_t k = 0; k < count; ++k) to[k] = values[order[k]];
    } else {
      Stored staged[256];
      for (int64_t at = 0; at < count; at += 256) {
        const int64_t run = smaller<int64_t>(256, count - at);
        for (int64_t k = 0; k < run; ++k) staged[k] = values[order[at + k]];
        widen(staged, 1, run, to + at);
      }
    }
  }

  static void store_dots(const TileEntries& tile, const uint32_t* order, void* results, int parts,
                         int64_t part_stride, void* destination) {
    T* __restrict dots = static_cast<T*>(results);
    Stored* const values = static_cast<Stored*>(destination);
    for (int part = 1; part < parts; ++part) {
      for (int64_t k = 0; k < tile.entry_count; ++k) dots[k] += dots[part * part_stride + k];
    }
    if (order) return store_permuted(dots, order, tile.entry_count, values);
    const T* const end = dots + tile.entry_count;
    for (const Segment* segment = tile.segments; dots < end; dots += segment++->length) {
      const int64_t length = segment->length;
      prefetch_later_values(values, segment);
      const auto load = [&](int64_t k) SL_INLINE_LAMBDA {
        return load_up_to<Sums>(dots + k, end - dots - k);
      };
      const auto store = [&](int64_t k, Vector<T> run) SL_INLINE_LAMBDA {
        store_up_to<Format>(values + segment->start + k, length - k, run);
      };
      int64_t k = 0;
      if constexpr (kShares) {
        const uint32_t shared = segment->shared;
        const int in_low = __builtin_popcount(shared & 0xffff), all = __builtin_popcount(shared);
        store(0, merge_lanes(load(0), load(all), shared));
        if (length > N) store(N, merge_lanes(load(in_low), load(all + N - in_low), shared >> N));
        k = kMostShared;
      }
      for (; k < length; k += N) {
        // Without masked stores, a whole vector that overlaps the last is cheaper than a part.
        const int64_t at = !kShares && length >= N ? smaller(k, length - N) : k;
        store(at, load(at));
      }
    }
  }

  static void store_permuted(const T* dots, const uint32_t* order, int64_t count, Stored* values) {
    for (int64_t at = 0; at < count; at += N) {
      Stored run[N];
      Format::store(run, load_up_to<Sums>(dots + at, count - at));
      for (int64_t k = 0; k < smaller<int64_t>(N, count - at); ++k) values[order[at + k]] = run[k];
    }
  }

  static void widen(const void* source, int64_t stride, int64_t count, void* widened) {
    const Stored* from = static_cast<const Stored*>(source);
    T* to = static_cast<T*>(widened);
    int64_t k = 0;
    for (; stride == 1 && k + N <= count; k += N) write(to + k, Format::load(from + k));
    for (; k < count; k += N) {
      const int64_t run = smaller<int64_t>(N, count - k);
      store_up_to<Plain<T, void>>(to + k, run, load_some<Format>(from + k * stride, stride, run));
    }
  }
};

}  // namespace
}  // namespace sl
