// Work down the features of each position, which never has to combine lanes.
#pragma once

#include "lines.h"

namespace sl::fused {
namespace {

// The gate's polynomial is fitted up to here, where the sigmoid has saturated.
constexpr float kLargestSquare = 30;

template <int V, class Activation>
SL_INLINE void map_with(const Epilogue& epilogue, const float* input, int64_t lines, float* output,
                        const Activation& activation) {
  const Epilogue e = epilogue;
  for (int64_t line = 0; line < lines; ++line) {
    const Floats scale = splat(e.scales[line]), shift = splat(e.shifts[line]);
    Floats x[V];
    SL_EACH(v, V) x[v] = get(input, line, v) * scale + shift;
    if (e.other && e.multiplies_other) {
      SL_EACH(v, V) x[v] *= get(e.other, line, v);
    } else if (e.other) {
      SL_EACH(v, V) x[v] += get(e.other, line, v);
    }
    activation(x);
    SL_EACH(v, V) put(output, line, v, x[v]);
  }
}

void map(const Epilogue& epilogue, const float* input, int64_t lines, int vectors, float* output) {
  const sl_activation activation = *epilogue.activation;
  with_vectors(vectors, [&](auto count) {
    constexpr int V = count;
    if (activation.gate[0] == 0) {
      const Floats low = splat(activation.low), high = splat(activation.high);
      return map_with<V>(epilogue, input, lines, output, [&](Floats* x) SL_INLINE_LAMBDA {
        SL_EACH(v, V) x[v] = at_most(high, at_least(low, x[v]));
      });
    }
    Floats gate[SL_GATE_TERMS];
    SL_EACH(i, SL_GATE_TERMS) gate[i] = splat(activation.gate[i] * -kLog2OfE);
    map_with<V>(epilogue, input, lines, output, [&](Floats* x) SL_INLINE_LAMBDA {
      Floats square[V], sum[V];
      SL_EACH(v, V) square[v] = at_most(splat(kLargestSquare), x[v] * x[v]);
      SL_EACH(v, V) sum[v] = gate[SL_GATE_TERMS - 1];
      SL_EACH(i, SL_GATE_TERMS - 1) {
        SL_EACH(v, V) sum[v] = sum[v] * square[v] + gate[SL_GATE_TERMS - 2 - i];
      }
      // A limit well below 127 keeps the quotient from becoming subnormal, which is slow.
      SL_EACH(v, V) x[v] /= 1 + power_of_two(at_most(splat(100.0f), x[v] * sum[v]));
    });
  });
}

void normalize(const float* input, int64_t lines, int vectors, bool centres, float epsilon,
               float* output) {
  with_vectors(vectors, [&](auto count) {
    constexpr int V = count;
    Floats mean[V] = {}, squares[V] = {};
    for (int64_t line = 0; centres && line < lines; ++line) {
      SL_EACH(v, V) mean[v] += get(input, line, v);
    }
    SL_EACH(v, V) mean[v] /= float(lines);
    for (int64_t line = 0; line < lines; ++line) {
      SL_EACH(v, V) {
        const Floats deviation = get(input, line, v) - mean[v];
        squares[v] += deviation * deviation;
      }
    }
    float roots[kLine];
    SL_EACH(v, V) put(roots, 0, v, squares[v] / float(lines) + epsilon);
    for (int lane = 0; lane < V * kWidth; ++lane) roots[lane] = 1 / __builtin_sqrtf(roots[lane]);
    for (int64_t line = 0; line < lines; ++line) {
      SL_EACH(v, V) put(output, line, v, (get(input, line, v) - mean[v]) * get(roots, 0, v));
    }
  });
}

void find_maximum(const float* input, int64_t lines, int vectors, float* output) {
  for (int v = 0; v < vectors; ++v) {
    Floats most = get(input, 0, v);
    Ints is_nan = most != most;
    for (int64_t line = 1; line < lines; ++line) {
      const Floats x = get(input, line, v);
      most = at_least(most, x);
      is_nan |= x != x;
    }
    put(output, 0, v, (Floats)((Ints)most | is_nan));
  }
}

}  // namespace
}  // namespace sl::fused
