// Fetches the output's cache lines a few at a time, while the sums that will fill them are made.
#pragma once

#include "../kernels.h"
#include "primitives.h"

namespace sl::int8 {
namespace {

class Warmer {
 public:
  // The whole of `runs` is fetched in `ticks` calls of tick(), which may be none.
  SL_INLINE Warmer(const Runs& runs, int64_t ticks) : runs_(runs) {
    lines_per_tick_ = ticks == 0 ? 0 : ((runs.bytes + 63) / 64 * runs.count + ticks - 1) / ticks;
  }

  SL_INLINE void tick() {
    for (int64_t line = 0; line < lines_per_tick_ && runs_.count > 0; ++line) {
      __builtin_prefetch(runs_.first + done_, 0, 2);
      if ((done_ += 64) < runs_.bytes) continue;
      done_ = 0;
      if (--runs_.count) runs_.first += runs_.stride;
    }
  }

 private:
  Runs runs_;
  int64_t lines_per_tick_, done_ = 0;
};

}  // namespace
}  // namespace sl::int8
