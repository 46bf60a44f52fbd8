// Makes the columns of the unfolded source that one tile needs for one panel, and no more.
//
// A band of a few panels is first staged in L2, with a row for each channel, whatever the tensor's
// dtype and strides. Each column is then a shifted copy of part of a row.
#pragma once

#include <numeric>

#include "division.h"
#include "lookahead.h"
#include "machine.h"
#include "stencil.h"

namespace sl {

// Some positions of one phase of a tensor.
class Stretch {
 public:
  Stretch(const Request& request, const Stencil& stencil, const Side& side, const void* data)
      : stencil_(stencil),
        side_(side),
        data_(static_cast<char*>(const_cast<void*>(data))),
        bytes_(stored_bytes(request.dtype)),
        line_width_(kLineBytes / request.sum_bytes()) {}

  void move_to(int64_t phase, int64_t first, int64_t count) {
    if (phase == phase_ && first == first_ && count == count_) return;
    phase_ = phase, first_ = first, count_ = count;
    length_ = divide_up(count, line_width_) * line_width_;
    stencil_.find_runs(side_, phase, first, count, length_, runs_);
  }

  Strip of(int64_t first_channel, int64_t channels) const {
    const int64_t* strides = side_.images.strides;
    return {data_ + first_channel * strides[1] * bytes_,
            channels,
            strides[1],
            strides[1] == 1 && side_.channels > 1,
            runs_.data(),
            int64_t(runs_.size()),
            side_.step[2] * strides[4],
            length_};
  }

 private:
  const Stencil& stencil_;
  const Side& side_;
  char* data_;
  int64_t bytes_, line_width_;
  int64_t phase_ = -1, first_ = 0, count_ = 0, length_ = 0;
  std::vector<Run> runs_;
};

// How a band is laid out. Taps that read nearby positions of one phase share a window.
struct Staging {
  struct Window {
    int64_t phase;
    int64_t distance;  // of its first tap
    int64_t span;      // from there to its last
    Place place;
  };

  int64_t panels;  // in a band
  int64_t elements = 0;
  std::vector<Window> windows;
  std::vector<Place> places;  // of each tap

  Staging(const Request& request, const Stencil& stencil, int64_t channels, int64_t most_panels) {
    panels = most_panels;
    if (stencil.is_pointwise()) return;
    const std::vector<Tap>& taps = stencil.taps;
    std::vector<int64_t> order(taps.size());
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
      return std::pair(taps[a].phase, taps[a].distance) <
             std::pair(taps[b].phase, taps[b].distance);
    });
    const int64_t line_width = kLineBytes / request.sum_bytes();
    const int64_t room = caches().level2_bytes / 3 / request.sum_bytes();
    for (panels = std::min(most_panels, kLongestBand);; panels = panels * 3 / 4) {
      lay_out(taps, order, channels, panels * request.instruction_set.panel_lines * line_width,
              line_width);
      if (elements <= room || panels == 1) break;
    }
  }

 private:
  static constexpr int64_t kLongestBand = 16;

  void lay_out(const std::vector<Tap>& taps, const std::vector<int64_t>& order, int64_t channels,
               int64_t band, int64_t line_width) {
    windows.clear();
    places.resize(taps.size());
    elements = 0;
    for (size_t begin = 0, end = 1; begin < order.size(); begin = end++) {
      const Tap& first = taps[order[begin]];
      while (end < order.size() && taps[order[end]].phase == first.phase &&
             taps[order[end]].distance - taps[order[end - 1]].distance <= band) {
        ++end;
      }
      const int64_t span = taps[order[end - 1]].distance - first.distance;
      // An odd number of lines spreads the rows over the cache's sets.
      const int64_t pitch = (divide_up(band + span, line_width) | 1) * line_width;
      windows.push_back({first.phase, first.distance, span, {elements, pitch}});
      for (size_t at = begin; at < end; ++at) {
        places[order[at]] = {elements + taps[order[at]].distance - first.distance, pitch};
      }
      elements += channels * pitch;
    }
  }
};

class Unfolder {
 public:
  // For the columns [first_column, end_column) and at most `panels` panels.
  Unfolder(const Request& request, const Stencil& stencil, const void* source, const Plan& plan,
           int64_t first_column, int64_t end_column, int64_t panels)
      : request_(request),
        stencil_(stencil),
        first_channel_(first_column / stencil.taps.size()),
        channels_(divide_up(end_column, stencil.taps.size()) - first_channel_),
        staging_(request, stencil, channels_, panels),
        staged_(Scratch::kSharedPanels, staging_.elements * request.sum_bytes()),
        packed_(Scratch::kPanel, plan.widest_tile * kMaxLines * kLineBytes),
        here_(request, stencil, stencil.source, source),
        ahead_(request, stencil, stencil.source, source) {}

  int64_t band_panels() const { return staging_.panels; }

  void start_band(int64_t first, int64_t count) {
    band_first_ = first;
    for (const Staging::Window& window : staging_.windows) {
      here_.move_to(window.phase, first + window.distance, count + window.span);
      char* rows = staged_.data() + window.place.start * request_.sum_bytes();
      request_.kernels().gather(here_.of(first_channel_, channels_), rows, window.place.pitch);
    }
  }

  void start_panel(const Panel& panel) {
    panel_ = panel;
    if (stencil_.is_pointwise()) return here_.move_to(0, panel.first, panel.count);
    stencil_.find_lanes(panel.first, panel.count, lanes_);
  }

  const char* columns_of(const Tile& tile) {
    if (stencil_.is_pointwise()) {
      const Strip strip = here_.of(tile.first_column, tile.columns);
      request_.kernels().gather(strip, packed_.data(), strip.length);
    } else {
      const int64_t count = stencil_.taps.size();
      const char* rows = staged_.data() + (panel_.first - band_first_) * request_.sum_bytes();
      request_.kernels().tiles[panel_.lines - 1].spread(
          {rows, staging_.places.data(), lanes_.data(), count},
          tile.first_column - first_channel_ * count, tile.columns, packed_.data());
    }
    return packed_.data();
  }

  // A band is read in long runs, which the processor foresees by itself.
  void foresee(const Panel& panel, const Tile& tile, Lookahead& lookahead) {
    if (!stencil_.is_pointwise()) return;
    ahead_.move_to(0, panel.first, panel.count);
    lookahead.add(ahead_.of(tile.first_column, tile.columns));
  }

 private:
  const Request& request_;
  const Stencil& stencil_;
  int64_t first_channel_, channels_;
  Staging staging_;
  Scratch staged_, packed_;
  Stretch here_, ahead_;
  int64_t band_first_ = 0;
  Panel panel_{};
  std::vector<uint64_t> lanes_;
};

}  // namespace sl
