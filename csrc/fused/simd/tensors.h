// Copy between a tensor of any strides and a panel.
#pragma once

#include "lines.h"

namespace sl::fused {
namespace {

template <bool Loads, class Line>
SL_INLINE void copy_vector(float* const* starts, int64_t features, int64_t stride, Line* lines) {
  bool are_neighbours = starts[0];
  for (int lane = 1; lane < kWidth; ++lane) {
    are_neighbours = are_neighbours && starts[lane] == starts[0] + lane;
  }
  int64_t feature = 0;
  for (; are_neighbours && feature < features; ++feature) {
    if constexpr (Loads) put(lines, feature, 0, read<Floats>(starts[0] + feature * stride));
    if constexpr (!Loads) write(starts[0] + feature * stride, get(lines, feature, 0));
  }
  for (; stride == 1 && feature + kWidth <= features; feature += kWidth) {
    Floats square[kWidth];
    SL_EACH(i, kWidth) {
      if constexpr (Loads) square[i] = starts[i] ? read<Floats>(starts[i] + feature) : Floats{};
      if constexpr (!Loads) square[i] = get(lines, feature + i, 0);
    }
    transpose<float>(square);
    SL_EACH(i, kWidth) {
      if constexpr (Loads) put(lines, feature + i, 0, square[i]);
      if (!Loads && starts[i]) write(starts[i] + feature, square[i]);
    }
  }
  for (; feature < features; ++feature) {
    for (int lane = 0; lane < kWidth; ++lane) {
      Line& element = lines[feature * kLine + lane];
      if constexpr (Loads) element = starts[lane] ? starts[lane][feature * stride] : 0;
      if (!Loads && starts[lane]) starts[lane][feature * stride] = element;
    }
  }
}

void load(const Lanes& lanes, int vectors, float* output) {
  for (int lane = 0; lane < vectors * kWidth; lane += kWidth) {
    copy_vector<true>(lanes.starts + lane, lanes.features, lanes.feature_stride, output + lane);
  }
}

void store(const Lanes& lanes, int vectors, const float* input) {
  for (int lane = 0; lane < vectors * kWidth; lane += kWidth) {
    copy_vector<false>(lanes.starts + lane, lanes.features, lanes.feature_stride, input + lane);
  }
}

}  // namespace
}  // namespace sl::fused
