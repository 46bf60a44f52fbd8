// Lists the cache lines of the tensor slices that a worker will touch next.
#pragma once

#include <utility>

#include "plan.h"

namespace sl {

class Lookahead {
 public:
  explicit Lookahead(int element_bytes) : bytes_(element_bytes) {}

  // Adds part `part` of `parts` of the slice.
  void add(const Dense& dense, const Slice& slice, int64_t part = 0, int64_t parts = 1) {
    const bool along_features = dense.feature_stride == 1;
    if (!along_features && dense.width_stride != 1) return;
    const int64_t runs = along_features ? slice.count : slice.features;
    const int64_t run_bytes = (along_features ? slice.features : slice.count) * bytes_;
    const int64_t stride = (along_features ? dense.width_stride : dense.feature_stride) * bytes_;
    const int64_t offset =
        slice.first_feature * dense.feature_stride + slice.first * dense.width_stride;
    const char* corner = static_cast<const char*>(dense.data) + offset * bytes_;
    const int64_t first = share(runs, parts, part), end = share(runs, parts, part + 1);
    add_runs(corner + first * stride, end - first, stride, run_bytes);
  }

  void add(const Strip& strip) {
    const char* data = static_cast<const char*>(strip.data);
    for (const Run* run = strip.runs; run < strip.runs + strip.run_count; ++run) {
      if (run->offset == kNowhere) continue;
      const char* corner = data + run->offset * bytes_;
      if (strip.along_channels) {
        add_runs(corner, run->count, strip.stride * bytes_, strip.channels * bytes_);
      } else if (strip.stride * bytes_ < kLineBytes) {
        const int64_t span = (run->count - 1) * strip.stride + 1;
        add_runs(corner, strip.channels, strip.channel_stride * bytes_, span * bytes_);
      }
    }
  }

  // What ordering the values of a transpose's tile reads.
  void add(const void* values, const Plan& plan, const Tile& tile) {
    if (tile.sources.empty()) return;
    for (const Run& run : tile.sources) {
      add_runs(static_cast<const char*>(values) + run.offset * bytes_, 1, 0, run.count * bytes_);
    }
    const uint32_t* order = plan.order_of(tile);
    add_runs(reinterpret_cast<const char*>(order), 1, 0, tile.entries.entry_count * sizeof *order);
  }

  Ahead take() { return {addresses_, std::exchange(count_, 0)}; }

 private:
  void add_runs(const char* corner, int64_t runs, int64_t stride, int64_t run_bytes) {
    if (runs <= 0) return;
    if (stride <= std::max(run_bytes, kAheadBytes)) {
      run_bytes += (runs - 1) * stride;
      runs = 1;
    }
    const int64_t pieces = divide_up(run_bytes, kAheadBytes);
    const char** to = addresses_ + count_;
    const char** const end = addresses_ + std::min(count_ + runs * pieces, kCapacity);
    for (const char* run = corner; to < end; run += stride) {
      for (int64_t at = 0; at < run_bytes && to < end; at += kAheadBytes) *to++ = run + at;
    }
    count_ = to - addresses_;
  }

  static constexpr int64_t kCapacity = 2048;
  const char* addresses_[kCapacity];
  int64_t count_ = 0;
  int64_t bytes_;
};

}  // namespace sl
