// Lay images out as padded planes, and gather a window's taps from those.
//
// Everything is copied in whole vectors and in rising order, so what runs over is overwritten.
#pragma once

#include "bytes.h"

namespace sl::fused {
namespace {

SL_INLINE void fill(float* to, int64_t count, Floats value) {
  for (int64_t at = 0; at < count; at += kWidth) write(to + at, value);
}

SL_INLINE void copy_strided(const float* from, int64_t stride, int64_t count, float* to) {
  if (stride == 1) {
    for (int64_t at = 0; at < count; at += kWidth) {
      write(to + at, in_register(read<Floats>(from + at)));  // or it becomes a call of memcpy
    }
  } else if (stride == 2) {
    for (int64_t at = 0; at < count; at += kWidth) {
      const Floats low = read<Floats>(from + 2 * at), high = read<Floats>(from + 2 * at + kWidth);
      write(to + at, pick<float>(low, high, [](int lane) { return 2 * lane; }));
    }
  } else {
    for (int64_t at = 0; at < count; ++at) write(to + at, read<uint32_t>(from + at * stride));
  }
}

// How many of start, start + stride, ... lie below `bound`, but at most `most`.
SL_INLINE int64_t count_below(int64_t start, int64_t stride, int64_t bound, int64_t most) {
  return bound <= start ? 0 : smaller((bound - start + stride - 1) / stride, most);
}

void write_planes(const Spread& s, const float* image, Floats padding, float* to) {
  const sl_window& window = *s.planes.window;
  const int64_t height = s.planes.size[0], width = s.planes.size[1], stride = window.stride[1];
  for (int64_t phase_y = 0; phase_y < s.planes.phases[0]; ++phase_y) {
    for (int64_t phase_x = 0; phase_x < s.planes.phases[1]; ++phase_x) {
      const int64_t start = phase_x - window.padding[1];
      const int64_t left = count_below(start, stride, 0, width);
      const int64_t right = count_below(start, stride, s.size[1], width);
      for (int64_t row = 0; row < height; ++row, to += width) {
        const int64_t y = row * window.stride[0] + phase_y - window.padding[0];
        if (y < 0 || y >= s.size[0] || left == right) {
          fill(to, width, padding);
          continue;
        }
        fill(to, left, padding);
        copy_strided(image + y * s.size[1] + start + left * stride, stride, right - left,
                     to + left);
        fill(to + right, width - right, padding);
      }
    }
  }
}

void spread(const Spread& s) {
  constexpr int64_t kPanelsAhead = 6;
  const int64_t first = s.first_position / kWidth * kWidth;
  const int64_t end = s.first_position + s.size[0] * s.size[1];
  const auto write_line = [&](int64_t line, int sources, Floats padding, const auto& vector_at) {
    for (uint64_t at = first; at < uint64_t(end); at += kWidth) {
      const float* input = s.input.data + at / kLine * s.input.stride + at % kLine;
      // Each panel is on another page, where the processor does not look ahead by itself.
      const uintptr_t later =
          uintptr_t(input + line * sources * kLine) + 4 * kPanelsAhead * s.input.stride;
      for (int i = 0; at % 16 == 0 && i < sources; ++i) {
        __builtin_prefetch(reinterpret_cast<const void*>(later + 4 * i * kLine));
      }
      write(s.scratch + (at - first), vector_at(input));
    }
    write_planes(s, s.scratch + (s.first_position - first), padding,
                 s.output + line * s.line_stride);
  };
  if (!s.factors) {
    for (int64_t line = 0; line < s.channels; ++line) {
      write_line(line, 1, splat(s.padding),
                 [&](const float* input) { return get(input, line, 0); });
    }
    return;
  }
  const Coder coder(splat(s.low), splat(s.high));
  const Floats zeros[4] = {};
  if (s.coding) s.coding[0] = coder.scale[0], s.coding[1] = coder.offset()[0];
  for (int64_t channel = 0; channel < s.channels; channel += 4) {
    const Quad quad(channel, s.channels, s.factors);
    write_line(channel / 4, 4, coder.bytes_of(zeros),
               [&](const float* input) { return quad.bytes_of(input, 0, coder); });
  }
}

template <int Copies>
SL_INLINE void unfold_with(const Unfolding& u, int64_t first, int64_t count, float* output) {
  const int copy_count = Copies ? Copies : u.copy_count;
  Copy copies[Copies ? Copies : kLine];
  for (int i = 0; i < copy_count; ++i) copies[i] = u.copies[i];
  const float* planes = u.planes + first / u.tap_count * u.line_stride;
  for (int64_t tap = first % u.tap_count; count > 0; --count, output += kLine) {
    const float* from = planes + u.taps[tap];
    for (int i = 0; i < copy_count; ++i) {
      write(output + copies[i].to, read<Floats>(from + copies[i].from));
    }
    if (++tap == u.tap_count) tap = 0, planes += u.line_stride;
  }
}

// A line takes few copies unless the images are narrow, and then a loop costs as much as they do.
void unfold(const Unfolding& u, int64_t first, int64_t count, float* output) {
  if (u.copy_count == 4) return unfold_with<4>(u, first, count, output);
  if (u.copy_count == 5) return unfold_with<5>(u, first, count, output);
  unfold_with<0>(u, first, count, output);
}

}  // namespace
}  // namespace sl::fused
