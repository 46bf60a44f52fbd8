// Copy a slice of a dense tensor into a panel and back, transposing in registers where needed.
#pragma once

#include "../kernels.h"
#include "formats.h"

namespace sl {
namespace {

template <class Format>
struct Panels {
  using Stored = typename Format::Stored;
  using T = typename Format::Sum;
  static constexpr int N = kLanes<T>;

  static int padded_width(const Slice& slice) { return slice.lines * (kLineBytes / sizeof(T)); }

  static Stored* corner(const Dense& dense, const Slice& slice) {
    return static_cast<Stored*>(dense.data) + slice.first_feature * dense.feature_stride +
           slice.first * dense.width_stride;
  }

  static void pack(const Dense& from, const Slice& slice, void* panel) {
    if (from.feature_stride == 1 && from.width_stride != 1) {
      pack_transposing(corner(from, slice), from.width_stride, slice, static_cast<T*>(panel));
    } else {
      pack_straight(corner(from, slice), from, slice, static_cast<T*>(panel));
    }
  }

  static void pack_transposing(const Stored* from, int64_t stride, const Slice slice, T* panel) {
    const int width = padded_width(slice);
    for (int at = 0; at < width; at += N) {
      const int present = smaller(N, slice.count - at);
      int64_t feature = 0;
      for (; present == N && feature + N <= slice.features; feature += N) {
        Vector<T> square[N];
        const Stored* row = from + at * stride + feature;
        SL_UNROLL
        for (int i = 0; i < N; ++i, row = pinned(row + stride)) square[i] = Format::load(row);
        transpose<T>(square);
        T* to = panel + feature * width + at;
        SL_UNROLL
        for (int i = 0; i < N; ++i, to = pinned(to + width)) write(to, square[i]);
      }
      for (; feature < slice.features; feature += N) {
        const int64_t features = smaller<int64_t>(N, slice.features - feature);
        Vector<T> square[N];
        SL_UNROLL
        for (int i = 0; i < N; ++i) {
          square[i] = i < present ? load_up_to<Format>(from + (at + i) * stride + feature, features)
                                  : Vector<T>{};
        }
        transpose<T>(square);
        SL_UNROLL
        for (int i = 0; i < N; ++i) {
          if (i < features) write(panel + (feature + i) * width + at, square[i]);
        }
      }
    }
  }

  static void pack_straight(const Stored* from, const Dense& dense, const Slice& slice, T* panel) {
    const int width = padded_width(slice);
    const int64_t stride = dense.width_stride;
    const int whole = stride == 0 || stride == 1 ? slice.count / N * N : 0;
    for (int64_t feature = 0; feature < slice.features; ++feature, panel += width) {
      const Stored* row = from + feature * dense.feature_stride;
      int at = 0;
      if (stride == 0) {  // the gradient of a sum
        for (T value = load_one<Format>(row); at < whole; at += N) write(panel + at, splat(value));
      }
      for (; at < whole; at += N) write(panel + at, Format::load(row + at));
      for (; at < slice.count; at += N) {
        const int present = smaller(N, slice.count - at);
        write(panel + at, load_some<Format>(row + at * stride, stride, present));
      }
      for (; at < width; at += N) write(panel + at, Vector<T>{});
    }
  }

  static void unpack(const void* panel, const Slice& slice, const void* bias, const Dense& to) {
    const T* sums = static_cast<const T*>(panel);
    const Stored* offsets = bias ? static_cast<const Stored*>(bias) + slice.first_feature : nullptr;
    if (to.feature_stride == 1) {
      unpack_transposing(sums, slice, offsets, corner(to, slice), to.width_stride);
    } else {
      unpack_straight(sums, slice, offsets, corner(to, slice), to.feature_stride);
    }
  }

  static void unpack_transposing(const T* panel, const Slice slice, const Stored* bias, Stored* to,
                                 int64_t stride) {
    const int width = padded_width(slice);
    for (int at = 0; at < slice.count; at += N) {
      const int present = smaller(N, slice.count - at);
      int64_t feature = 0;
      for (; feature + N <= slice.features; feature += N) {
        Vector<T> square[N];
        const T* from = panel + feature * width + at;
        SL_UNROLL
        for (int i = 0; i < N; ++i, from = pinned(from + width)) square[i] = read<Vector<T>>(from);
        transpose<T>(square);
        const Vector<T> offset = bias ? Format::load(bias + feature) : Vector<T>{};
        Stored* row = to + at * stride + feature;
        SL_UNROLL
        for (int i = 0; i < N; ++i) {
          if (i == present) break;
          Format::store(row, square[i] + offset);
          row = pinned(row + stride);
        }
      }
      for (; feature < slice.features; ++feature) {
        const T offset = bias ? load_one<Format>(bias + feature) : 0;
        const Vector<T> sums = read<Vector<T>>(panel + feature * width + at) + offset;
        store_some<Format>(to + at * stride + feature, stride, present, sums);
      }
    }
  }

  static void unpack_straight(const T* panel, const Slice& slice, const Stored* bias, Stored* to,
                              int64_t stride) {
    const int width = padded_width(slice);
    for (int64_t feature = 0; feature < slice.features; ++feature, panel += width) {
      const T offset = bias ? load_one<Format>(bias + feature) : 0;
      for (int at = 0; at < slice.count; at += N) {
        const Vector<T> sums = read<Vector<T>>(panel + at) + offset;
        store_up_to<Format>(to + feature * stride + at, slice.count - at, sums);
      }
    }
  }
};

}  // namespace
}  // namespace sl
