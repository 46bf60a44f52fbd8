// The tile loops on AVX-512's bfloat16 dot product, which takes two terms for each lane.
//
// Panels and values stay in 16 bits, so an entry costs half the loads. The products are exact and
// the sums are float, but the instruction treats subnormal numbers as zero (../bfloat16.cpp).
#pragma once

#include "dots.h"
#include "panels.h"

#if defined(__AVX512F__)
namespace sl {
namespace {

using Shorts = Vector<uint16_t>;

struct BFloat16Terms {
  using Sum = float;
  static SL_INLINE Vector<float> first(Vector<float> a, Vector<float> b) {
    return next(Vector<float>{}, a, b);
  }

  // Spelt out, since a flag for it would let the compiler use it in the other kernels too.
  static SL_INLINE Vector<float> next(Vector<float> sum, Vector<float> a, Vector<float> b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

// A packed line holds two lines of the sums' lanes, in the order that interleaving undoes.
constexpr int packed_lines(int lines) { return (lines + 1) / 2; }

void pack_bfloat16(const Dense& from, const Slice& slice, void* panel) {
  constexpr int64_t kFeatures = 32;
  __m512i wide[kFeatures * kMaxLines];
  char* to = static_cast<char*>(panel);
  for (int64_t done = 0; done < slice.features; done += kFeatures) {
    const int64_t features = smaller(kFeatures, slice.features - done);
    const int lines = 2 * packed_lines(slice.lines);
    Panels<BFloat16>::pack(
        from, {slice.first_feature + done, features, slice.first, slice.count, lines}, wide);
    for (int64_t at = 0; at < features * lines; at += 2, to += kLineBytes) {
      write(to, _mm512_packus_epi32((__m512i)(read<Words>(wide + at) >> 16),
                                    (__m512i)(read<Words>(wide + at + 1) >> 16)));
    }
  }
}

template <int Lines, bool Scaled>
struct BFloat16Tiles {
  using Sums = Row<float, Lines>;
  static constexpr int kPacked = packed_lines(Lines);

  // An entry without a partner meets zeros on both sides, so that no infinity turns into NaN.
  template <bool Two>
  static SL_INLINE void add(Sums& row, const uint16_t* values, const void* panel, size_t first,
                            size_t second) {
    const auto both = (Vector<float>)(Words{} + (Two ? read<uint32_t>(values) : *values));
    const char* firsts = column_of<kPacked, Scaled>(panel, first);
    const char* seconds = Two ? column_of<kPacked, Scaled>(panel, second) : nullptr;
    SL_UNROLL
    for (int i = 0; i < Lines; i += 2) {
      const __m512i a = in_register(read<__m512i>(firsts + i / 2 * kLineBytes));
      const __m512i b = Two ? in_register(read<__m512i>(seconds + i / 2 * kLineBytes)) : __m512i{};
      Vector<float>* sums = row.vectors + i;
      sums[0] = BFloat16Terms::next(sums[0], both, (Vector<float>)_mm512_unpacklo_epi16(a, b));
      if (i + 1 == Lines) break;
      sums[1] = BFloat16Terms::next(sums[1], both, (Vector<float>)_mm512_unpackhi_epi16(a, b));
    }
  }

  static SL_INLINE void add_four(Sums& row, const uint16_t* values, const uint16_t* columns,
                                 const void* panel) {
    const ColumnRun<4> at(columns);
    add<true>(row, values, panel, at[0], at[1]);
    add<true>(row, values + 2, panel, at[2], at[3]);
  }

  static SL_INLINE void add_rest(Sums& row, const uint16_t* values, const uint16_t* columns,
                                 const void* panel, size_t k, size_t length) {
    for (; k + 2 <= length; k += 2) add<true>(row, values + k, panel, columns[k], columns[k + 1]);
    if (k < length) add<false>(row, values + k, panel, columns[k], 0);
  }

  template <bool InPlace>
  static void multiply(const TileEntries& tile, const void* all_values, const void* panel,
                       void* sums, bool overwrite, const Ahead& ahead) {
    const Segment* const end = tile.segments + tile.segment_count;
    const uint16_t* columns = tile.columns;
    const uint16_t* values = static_cast<const uint16_t*>(all_values);
    Prefetcher prefetcher(ahead, tile.segment_count / 2);
    for (const Segment* segment = tile.segments; segment < end; segment += 2) {
      const bool is_pair = segment + 1 < end;
      const size_t longer = segment[0].length, shorter = is_pair ? segment[1].length : 0;
      const uint16_t* first_values = InPlace ? values + segment[0].start : values;
      const uint16_t* second_values = InPlace ? values + segment[1].start : values + longer;
      const uint16_t* second_columns = columns + longer;
      prefetcher.step();
      if (InPlace) prefetch_later_values(values, segment);
      if (InPlace && is_pair) prefetch_later_values(values, segment + 1);
      Sums first = {}, second = {};
      size_t k = 0;
      for (; k + 4 <= shorter; k += 4) {
        add_four(first, first_values + k, columns + k, panel);
        add_four(second, second_values + k, second_columns + k, panel);
      }
      add_rest(first, first_values, columns, panel, k, longer);
      add_rest(second, second_values, second_columns, panel, k, shorter);
      first.finish(sums, segment, overwrite);
      if (is_pair) second.finish(sums, segment + 1, overwrite);
      columns = second_columns + shorter;
      if (!InPlace) values = second_values + shorter;
    }
  }
};

int lowest_exponent(const void* data, int64_t runs, int64_t stride, int64_t count) {
  const uint16_t* run = static_cast<const uint16_t*>(data);
  Shorts lowest = Shorts{} + 0xfffe;
  for (; runs > 0; --runs, run += stride) {
    for (int64_t at = 0; at < count; at += kLanes<uint16_t>) {
      // Without the sign and less one, a zero comes last.
      const Shorts key = (load_up_to<Plain<uint16_t, void>>(run + at, count - at) << 1) - 1;
      lowest = key < lowest ? key : lowest;
    }
  }
  uint16_t key = lowest[0];
  for (int lane = 1; lane < kLanes<uint16_t>; ++lane) key = smaller<uint16_t>(key, lowest[lane]);
  return (key + 1) >> 8;
}

}  // namespace
}  // namespace sl
#endif
