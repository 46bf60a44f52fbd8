// Quantises inputs, with a scale for each group of each row, and reorders their bytes.
#pragma once

#include "../../simd/formats.h"
#include "../kernels.h"
#include "primitives.h"

namespace sl::int8 {
namespace {

// As integers, magnitudes keep their order, and infinity and NaN come after all others.
SL_INLINE Ints larger_magnitude(Ints largest, Floats values) {
  const Ints magnitude = (Ints)values & 0x7fffffff;
  return largest > magnitude ? largest : magnitude;
}

template <int Step = kWidth / 2>
SL_INLINE int32_t largest_lane(Ints values) {
  const Ints other = pick<int32_t>(values, values, [](int lane) { return lane ^ Step; });
  values = values > other ? values : other;
  if constexpr (Step > 1) return largest_lane<Step / 2>(values);
  return values[0];
}

constexpr int kBatchGroups = 8;
constexpr int32_t kLeastRange = (127 - 119) << 23;  // 2^-119, whose scale is still a normal float

// For a float or a vector of them. If `range` is infinite or NaN, the scale is NaN.
template <class T>
SL_INLINE T scale_for(T range) {
  return range * (1.0f / 127) + (range - range);
}

// Finding a range is a long chain of steps, so several groups take each pass together.
template <class Format, int Group, bool HasFactors>
SL_INLINE void quantize_whole(const typename Format::Stored* from, const char* factors,
                              int64_t first, int count, const Panel& rows, int row) {
  const auto load = [=](int at) SL_INLINE_LAMBDA {
    const Floats values = Format::load(from + at);
    if constexpr (!HasFactors) return values;
    return values * read<Floats>(factors + (first * Group + at) * sizeof(float));
  };
  int32_t ranges[kBatchGroups];
  for (int group = 0; group < count; ++group) {
    Ints largest[2] = {splat(kLeastRange), splat(kLeastRange)};
    SL_UNROLL
    for (int i = 0; i < Group / kWidth; ++i) {
      largest[i % 2] = larger_magnitude(largest[i % 2], load(group * Group + i * kWidth));
    }
    ranges[group] = largest_lane(largest[0] > largest[1] ? largest[0] : largest[1]);
  }
  float* scale = rows.scales + first * rows.room + row;
  char* to = rows.bytes + first * rows.group_bytes + row * Group;
  const int64_t room = rows.room, group_bytes = rows.group_bytes;
  for (int group = 0; group < count; ++group, scale += room, to += group_bytes) {
    const float range = read<float>(ranges + group);
    *scale = scale_for(range);
    const Floats factor = splat(127 / range);
    SL_UNROLL
    for (int at = 0; at < Group; at += kVectorBytes) {
      Ints four[4];
      SL_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int col = group * Group + at + i * kWidth;
        // What follows is the next batch, or the next row.
        if (i * kWidth * sizeof *from % 64 == 0) prefetch(from + col, count * Group * sizeof *from);
        four[i] = rounded(load(col) * factor);
      }
      write(to + at, narrowed(four) ^ kInputOffset);
    }
  }
}

template <class Format, int Group, bool HasFactors>
void quantize_groups(const typename Format::Stored* from, const Matrix& matrix, const Panel& rows,
                     int row) {
  const char* factors = matrix.factors;
  const int64_t cols = matrix.cols, whole = cols / Group;
  for (int64_t first = 0; first < whole; first += kBatchGroups) {
    const int count = smaller<int64_t>(kBatchGroups, whole - first);
    quantize_whole<Format, Group, HasFactors>(from + first * Group, factors, first, count, rows, row);
  }
  if (cols % Group == 0) return;
  typename Format::Stored last[Group];
  for (int at = 0; at < Group; at += kWidth) {
    const int64_t left = cols % Group - at;
    Format::store(last + at, left > 0 ? load_up_to<Format>(from + cols - left, left) : Floats{});
  }
  quantize_whole<Format, Group, HasFactors>(last, factors, whole, 1, rows, row);
}

template <class Format>
void quantize_row(const void* from, const Matrix& matrix, const Panel& rows, int row) {
  const auto* stored = static_cast<const typename Format::Stored*>(from);
  if (rows.group == kFixedGroup) {
    if (!matrix.factors)
      return quantize_groups<Format, kFixedGroup, false>(stored, matrix, rows, row);
    return quantize_groups<Format, kFixedGroup, true>(stored, matrix, rows, row);
  }
  if (!matrix.factors)
    return quantize_groups<Format, kMaskedGroup, false>(stored, matrix, rows, row);
  quantize_groups<Format, kMaskedGroup, true>(stored, matrix, rows, row);
}

// Puts a piece of `count` channels into `staged`, and returns the largest magnitudes so far.
template <class Format, int Step>
SL_INLINE Ints stage(const Patches& patches, const Piece& piece, int64_t channel, int count,
                     bool is_first, Ints* staged, Ints largest) {
  const auto* data = static_cast<const typename Format::Stored*>(patches.data);
  Unsigneds bit;
  SL_UNROLL
  for (int lane = 0; lane < kWidth; ++lane) bit[lane] = 1u << lane;
  const Ints wanted = (bit & piece.lanes) != 0;
  const auto put = [&](int i, Floats values) SL_INLINE_LAMBDA {
    const Ints kept = (Ints)values & wanted;
    largest = larger_magnitude(largest, (Floats)kept);
    staged[i] = is_first ? kept : staged[i] | kept;
  };
  const int64_t stride = patches.channel_stride, first = piece.offset + channel * stride;
  if (first < 0 || first + (count - 1) * stride + Step * kWidth > patches.extent) {
    // A whole vector would reach outside the input.
    for (int i = 0; i < count; ++i) {
      typename Format::Stored lanes[kWidth] = {};
      for (uint32_t left = piece.lanes; left; left &= left - 1) {
        const int lane = __builtin_ctz(left);
        lanes[lane] = data[first + i * stride + lane * Step];
      }
      put(i, Format::load(lanes));
    }
    return largest;
  }
  for (int i = 0; i < count; ++i) {
    const auto* from = data + first + i * stride;
    // The next panel's part: there are too many channels for the processor to follow.
    prefetch(from, Step * kPanelVectors * kWidth * sizeof *from);
    if constexpr (Step == 1) {
      put(i, Format::load(from));
    } else {
      put(i, pick<float>(Format::load(from), Format::load(from + kWidth),
                         [](int lane) { return 2 * lane; }));
    }
  }
  return largest;
}

template <class Format>
void quantize_patches(const Patches& patches, int64_t group, const Panel& quads, int vector) {
  Ints staged[kMaskedGroup], largest = splat(kLeastRange);
  const int64_t first = group * quads.group;
  const int cols = smaller<int64_t>(quads.group, patches.cols - first);
  int64_t place = first / patches.channels, channel = first % patches.channels;
  for (int col = 0; col < cols; ++place, channel = 0) {
    const int count = smaller<int64_t>(cols - col, patches.channels - channel);
    const int64_t begin = patches.firsts[place], end = patches.firsts[place + 1];
    if (begin == end) memset(staged + col, 0, count * sizeof(Ints));
    for (int64_t index = begin; index < end; ++index) {
      const Piece& piece = patches.pieces[index];
      Ints* to = staged + col;
      largest = patches.step == 1
                    ? stage<Format, 1>(patches, piece, channel, count, index == begin, to, largest)
                    : stage<Format, 2>(patches, piece, channel, count, index == begin, to, largest);
    }
    col += count;
  }
  if (patches.factors) {
    largest = splat(kLeastRange);
    for (int col = 0; col < cols; ++col) {
      const float factor = read<float>(patches.factors + (first + col) * sizeof(float));
      staged[col] = (Ints)((Floats)staged[col] * factor);
      largest = larger_magnitude(largest, (Floats)staged[col]);
    }
  }
  for (int col = cols; col % 4; ++col) staged[col] = Ints{};

  write(quads.scales + group * quads.room + vector * kWidth, scale_for((Floats)largest));
  const Floats factor = 127 / (Floats)largest;
  const int64_t quad_bytes = 4 * quads.room;
  char* to = quads.bytes + group * quads.group_bytes + vector * kVectorBytes;
  for (int col = 0, end = quads.group; col < end; col += 4, to += quad_bytes) {
    // With 128 added to each, no byte borrows from the next.
    Unsigneds quad = splat(0x80808080u);
    if (col < cols) {
      SL_UNROLL
      for (int i = 0; i < 4; ++i) {
        quad += (Unsigneds)rounded((Floats)staged[col + i] * factor) << 8 * i;
      }
    }
    write(to, (Bytes)quad ^ uint8_t(128 - kInputOffset));
  }
}

template <bool ToQuads>
void reorder(const Panel& rows, const Panel& quads, int vector) {
  const int64_t row_bytes = rows.group, quad_bytes = 4 * quads.room;
  for (int64_t group = 0; group < rows.groups; ++group) {
    float* row_scales = rows.scales + group * rows.room;
    float* quad_scales = quads.scales + group * quads.room + vector * kWidth;
    write(ToQuads ? quad_scales : row_scales, read<Floats>(ToQuads ? row_scales : quad_scales));
    char* row = rows.bytes + group * rows.group_bytes;
    char* quad = quads.bytes + group * quads.group_bytes + vector * kVectorBytes;
    for (int col = 0; col < row_bytes; col += kVectorBytes, quad += kWidth * quad_bytes) {
      if (ToQuads) transpose_quads(row + col, row_bytes, quad, quad_bytes);
      if (!ToQuads) transpose_quads(quad, quad_bytes, row + col, row_bytes);
    }
  }
}

void to_quads(const Panel& rows, const Panel& quads, int vector) {
  reorder<true>(rows, quads, vector);
}

void to_rows(const Panel& quads, int vector, const Panel& rows) {
  reorder<false>(rows, quads, vector);
}

}  // namespace
}  // namespace sl::int8
