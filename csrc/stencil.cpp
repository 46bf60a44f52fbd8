#include "stencil.h"

#include <numeric>

namespace sl {
namespace {

// A grid may be this much larger than the output, before each tap gets a phase of its own.
constexpr double kMostWaste = 1.15;

int64_t floor_divide(int64_t a, int64_t b) { return a / b - (a % b < 0); }
int64_t ceil_divide(int64_t a, int64_t b) { return -floor_divide(-a, b); }

struct Range {
  int64_t begin, end;
};

// The j in [begin, end) for which origin + j × step lies in [0, size).
Range inside(int64_t origin, int64_t step, int64_t size, int64_t begin, int64_t end) {
  const int64_t low = std::clamp(step == 1 ? -origin : ceil_divide(-origin, step), begin, end);
  return {low, std::clamp(step == 1 ? size - origin : ceil_divide(size - origin, step), low, end)};
}

uint64_t bits_of(int64_t first, int64_t count) {
  return count > 0 ? ~uint64_t{0} >> (64 - count) << first : 0;
}

// Calls visit(point) for each point of a box, the last axis fastest.
template <class Size, class Visit>
void for_each_point(const Size& size, const Visit& visit) {
  const Point ends{int64_t(size(0)), int64_t(size(1)), int64_t(size(2))};
  for (int64_t z = 0; z < ends[0]; ++z) {
    for (int64_t y = 0; y < ends[1]; ++y) {
      for (int64_t x = 0; x < ends[2]; ++x) visit(Point{z, y, x});
    }
  }
}

void require_fit(const sl_convolution& c, int64_t rows, int64_t cols) {
  auto is_count = [](int64_t value) { return value > 0 && value <= INT32_MAX; };
  bool fits = is_count(c.groups) && c.batch > 0 && rows % c.groups == 0;
  double taps = 1, positions = c.batch;
  for (int axis = 0; axis < kAxes; ++axis) {
    fits &= is_count(c.kernel[axis]) && is_count(c.stride[axis]) && is_count(c.dilation[axis]);
    fits &= is_count(c.input.sizes[axis]) && is_count(c.output.sizes[axis]);
    fits &= c.padding[axis] >= 0 && c.padding[axis] <= INT32_MAX;
    taps *= c.kernel[axis];
    positions *= std::max(c.input.sizes[axis], c.output.sizes[axis]);
  }
  for (int at = 0; at < kAxes + 2; ++at) {
    fits &= c.input.strides[at] >= 0 && c.output.strides[at] >= 0;
  }
  fits = fits && positions < 0x1p56 && taps * rows <= INT32_MAX && cols * c.groups <= INT32_MAX;
  require(fits && cols % int64_t(taps) == 0);
}

}  // namespace

Stencil::Axis Stencil::make_axis(const sl_convolution& c, int index, bool transpose) {
  const int64_t kernel = c.kernel[index], stride = c.stride[index], dilation = c.dilation[index];
  const int64_t outputs = c.output.sizes[index], inputs = divide_up(c.input.sizes[index], stride);
  auto reach = [&](int64_t place) { return place * dilation - c.padding[index]; };
  const int64_t reached = std::min(inputs, outputs + floor_divide(reach(kernel - 1), stride));
  const int64_t period = stride / std::gcd(stride, dilation);  // of the places' phases
  const bool never_overlap = outputs == 1 || kernel <= period;
  const bool apart = never_overlap || (!transpose && reached > kMostWaste * outputs);
  Axis axis;
  axis.size = apart ? outputs : std::max(outputs, reached);
  axis.results = transpose ? axis.size : outputs;
  (transpose ? axis.source_origins : axis.target_origins) = {0};
  std::vector<int64_t>& origins = transpose ? axis.target_origins : axis.source_origins;
  for (int64_t place = 0; place < kernel; ++place) {
    const int64_t shift = apart ? 0 : floor_divide(reach(place), stride);
    const int64_t phase = apart ? place : place % period;
    if (phase == place) origins.push_back(reach(place) - shift * stride);
    if (transpose) {
      if (place == 0 || axis.shifts.back() != -shift) axis.shifts.push_back(-shift);
      axis.tap_of.push_back(axis.shifts.size() - 1);
      axis.target_phase.push_back(phase);
    } else {
      axis.shifts.push_back(shift);
      axis.phases.push_back(phase);
    }
  }
  axis.phases.resize(axis.shifts.size());
  // Any longer shift misses the grid just the same.
  for (int64_t& shift : axis.shifts) shift = std::clamp(shift, -axis.size, axis.size);
  return axis;
}

Stencil::Stencil(const sl_convolution& c, int64_t rows, int64_t cols, bool transpose) {
  require_fit(c, rows, cols);
  const int64_t places = c.kernel[0] * c.kernel[1] * c.kernel[2];
  source = {c.input, cols / places * c.groups, {c.stride[0], c.stride[1], c.stride[2]}, {}};
  target = {c.output, rows, {1, 1, 1}, {}};
  if (transpose) std::swap(source, target);
  positions = c.batch;
  for (int at = 0; at < kAxes; ++at) {
    const Axis& axis = axes_[at] = make_axis(c, at, transpose);
    positions *= axis.size;
    int64_t covered = 0;
    for (const int64_t origin : axis.target_origins) {
      const Range range = inside(origin, target.step[at], target.images.sizes[at], 0, axis.size);
      covered += range.end - range.begin;
    }
    covers_target &= covered == target.images.sizes[at];
  }

  using List = std::vector<int64_t> Axis::*;
  auto sizes_of = [&](List list) {
    return [this, list](int at) { return (axes_[at].*list).size(); };
  };
  auto pick = [&](List list, const Point& point) {
    return Point{(axes_[0].*list)[point[0]], (axes_[1].*list)[point[1]],
                 (axes_[2].*list)[point[2]]};
  };
  auto flat = [](const Point& point, const auto& size) {
    return (point[0] * int64_t(size(1)) + point[1]) * int64_t(size(2)) + point[2];
  };
  for_each_point(sizes_of(&Axis::source_origins), [&](const Point& point) {
    source.origins.push_back(pick(&Axis::source_origins, point));
  });
  for_each_point(sizes_of(&Axis::target_origins), [&](const Point& point) {
    target.origins.push_back(pick(&Axis::target_origins, point));
  });
  for_each_point(sizes_of(&Axis::shifts), [&](const Point& point) {
    taps.push_back({flat(pick(&Axis::phases, point), sizes_of(&Axis::source_origins)),
                    flat(pick(&Axis::shifts, point), [&](int at) { return axes_[at].size; }),
                    point});
  });
  arrangement = {transpose, c.groups, {}};
  if (!transpose || places == 1) return;
  for_each_point(sizes_of(&Axis::tap_of), [&](const Point& point) {
    arrangement.places.emplace_back(
        flat(pick(&Axis::target_phase, point), sizes_of(&Axis::target_origins)),
        flat(pick(&Axis::tap_of, point), sizes_of(&Axis::shifts)));
  });
}

// Calls visit(position, image, point, count) for each piece of the range within a row of the grid.
template <class Visit>
void Stencil::for_each_row(int64_t first, int64_t end, const Visit& visit) const {
  Point point;
  int64_t image = first;
  for (int at = kAxes - 1; at >= 0; --at) {
    point[at] = image % axes_[at].size;
    image /= axes_[at].size;
  }
  while (first < end) {
    const int64_t count = std::min(end - first, axes_[2].size - point[2]);
    visit(first, image, point, count);
    first += count;
    point[2] = 0;
    if (++point[1] < axes_[1].size) continue;
    point[1] = 0;
    if (++point[0] < axes_[0].size) continue;
    point[0] = 0;
    ++image;
  }
}

void Stencil::find_runs(const Side& side, int64_t phase, int64_t first, int64_t count,
                        int64_t length, std::vector<Run>& runs) const {
  const int64_t *sizes = side.images.sizes, *strides = side.images.strides;
  const int64_t stride = side.step[2] * strides[4];
  const Point& origin = side.origins[phase];
  const Range columns = inside(origin[2], side.step[2], sizes[2], 0, axes_[2].size);
  runs.clear();
  int64_t done = 0;
  auto add_row = [&](int64_t position, int64_t image, const Point& point, int64_t points) {
    const int64_t z = origin[0] + point[0] * side.step[0], y = origin[1] + point[1] * side.step[1];
    const int64_t begin = std::max(columns.begin, point[2]);
    const int64_t present = std::min(columns.end, point[2] + points) - begin;
    if (present <= 0 || z < 0 || z >= sizes[0] || y < 0 || y >= sizes[1]) return;
    const int64_t at = position - first + begin - point[2], x = origin[2] + begin * side.step[2];
    const int64_t offset = image * strides[0] + z * strides[2] + y * strides[3] + x * strides[4];
    if (at > done) runs.push_back({kNowhere, at - done});
    done = at + present;
    if (!runs.empty() && runs.back().offset != kNowhere &&
        runs.back().offset + runs.back().count * stride == offset) {
      runs.back().count += present;
    } else {
      runs.push_back({offset, present});
    }
  };
  for_each_row(std::max<int64_t>(first, 0), std::min(first + count, positions), add_row);
  if (length > done) runs.push_back({kNowhere, length - done});
}

void Stencil::find_lanes(int64_t first, int count, std::vector<uint64_t>& lanes) const {
  // After the taps' bits come those of each axis's shifts, which they are made of.
  int64_t starts[kAxes + 1] = {int64_t(taps.size())};
  for (int at = 0; at < kAxes; ++at) starts[at + 1] = starts[at] + axes_[at].shifts.size();
  lanes.assign(starts[kAxes], 0);
  auto add_row = [&](int64_t position, int64_t, const Point& point, int64_t points) {
    for (int at = 0; at < kAxes; ++at) {
      const Axis& axis = axes_[at];
      const int64_t from = point[at];
      const int64_t end = std::clamp(axis.results, from, from + (at == 2 ? points : 1));
      uint64_t* bits = lanes.data() + starts[at];
      for (const int64_t shift : axis.shifts) {
        const Range range = inside(shift, 1, axis.size, from, end);
        const int64_t present = (range.end - range.begin) * (at == 2 ? 1 : points);
        *bits++ |= bits_of(position - first + range.begin - from, present);
      }
    }
  };
  for_each_row(first, first + count, add_row);
  for (size_t tap = 0; tap < taps.size(); ++tap) {
    lanes[tap] = ~uint64_t{0};
    for (int at = 0; at < kAxes; ++at) lanes[tap] &= lanes[starts[at] + taps[tap].shift[at]];
  }
}

}  // namespace sl
