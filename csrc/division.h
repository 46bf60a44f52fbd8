// How the pairs of a panel and a block are shared among threads, and which plan serves that.
#pragma once

#include "entries.h"

namespace sl {

struct Panel {
  int64_t index;
  int64_t first;
  int count;
  int lines;

  Slice of(int64_t first_feature, int64_t features) const {
    return {first_feature, features, first, count, lines};
  }
  int64_t bytes(int64_t features) const { return features * lines * kLineBytes; }
};

// Work on `abreast` panels goes on at once, and `ways` tasks share each of them.
class Division {
 public:
  // `features` are packed or unpacked for each line. At most `max_abreast` panels may be in work.
  // A transpose's plan is large. So all widths at which threads share panels have one plan, that
  // for `transposed_abreast` panels.
  Division(const Request& request, const Arrangement& arrangement, int64_t width, double features,
           int64_t max_abreast, int64_t transposed_abreast)
      : width_(width), line_width_(kLineBytes / request.sum_bytes()) {
    lines = divide_up(width, line_width_);
    panels = divide_up(lines, request.instruction_set.panel_lines);
    workers = workers_for((request.csr.nnz + 4 * features) * (lines + 1), request.threads);
    const int64_t usable = std::min(panels, max_abreast);
    const bool is_shared = arrangement.transpose && std::min(usable, kMostSlots) < request.threads;
    const int64_t planned_ways = divide_up(
        request.threads, is_shared ? transposed_abreast : rounded_abreast(usable, request.threads));
    const PlanStyle style = plan_style(request, arrangement.transpose, panels);
    plan = request.pattern.plan(request.csr, arrangement, style, planned_ways, request.threads);
    ways = divide_up(workers, usable);
    while (ways < planned_ways && planned_ways % ways) ++ways;  // equally many blocks for each
    ways = std::min<int64_t>(ways, plan->blocks.size());
    abreast = std::clamp<int64_t>(workers / ways, 1, std::min(lines, max_abreast));
    // With few panels for each worker, narrower ones come out even.
    if (panels < 8 * abreast) panels = std::min(lines, divide_up(panels, abreast) * abreast);
  }

  Panel panel(int64_t index, int64_t first_line, int64_t end_line) const {
    const int64_t first = first_line * line_width_, end = std::min(end_line * line_width_, width_);
    return {index, first, int(end - first), int(end_line - first_line)};
  }

  int workers;
  int64_t lines, panels, abreast, ways;
  std::shared_ptr<const Plan> plan;

 private:
  // To one of three numbers, so that changing batch sizes make few plans.
  static int64_t rounded_abreast(int64_t usable, int64_t threads) {
    return usable >= std::min(threads, kMostSlots) ? kMostSlots : usable >= 3 ? 4 : 1;
  }

  int64_t width_, line_width_;
};

}  // namespace sl
