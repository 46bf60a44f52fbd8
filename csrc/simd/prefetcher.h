// Fetches memory ahead of a tile's loop, a little at each of its steps.
#pragma once

#include "../kernels.h"
#include "vector.h"

namespace sl {
namespace {

class Prefetcher {
 public:
  SL_INLINE Prefetcher(const Ahead& ahead, int64_t steps)
      : next_(ahead.addresses),
        end_(ahead.addresses + ahead.count),
        pace_(ahead.count / (steps + 1) + 1) {}

  SL_INLINE void step() {
    // Kept in memory: the loops need every register, and GCC would spill into the vector units.
    asm("" : "+m"(*this));
    if (next_ == end_) return;
    const char* const* const stop = smaller(next_ + pace_, end_);
    do {
      SL_UNROLL
      for (int at = 0; at < kAheadBytes; at += kLineBytes) __builtin_prefetch(*next_ + at, 0, 2);
      __builtin_prefetch(*next_ + kAheadBytes - 1, 0, 2);
    } while (++next_ != stop);
  }

 private:
  const char* const* next_;
  const char* const* end_;
  int64_t pace_;
};

// A tile visits its rows out of order, so the processor cannot foresee which values come next.
template <class T>
SL_INLINE void prefetch_later_values(const T* values, const Segment* segment) {
  const char* later = reinterpret_cast<const char*>(values + segment[kSegmentsAhead].start);
  const size_t bytes = segment->length * sizeof(T);
  __builtin_prefetch(later);
  __builtin_prefetch(later + bytes);
  if (bytes > kLineBytes) __builtin_prefetch(later + kLineBytes);
}

}  // namespace
}  // namespace sl
