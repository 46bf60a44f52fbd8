// A tile of a sparse matrix times a panel: one broadcast for each weight, or block of four.
#pragma once

#include "bytes.h"

namespace sl::fused {
namespace {

SL_INLINE const float* line_at(const float* lines, uint16_t offset) {
  return pinned(reinterpret_cast<const float*>(reinterpret_cast<const char*>(lines) + offset));
}

template <int V>
void multiply_bytes_by(const Tile& given) {
  const Tile tile = given;
  const Quads* quads = tile.quads;
  for (const RowPair* pair = tile.pairs; pair != tile.pairs_end; ++pair) {
    Ints sums[2][V] = {};
    for (const Quads* end = quads + pair->counts[0]; quads != end; ++quads) {
      SL_EACH(r, 2) {
        const Ints weights[2] = {splat(quads->weights[2 * r]), splat(quads->weights[2 * r + 1])};
        const float* first = line_at(tile.input, quads->offsets[2 * r]);
        const float* second = line_at(tile.input, quads->offsets[2 * r + 1]);
        SL_EACH(v, V) {
          const Ints inputs[2] = {(Ints)get(first, 0, v), (Ints)get(second, 0, v)};
          sums[r][v] = add_products(sums[r][v], inputs, weights);
        }
      }
    }
    SL_EACH(r, 2) {
      float* const row = tile.sums + pair->rows[r] * kLine;
      const Floats weight_sum = splat(pair->sums[r]);
      SL_EACH(v, V) {
        const Floats before = tile.is_first ? Floats{} : get(row, 0, v);
        const Floats sum = __builtin_convertvector(sums[r][v], Floats);
        put(row, 0, v,
            sum * get(tile.coding, 0, v) + (weight_sum * get(tile.coding, 1, v) + before));
      }
    }
  }
}

// The values are read where the layer keeps them, so no copy of them can be stale.
template <int V>
void multiply_floats_by(const Tile& given) {
  constexpr int kPairsAhead = 4;
  const Tile tile = given;
  const uint16_t* offsets = tile.offsets;
  for (const RowPair* pair = tile.pairs; pair != tile.pairs_end; ++pair) {
    Floats sums[2][V];
    const float* values[2];
    SL_EACH(r, 2) {
      const RowPair& later = pair[kPairsAhead];  // the matrix ends with spare ones
      const float* const first = tile.values + later.starts[r];
      for (int at = 0; at < later.counts[r] - 16; at += 16) __builtin_prefetch(first + at + 16);
      __builtin_prefetch(first), __builtin_prefetch(first + later.counts[r]);
      values[r] = tile.values + pair->starts[r];
      SL_EACH(v, V) sums[r][v] = tile.is_first ? Floats{} : get(tile.sums, pair->rows[r], v);
    }
    const auto add = [&](int r, Floats value) SL_INLINE_LAMBDA {
      const float* line = line_at(tile.input, *offsets++);
      SL_EACH(v, V) sums[r][v] += get(line, 0, v) * value;
    };
    const int64_t longer = pair->counts[0], shorter = pair->counts[1];
    int64_t at = 0;
    for (; at + 4 <= shorter; at += 4) {  // loads bound this loop, so four values share one
      const Floats four[2] = {repeat_part(values[0] + at), repeat_part(values[1] + at)};
      SL_EACH(r, 2) add(r, spread_lane<float, 0>(four[r]));
      SL_EACH(r, 2) add(r, spread_lane<float, 1>(four[r]));
      SL_EACH(r, 2) add(r, spread_lane<float, 2>(four[r]));
      SL_EACH(r, 2) add(r, spread_lane<float, 3>(four[r]));
    }
    for (; at < shorter; ++at) add(0, splat(values[0][at])), add(1, splat(values[1][at]));
    for (; at < longer; ++at) add(0, splat(values[0][at]));
    SL_EACH(r, 2)
      SL_EACH(v, V) put(tile.sums, pair->rows[r], v, sums[r][v]);
  }
}

void multiply_bytes(const Tile& tile, int vectors) {
  with_vectors(vectors, [&](auto count) { multiply_bytes_by<count>(tile); });
}

void multiply_floats(const Tile& tile, int vectors) {
  with_vectors(vectors, [&](auto count) { multiply_floats_by<count>(tile); });
}

}  // namespace
}  // namespace sl::fused
