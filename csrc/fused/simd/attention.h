// Attention with a line of scores for each key, so that the softmax runs down columns. Keys come in
// blocks under a running maximum (Dao et al. 2022), so memory does not grow with their number.
#pragma once

#include "tensors.h"

namespace sl::fused {
namespace {

// sums[r] += Σ scalars[r × RowStride + i × Stride] × line i
template <int Stride, int RowStride, int R, int V>
SL_INLINE void accumulate(Floats (&sums)[R][V], const float* scalars, const float* lines,
                          int64_t count) {
  for (const float* end = lines + count * kLine; lines != end; lines += kLine, scalars += Stride) {
    Floats factors[R];
    SL_EACH(r, R) factors[r] = splat(scalars[r * RowStride]);
    SL_EACH(v, V) {
      const Floats line = in_register(get(lines, 0, v));
      SL_EACH(r, R) sums[r][v] += factors[r] * line;
    }
  }
}

// Covers [0, count) with as many rows at once as have sums that fit the registers.
template <int V, class Body>
SL_INLINE void for_row_groups(int64_t count, const Body& body) {
  constexpr int R = V == 1 ? 8 : V == 4 && kRegisters == 16 ? 3 : 4;
  int64_t row = 0;
  for (; row + R <= count; row += R) body(row, std::integral_constant<int, R>{});
  for (; row + 2 <= count; row += 2) body(row, std::integral_constant<int, 2>{});
  if (row < count) body(row, std::integral_constant<int, 1>{});
}

// Calls body(data, done, count) for each panel's part of positions [first, first + count).
template <class Body>
SL_INLINE void for_panels(const Panels& panels, uint64_t first, int64_t count, const Body& body) {
  for (int64_t done = 0; done < count;) {
    const uint64_t at = first + done;
    const int64_t part = smaller<int64_t>(kLine - at % kLine, count - done);
    body(panels.data + at / kLine * panels.stride + at % kLine, done, part);
    done += part;
  }
}

template <int V>
__attribute__((noinline)) void score(const Attention& a, int64_t first, int64_t count,
                                     float* scores) {
  for_panels(a.keys, a.first_key + first, count, [&](const float* keys, int64_t done, int64_t n) {
    for_row_groups<V>(n, [&](int64_t key, auto rows) SL_INLINE_LAMBDA {
      constexpr int R = rows;
      Floats sums[R][V] = {};
      accumulate<kLine, 1>(sums, keys + key, a.queries, a.depth);
      const Floats scale = splat(a.scale);
      SL_EACH(r, R)
        SL_EACH(v, V) put(scores, done + key + r, v, sums[r][v] * scale);
    });
  });
}

template <int V>
__attribute__((noinline)) void add_values(const Attention& a, int64_t first, int64_t count,
                                          const float* weights, const float* decay, float* totals) {
  for_row_groups<V>(a.value_depth, [&](int64_t row, auto rows) SL_INLINE_LAMBDA {
    constexpr int R = rows;
    Floats sums[R][V];
    SL_EACH(r, R)
      SL_EACH(v, V) {
        sums[r][v] = first ? get(totals, row + r, v) * get(decay, 0, v) : Floats{};
      }
    for_panels(a.values, a.first_key + first, count,
               [&](const float* values, int64_t done, int64_t n) SL_INLINE_LAMBDA {
                 accumulate<1, kLine>(sums, values + row * kLine, weights + done * kLine, n);
               });
    SL_EACH(r, R)
      SL_EACH(v, V) put(totals, row + r, v, sums[r][v]);
  });
}

void add_mask(const Attention& a, const Mask& mask, int64_t first, int64_t count, int vectors,
              float* scores, float* staged) {
  const float* data = mask.data + first * mask.key_stride;
  if (mask.query_stride == 0) {
    for (int64_t key = 0; key < count; ++key) {
      const float bias = data[key * mask.key_stride];
      for (int v = 0; bias != 0 && v < vectors; ++v)
        put(scores, key, v, get(scores, key, v) + bias);
    }
    return;
  }
  Lanes lanes{{}, mask.key_stride ? count : 1, mask.key_stride};
  bool is_zero = !mask.key_stride;
  for (int lane = a.first_lane; lane < a.end_lane; ++lane) {
    lanes.starts[lane] = const_cast<float*>(data) + (lane - a.first_lane) * mask.query_stride;
    is_zero = is_zero && *lanes.starts[lane] == 0;
  }
  if (is_zero) return;
  load(lanes, vectors, staged);
  for (int64_t key = 0; key < count; ++key) {
    for (int v = 0; v < vectors; ++v) {
      put(scores, key, v, get(scores, key, v) + get(staged, mask.key_stride ? key : 0, v));
    }
  }
}

template <int V>
void attend_with(const Attention& a) {
  constexpr int64_t kKeys =
      kKeysAtOnce * 32 / (kLine < 32 ? 32 : kLine);  // whose scores stay in L1
  float *const scores = a.scratch, *const staged = scores + kKeys * kLine;
  float* const totals = staged + kKeys * kLine;
  Floats most[V], sum[V] = {};
  SL_EACH(v, V) most[v] = splat(-__FLT_MAX__);
  for (int64_t first = 0; first < a.key_count; first += kKeys) {
    const int64_t count = smaller(kKeys, a.key_count - first);
    score<V>(a, first, count, scores);
    for (int i = 0; i < a.mask_count; ++i) add_mask(a, a.masks[i], first, count, V, scores, staged);
    Floats before[V];
    SL_EACH(v, V) before[v] = most[v];
    for (int64_t key = 0; key < count; ++key) {
      SL_EACH(v, V) most[v] = at_least(get(scores, key, v), most[v]);
    }
    float decay[kLine];
    SL_EACH(v, V) {
      put(decay, 0, v, power_of_two((before[v] - most[v]) * kLog2OfE));
      sum[v] *= get(decay, 0, v);
    }
    for (int64_t key = 0; key < count; ++key) {
      SL_EACH(v, V) {
        const Floats weight = power_of_two((get(scores, key, v) - most[v]) * kLog2OfE);
        put(scores, key, v, weight);
        sum[v] += weight;
      }
    }
    add_values<V>(a, first, count, scores, decay, totals);
  }
  SL_EACH(v, V) {
    // A query with no key gives zeros. Lanes before the first belong to the sample before.
    Ints lanes;
    for (int i = 0; i < kWidth; ++i) lanes[i] = v * kWidth + i;
    const Floats inverse = sum[v] == 0 ? Floats{} : 1 / sum[v];
    for (int64_t row = 0; row < a.value_depth; ++row) {
      Floats result = get(totals, row, v) * inverse;
      if (v == 0 && a.first_lane) result = lanes < a.first_lane ? get(a.output, row, v) : result;
      put(a.output, row, v, result);
    }
  }
}

void attend(const Attention& given) {
  Attention a = given;
  const int skipped = a.first_lane / kWidth * kWidth;
  a.queries += skipped, a.output += skipped, a.first_lane -= skipped, a.end_lane -= skipped;
  for (int i = 0; i < a.mask_count; ++i) {  // padding at the end costs nothing
    const Mask& mask = a.masks[i];
    while (!mask.query_stride && a.key_count > 1 &&
           mask.data[(a.key_count - 1) * mask.key_stride] == -kInfinity) {
      --a.key_count;
    }
  }
  with_vectors((a.end_lane + kWidth - 1) / kWidth, [&](auto count) { attend_with<count>(a); });
}

}  // namespace
}  // namespace sl::fused
