// Shares the pairs of a panel and a block among the workers, and packs the panels for them.
#pragma once

#include "division.h"
#include "machine.h"

namespace sl {

class Sweep {
 public:
  // Panels of the same slot are visited in rising order and never at once, so a product may add
  // up over them, with one array for each of at most `max_slots` slots.
  Sweep(const Request& request, bool transpose, int64_t width, int64_t max_slots, int buffers = 1)
      : request_(request),
        buffers_(buffers),
        division_(divide(request, transpose, width, max_slots)),
        plan_(division_.plan.get()),
        workers_(division_.workers),
        panels_(division_.panels) {
    const double repacked = double(plan_->tiled_columns) / plan_->cols;
    const bool shares = is_huge(plan_->cols * widest_panel_bytes()) || division_.ways > 4;
    const bool by_tile = repacked <= (shares ? 1.5 : 1.5 * division_.ways);
    packing_ = by_tile ? kByTile : shares ? kShared : kByPanel;
    const bool adds_up = max_slots < panels_;
    slots_ = packing_ == kShared || adds_up ? division_.abreast : panels_;
  }

  const Plan& plan() const { return *plan_; }
  int workers() const { return workers_; }
  bool packs_by_tile() const { return packing_ == kByTile; }
  int64_t panels() const { return panels_; }
  int64_t slots() const { return slots_; }

  // Calls visit(panel, block, buffer, packed). `buffer` has room for the block's rows of a panel,
  // `buffers` times, and packed(tile) gives the tile's columns of `operand`.
  template <class Visit>
  void run(const Dense& operand, const Visit& visit) const {
    IndexCheck check(request_.csr);
    if (packing_ == kShared) {
      run_shared(operand, visit, check);
    } else {
      const int64_t groups = packing_ == kByTile ? plan_->blocks.size() : division_.ways;
      const int64_t tasks = slots_ * groups;
      // The check comes last, where it fills the wait for the slowest worker.
      run_tasks(workers_, tasks + workers_, [&](int64_t task) {
        if (task >= tasks) return check.add_share(workers_, task - tasks);
        run_private(operand, visit, task / groups, task % groups, groups);
      });
    }
    check.require_match(request_.pattern);
  }

 private:
  // Who packs the operand: each task a tile at a time, each task a whole panel, or all together.
  enum Packing { kByTile, kByPanel, kShared };

  static bool is_huge(int64_t panel_bytes) { return panel_bytes > 4 << 20; }

  static Division divide(const Request& request, bool transpose, int64_t width, int64_t max_slots) {
    constexpr int64_t kFewestEntries = 6;  // in a block's column, to repay loading it
    const Csr& csr = request.csr;
    const int64_t columns = transpose ? csr.rows : csr.cols;
    const int64_t widest = request.instruction_set.panel_lines * kLineBytes;
    const int64_t most = is_huge(columns * widest) ? 1 : Dots::most_slots(request);
    int64_t abreast = 1;
    while (abreast < most && csr.nnz * abreast < kFewestEntries * columns * request.threads) {
      abreast *= 2;
    }
    if (is_huge(columns * std::min(widest, width * request.sum_bytes()))) max_slots = 1;
    return {request, {transpose, 1, {}}, width, double(csr.rows + csr.cols), max_slots, abreast};
  }

  int64_t widest_panel_bytes() const { return divide_up(division_.lines, panels_) * kLineBytes; }

  int64_t buffer_bytes() const { return buffers_ * plan_->tallest_block * widest_panel_bytes(); }

  int64_t packed_offset(const Panel& panel, int64_t column) const {
    return column * request_.packed_bytes(panel.lines);
  }

  // The wider panels come first, so that no worker is left with two of them at the end.
  Panel panel(int64_t index) const {
    const int64_t each = division_.lines / panels_, wider = division_.lines % panels_;
    const int64_t first = index * each + std::min(index, wider);
    return division_.panel(index, first, first + each + (index < wider));
  }

  template <class Visit>
  void run_private(const Dense& operand, const Visit& visit, int64_t slot, int64_t group,
                   int64_t groups) const {
    const auto pack = request_.kernels().pack;
    const int64_t columns = packing_ == kByTile ? plan_->widest_tile : plan_->cols;
    const Scratch packed(Scratch::kPanel, columns * widest_panel_bytes());
    const Scratch buffer(Scratch::kBlock, buffer_bytes());
    const int64_t blocks = plan_->blocks.size();
    for (int64_t index = slot; index < panels_; index += slots_) {
      const Panel own = panel(index);
      if (packing_ == kByPanel) pack(operand, own.of(0, plan_->cols), packed.data());
      auto columns_of = [&](const Tile& tile) {
        if (packing_ == kByPanel) return packed.data() + packed_offset(own, tile.first_column);
        pack(operand, own.of(tile.first_column, tile.columns), packed.data());
        return packed.data();
      };
      for (int64_t at = share(blocks, groups, group); at < share(blocks, groups, group + 1); ++at) {
        visit(own, plan_->blocks[at], buffer.data(), columns_of);
      }
    }
  }

  template <class Visit>
  void run_shared(const Dense& operand, const Visit& visit, IndexCheck& check) const {
    const int64_t slot_bytes = plan_->cols * widest_panel_bytes();
    const Scratch packed(Scratch::kSharedPanels, slots_ * slot_bytes);
    const int64_t run = 256, runs = divide_up(plan_->cols, run), blocks = plan_->blocks.size();
    for (int64_t first = 0; first < panels_; first += slots_) {
      const int64_t count = std::min(slots_, panels_ - first);
      run_tasks(workers_, count * runs, [&](int64_t task) {
        const Panel own = panel(first + task / runs);
        const int64_t column = task % runs * run;
        char* const to = packed.data() + task / runs * slot_bytes + packed_offset(own, column);
        request_.kernels().pack(operand, own.of(column, std::min(run, plan_->cols - column)), to);
      });
      run_tasks(workers_, count * blocks, [&](int64_t task) {
        const Panel own = panel(first + task / blocks);
        const Scratch buffer(Scratch::kBlock, buffer_bytes());
        visit(own, plan_->blocks[task % blocks], buffer.data(), [&](const Tile& tile) {
          return packed.data() + task / blocks * slot_bytes + packed_offset(own, tile.first_column);
        });
        if (own.index == 0) check.add_share(blocks, task);
      });
    }
  }

  const Request& request_;
  int buffers_;
  Division division_;
  const Plan* plan_;
  int workers_;
  int64_t panels_, slots_;
  Packing packing_;
};

}  // namespace sl
