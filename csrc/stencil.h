// A convolution, or its transpose, as shifts within one flat sequence of positions.
//
// The positions are those of a grid, image after image. A stride is undone by splitting a tensor
// into phases: every stride-th element from some origin on, laid out on that grid. A tap then reads
// one phase of the source at a fixed distance, except where that would cross the grid's edge.
//
// The matrix has a column for each (source channel, tap), and a row for each (target phase, target
// channel). So the transpose gathers too, and no two threads add to the same element.
#pragma once

#include <array>
#include <vector>

#include "plan.h"

namespace sl {

constexpr int kAxes = 3;
using Point = std::array<int64_t, kAxes>;

// Grid point j of a phase is the tensor's element origin + j × step, on each axis.
struct Side {
  sl_images images;
  int64_t channels;
  Point step;
  std::vector<Point> origins;
};

struct Tap {
  int64_t phase;
  int64_t distance;
  Point shift;  // its place in each axis's shifts
};

class Stencil {
 public:
  // Throws unless the convolution fits a matrix of this shape.
  Stencil(const sl_convolution& convolution, int64_t rows, int64_t cols, bool transpose);

  Side source, target;
  std::vector<Tap> taps;
  Arrangement arrangement;
  int64_t positions = 0;
  bool covers_target = true;  // if not, the rest is zero

  // Whether the source's channels are the matrix's columns as they are.
  bool is_pointwise() const { return taps.size() == 1; }

  // Where the positions [first, +count) of a phase lie, padded to `length`. They may be any.
  void find_runs(const Side& side, int64_t phase, int64_t first, int64_t count, int64_t length,
                 std::vector<Run>& runs) const;

  // For each tap, a bit for each of up to 64 positions: whether it reads the source there.
  void find_lanes(int64_t first, int count, std::vector<uint64_t>& lanes) const;

 private:
  struct Axis {
    int64_t size;     // of the grid
    int64_t results;  // the grid's points from here on are in no phase of the target
    std::vector<int64_t> source_origins, target_origins;
    std::vector<int64_t> shifts, phases;        // of each tap
    std::vector<int64_t> tap_of, target_phase;  // of each place in the kernel
  };

  static Axis make_axis(const sl_convolution& convolution, int axis, bool transpose);

  template <class Visit>
  void for_each_row(int64_t first, int64_t end, const Visit& visit) const;

  std::array<Axis, kAxes> axes_;
};

}  // namespace sl
