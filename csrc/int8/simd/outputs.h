// Applies the weights' scales and the bias to the sums, and stores them in the output's order.
#pragma once

#include "../../simd/formats.h"
#include "../kernels.h"
#include "primitives.h"

namespace sl::int8 {
namespace {

template <class Format>
SL_INLINE Floats load_bias(const Output& output, int64_t feature, int64_t count) {
  if (!output.bias) return Floats{};
  if (output.has_float_bias) {
    return load_up_to<Float32>(static_cast<const float*>(output.bias) + feature, count);
  }
  return load_up_to<Format>(static_cast<const typename Format::Stored*>(output.bias) + feature,
                            count);
}

// Points `from` and `stride` at a square of sums whose vectors run the other way.
SL_INLINE void turn(const float*& from, int64_t& stride, Floats* square) {
  SL_UNROLL
  for (int i = 0; i < kWidth; ++i)
    square[i] = read<Floats>(i ? from = pinned(from + stride) : from);
  transpose<float>(square);
  from = reinterpret_cast<const float*>(square);
  stride = kWidth;
}

SL_INLINE const float* sums_at(const Sums& sums, int64_t row, int64_t feature) {
  return sums.data + (sums.by_feature ? feature * sums.stride + row : row * sums.stride + feature);
}

// The common case, in a function of its own so that it stays in registers.
template <class Format>
__attribute__((noinline)) void finish_square(const float* from, int64_t stride, Floats scales,
                                             Floats bias, typename Format::Stored* to,
                                             int64_t features) {
  Floats square[kWidth];
  turn(from, stride, square);
  SL_UNROLL
  for (int i = 0; i < kWidth; ++i) {
    Format::store(i ? to = pinned(to + features) : to, multiply_add(square[i], scales, bias));
  }
}

template <class Format>
void finish_rows(const Sums sums, const Output output) {
  auto* const data = static_cast<typename Format::Stored*>(output.data);
  constexpr int kBand = 32;  // rows: few enough streams to write, and whole pairs of lines to read
  for (int64_t first = 0; first < output.rows; first += kBand) {
    const int64_t end = smaller(first + kBand, output.rows);
    for (int64_t done = 0; done < output.count; done += kWidth) {
      const int64_t feature = output.first + done, count = output.count - done;
      const Floats scales = load_up_to<Float32>(output.scales + feature, count);
      const Floats bias = load_bias<Format>(output, feature, count);
      for (int64_t row = first; row < end; row += kWidth) {
        const int rows = smaller<int64_t>(kWidth, end - row);
        auto* to = data + (output.first_row + row) * output.features + feature;
        const float* from = sums_at(sums, row, done);
        int64_t stride = sums.stride;
        if (sums.by_feature && rows == kWidth && count >= kWidth) {
          finish_square<Format>(from, stride, scales, bias, to, output.features);
          continue;
        }
        Floats square[kWidth];
        if (sums.by_feature) turn(from, stride, square);
        for (int i = 0; i < rows; ++i) {
          const Floats result = multiply_add(read<Floats>(from + i * stride), scales, bias);
          store_up_to<Format>(to + i * output.features, count, result);
        }
      }
    }
  }
}

template <class Format>
void finish_planes(const Sums sums, const Output output) {
  auto* const data = static_cast<typename Format::Stored*>(output.data);
  const int64_t plane = output.plane;
  for (int64_t done = 0; done < output.count; done += kWidth) {
    const int64_t feature = output.first + done;
    const int count = smaller<int64_t>(kWidth, output.count - done);
    float bias[kWidth];
    write(bias, load_bias<Format>(output, feature, count));
    int64_t image = output.first_row / plane, position = output.first_row % plane;
    // A run of rows ends with its image, so the next may start at any lane.
    for (int64_t row = 0; row < output.rows;) {
      const int64_t rows = smaller<int64_t>(smaller(output.rows - row, plane - position), kWidth);
      auto* to = data + (image * output.features + feature) * plane + position;
      const float* from = sums_at(sums, row, done);
      int64_t stride = sums.stride;
      Floats square[kWidth];
      if (!sums.by_feature) turn(from, stride, square);
      for (int i = 0; i < count; ++i) {
        const Floats result = multiply_add(read<Floats>(from + i * stride),
                                           splat(output.scales[feature + i]), splat(bias[i]));
        store_up_to<Format>(to + i * plane, rows, result);
      }
      row += rows;
      if ((position += rows) == plane) ++image, position = 0;
    }
  }
}

// May load up to a vector's worth of rows and of features beyond the sums that it stores.
template <class Format>
void finish(const Sums& sums, const Output& output) {
  output.plane == 1 ? finish_rows<Format>(sums, output) : finish_planes<Format>(sums, output);
}

}  // namespace
}  // namespace sl::int8
