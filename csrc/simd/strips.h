// Copy a strip of images into rows of scratch memory and back, and spread such rows over a panel.
#pragma once

#include "../kernels.h"
#include "formats.h"

namespace sl {
namespace {

template <class Format>
struct Strips {
  using Stored = typename Format::Stored;
  using T = typename Format::Sum;
  static constexpr int N = kLanes<T>;

  // Hands out the offsets of a strip's positions, a vector's worth at a time.
  class Offsets {
   public:
    explicit Offsets(const Strip& strip) : run_(strip.runs), stride_(strip.stride) {}

    // Whether all are somewhere.
    SL_INLINE bool next(int64_t (&offsets)[N]) {
      bool whole = true;
      for (int lane = 0; lane < N; ++lane, ++used_) {
        if (used_ == run_->count) ++run_, used_ = 0;
        whole &= run_->offset != kNowhere;
        offsets[lane] = run_->offset == kNowhere ? kNowhere : run_->offset + used_ * stride_;
      }
      return whole;
    }

   private:
    const Run* run_;
    int64_t stride_;
    int64_t used_ = 0;
  };

  static void gather(const Strip& strip, void* rows, int64_t pitch) {
    T* to = static_cast<T*>(rows);
    if (strip.along_channels) return gather_transposing(strip, to, pitch);
    if (strip.stride == 1) return gather_straight<1>(strip, to, pitch);
    if (strip.stride == 2) return gather_straight<2>(strip, to, pitch);
    gather_straight<0>(strip, to, pitch);
  }

  static void gather_transposing(const Strip& strip, T* to, int64_t pitch) {
    const Stored* from = static_cast<const Stored*>(strip.data);
    const int64_t channels = strip.channels;
    Offsets positions(strip);
    for (int64_t at = 0; at < strip.length; at += N) {
      int64_t offsets[N], channel = 0;
      const bool whole = positions.next(offsets);
      for (; whole && channel + N <= channels; channel += N) {
        Vector<T> square[N];
        SL_UNROLL
        for (int i = 0; i < N; ++i) square[i] = Format::load(pinned(from + channel) + offsets[i]);
        transpose<T>(square);
        T* row = to + channel * pitch + at;
        SL_UNROLL
        for (int i = 0; i < N; ++i, row = pinned(row + pitch)) write(row, square[i]);
      }
      for (; channel < channels; channel += N) {
        Vector<T> square[N];
        SL_UNROLL
        for (int i = 0; i < N; ++i) {
          square[i] = offsets[i] == kNowhere
                          ? Vector<T>{}
                          : load_up_to<Format>(from + offsets[i] + channel, channels - channel);
        }
        transpose<T>(square);
        SL_UNROLL
        for (int i = 0; i < N; ++i) {
          if (channel + i < channels) write(to + (channel + i) * pitch + at, square[i]);
        }
      }
    }
  }

  // As many of `count` elements as a vector holds. A Stride of 0 stands for any.
  template <int Stride>
  static SL_INLINE Vector<T> load_strided(const Stored* from, int64_t stride, int64_t count) {
    if constexpr (Stride == 1) return load_up_to<Format>(from, count);
    if constexpr (Stride == 2) {
      const int64_t span = 2 * count - 1;
      const Vector<T> high = span > N ? load_up_to<Format>(from + N, span - N) : Vector<T>{};
      return pick<T>(load_up_to<Format>(from, span), high, [](int lane) { return 2 * lane; });
    }
    if (stride == 0) return splat(load_one<Format>(from));  // the gradient of a sum
    return load_some<Format>(from, stride, smaller<int64_t>(N, count));
  }

  // A few channels in a row share the work of finding a run and masking its end.
  static constexpr int64_t kTogether = 8;

  // A run's last vector may reach into the next run's place, which is written later.
  template <int Stride>
  static void gather_straight(const Strip& given, T* rows, int64_t pitch) {
    const Strip strip = given;
    const int64_t stride = Stride ? Stride : strip.stride;
    for (int64_t first = 0; first < strip.channels; first += kTogether) {
      const int64_t channels = smaller(kTogether, strip.channels - first);
      const Stored* plane = static_cast<const Stored*>(strip.data) + first * strip.channel_stride;
      int64_t start = 0;
      for (const Run* next = strip.runs; next < strip.runs + strip.run_count; ++next) {
        const Run run = *next;
        for (int64_t k = 0; k < run.count; k += N) {
          T* const to = rows + first * pitch + start + k;
          auto copy = [&](int64_t count, int64_t room) SL_INLINE_LAMBDA {
            const Stored* from = plane + run.offset + k * stride;
            for (int64_t at = 0; at < channels; ++at) {
              const Vector<T> vector =
                  load_strided<Stride>(from + at * strip.channel_stride, stride, count);
              store_up_to<Plain<T, void>>(to + at * pitch, room, vector);
            }
          };
          const int64_t room = pitch - start - k;
          if (run.offset == kNowhere) {
            for (int64_t at = 0; at < channels; ++at) {
              store_up_to<Plain<T, void>>(to + at * pitch, room, Vector<T>{});
            }
          } else if (k + N <= run.count) {
            copy(N, N);
          } else {
            copy(run.count - k, room);
          }
        }
        start += run.count;
      }
    }
  }

  static void scatter(const void* rows, const void* bias, const Strip& strip) {
    auto* const copy = strip.along_channels ? scatter_transposing
                       : strip.stride == 1  ? scatter_straight<1>
                       : strip.stride == 2  ? scatter_straight<2>
                                            : scatter_straight<0>;
    copy(static_cast<const T*>(rows), static_cast<const Stored*>(bias), strip);
  }

  static void scatter_transposing(const T* from, const Stored* bias, const Strip& strip) {
    Stored* to = static_cast<Stored*>(strip.data);
    const int64_t channels = strip.channels, pitch = strip.length;
    Offsets positions(strip);
    for (int64_t at = 0; at < pitch; at += N) {
      int64_t offsets[N], channel = 0;
      const bool whole = positions.next(offsets);
      for (; whole && channel + N <= channels; channel += N) {
        Vector<T> square[N];
        const T* row = from + channel * pitch + at;
        SL_UNROLL
        for (int i = 0; i < N; ++i, row = pinned(row + pitch)) square[i] = read<Vector<T>>(row);
        transpose<T>(square);
        if (bias) {
          const Vector<T> offset = Format::load(bias + channel);
          SL_UNROLL
          for (int i = 0; i < N; ++i) square[i] += offset;
        }
        SL_UNROLL
        for (int i = 0; i < N; ++i) Format::store(pinned(to + channel) + offsets[i], square[i]);
      }
      for (; channel < channels; channel += N) {
        const int64_t left = channels - channel;
        Vector<T> square[N];
        SL_UNROLL
        for (int i = 0; i < N; ++i) {
          square[i] = i < left ? read<Vector<T>>(from + (channel + i) * pitch + at) : Vector<T>{};
        }
        transpose<T>(square);
        const Vector<T> offset = bias ? load_up_to<Format>(bias + channel, left) : Vector<T>{};
        SL_UNROLL
        for (int i = 0; i < N; ++i) {
          if (offsets[i] == kNowhere) continue;
          store_up_to<Format>(to + offsets[i] + channel, left, square[i] + offset);
        }
      }
    }
  }

  template <int Stride>
  static SL_INLINE void store_strided(Stored* to, int64_t stride, int64_t count, Vector<T> vector) {
    if constexpr (Stride == 1) return store_up_to<Format>(to, count, vector);
#if defined(__AVX512F__)
    if constexpr (Stride == 2) {
      constexpr uint32_t kEven = sizeof *to == 2   ? 0x55555555
                                 : sizeof *to == 4 ? 0x33333333
                                                   : 0x0f0f0f0f;
      const Vector<T> low = pick<T>(vector, vector, [](int lane) { return lane / 2; });
      const Vector<T> high = pick<T>(vector, vector, [](int lane) { return (N + lane) / 2; });
      store_words<Format>(to, kEven & words_of<Stored>(smaller<int64_t>(N, 2 * count)), low);
      if (2 * count > N) store_words<Format>(to + N, kEven & words_of<Stored>(2 * count - N), high);
      return;
    }
#endif
    Stored staged[N];
    Format::store(staged, vector);
    for (int64_t lane = 0; lane < count; ++lane) to[lane * stride] = staged[lane];
  }

  template <int Stride>
  static void scatter_straight(const T* rows, const Stored* bias, const Strip& given) {
    const Strip strip = given;
    const int64_t stride = Stride ? Stride : strip.stride;
    for (int64_t first = 0; first < strip.channels; first += kTogether) {
      const int64_t channels = smaller(kTogether, strip.channels - first);
      Stored* plane = static_cast<Stored*>(strip.data) + first * strip.channel_stride;
      T offsets[kTogether] = {};
      for (int64_t at = 0; bias && at < channels; ++at) {
        offsets[at] = load_one<Format>(bias + first + at);
      }
      const T* from = rows + first * strip.length;
      for (const Run* next = strip.runs; next < strip.runs + strip.run_count; ++next) {
        const Run run = *next;
        auto copy = [&](int64_t k, int64_t count) SL_INLINE_LAMBDA {
          Stored* to = plane + run.offset + k * stride;
          for (int64_t at = 0; at < channels; ++at) {
            const Vector<T> sums = read<Vector<T>>(from + at * strip.length + k) + offsets[at];
            store_strided<Stride>(to + at * strip.channel_stride, stride, count, sums);
          }
        };
        if (run.offset != kNowhere && run.count < N) copy(0, run.count);
        // The last vector overlaps the one before it.
        for (int64_t k = 0; run.offset != kNowhere && run.count >= N && k < run.count; k += N) {
          copy(smaller(k, run.count - N), N);
        }
        from += run.count;
      }
    }
  }
};

// Each tap's masks stay in registers while its columns are copied.
template <class T, int Lines>
void spread_taps(const Taps& taps, int64_t first_column, int64_t columns, void* panel) {
  constexpr int N = kLanes<T>, kWidth = Lines * kLineBytes / sizeof(T), kVectors = kWidth / N;
  using Mask = decltype(Vector<T>{} < Vector<T>{});
  Mask lane_bits;
  for (int lane = 0; lane < N; ++lane) lane_bits[lane] = 1 << lane;
  const int64_t count = taps.count;
  int64_t channel = first_column / count, tap = first_column % count;
  for (int64_t first = 0; first < smaller(count, columns); ++first) {
    Mask masks[kVectors];
    SL_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      masks[i] = (lane_bits & uint16_t(taps.lanes[tap] >> i * N)) != 0;
    }
    const int64_t pitch = taps.places[tap].pitch;
    const T* from = static_cast<const T*>(taps.rows) + taps.places[tap].start + channel * pitch;
    for (int64_t column = first, at = 0; column < columns; column += count, at += pitch) {
      T* to = static_cast<T*>(panel) + column * kWidth;
      SL_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        write(to + i * N, read<Mask>(from + at + i * N) & masks[i]);
      }
    }
    if (++tap == count) tap = 0, ++channel;
  }
}

}  // namespace
}  // namespace sl
