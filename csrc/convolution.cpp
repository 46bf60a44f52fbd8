// A convolution and its two gradients: the tile loops of the linear products, on other panels.
#include <cstring>

#include "unfolder.h"

namespace sl {
namespace {

constexpr int64_t kEntriesForAColumn = 48;

// Each slot is an even run of the positions, and one of those that are abreast.
class Slots : public Division {
 public:
  // Tasks that share a slot all unfold its panels, so a transpose gets as few blocks as it can.
  Slots(const Request& request, const Stencil& stencil, int64_t max_slots)
      : Division(request, stencil.arrangement, stencil.positions,
                 stencil.target.channels + stencil.source.channels * stencil.taps.size(), max_slots,
                 kMostSlots),
        panel_lines_(request.instruction_set.panel_lines) {}

  int64_t panels_of(int64_t slot) const { return divide_up(lines_of(slot), panel_lines_); }

  Panel panel(int64_t slot, int64_t index) const {
    const int64_t start = share(lines, abreast, slot), count = panels_of(slot);
    return Division::panel(index, start + share(lines_of(slot), count, index),
                           start + share(lines_of(slot), count, index + 1));
  }

 private:
  int64_t lines_of(int64_t slot) const {
    return share(lines, abreast, slot + 1) - share(lines, abreast, slot);
  }

  int64_t panel_lines_;
};

// One task: a slot's panels against some of the blocks.
class Walk {
 public:
  Walk(const Request& request, const Stencil& stencil, const Slots& division, int64_t task,
       const void* source, const void* target)
      : slot(task / division.ways),
        stencil_(stencil),
        division_(division),
        begin_(block_at(task % division.ways)),
        end_(block_at(task % division.ways + 1)),
        unfolder_(make_unfolder(request, source)),
        buffer_(Scratch::kBlock, (division.plan->tallest_block * kMaxLines + 1) * kLineBytes),
        here_(request, stencil, stencil.target, target),
        ahead_(request, stencil, stencil.target, target),
        lookahead_(stored_bytes(request.dtype)) {}

  const int64_t slot;

  // Room for a block's rows of a panel.
  char* buffer() const { return buffer_.data(); }

  // Calls visit(panel, block).
  template <class Visit>
  void run(const Visit& visit) {
    const int64_t panels = division_.panels_of(slot),
                  bands = divide_up(panels, unfolder_.band_panels());
    for (int64_t band = 0; band < bands; ++band) {
      const int64_t begin = share(panels, bands, band), end = share(panels, bands, band + 1);
      Panel panel = division_.panel(slot, begin);
      const Panel last = division_.panel(slot, end - 1);
      unfolder_.start_band(panel.first, last.first + last.count - panel.first);
      for (int64_t index = begin; index < end; ++index, panel = next_panel_) {
        next_panel_ = division_.panel(slot, std::min(index + 1, panels - 1));
        unfolder_.start_panel(panel);
        for (const Block* block = begin_; block < end_; ++block) visit(panel, *block);
      }
    }
  }

  // Calls visit(strip, rows, first channel) for the target's part in each phase of a block.
  template <class Visit>
  void for_each_strip(const Panel& panel, const Block& block, const Visit& visit) {
    split(here_, panel, block.first_row, block.first_row + block.rows,
          [&](const Strip& strip, int64_t row, int64_t channel) {
            visit(strip, buffer() + panel.bytes(row - block.first_row), channel);
          });
  }

  // Calls work(tile, columns, ahead). Meanwhile memory fetches the source for the next tile, and
  // the target for this block, or for the next if this one's has been read already.
  template <class Work>
  void for_each_tile(const Panel& panel, const Block& block, bool reads_target, const Work& work) {
    const bool is_last = &block + 1 == end_;
    const Panel& next_panel = is_last ? next_panel_ : panel;
    const Block& next_block = is_last ? *begin_ : (&block)[1];
    const Block& wanted = reads_target ? next_block : block;
    const int64_t count = block.tiles.size();
    for (int64_t at = 0; at < count; ++at) {
      if (at + 1 < count) {
        unfolder_.foresee(panel, block.tiles[at + 1], lookahead_);
      } else {
        unfolder_.foresee(next_panel, next_block.tiles.front(), lookahead_);
      }
      split(ahead_, reads_target ? next_panel : panel,
            wanted.first_row + share(wanted.rows, count, at),
            wanted.first_row + share(wanted.rows, count, at + 1),
            [&](const Strip& strip, int64_t, int64_t) { lookahead_.add(strip); });
      work(block.tiles[at], unfolder_.columns_of(block.tiles[at]), lookahead_.take());
    }
  }

 private:
  const Block* block_at(int64_t way) const {
    const std::vector<Block>& blocks = division_.plan->blocks;
    return blocks.data() + share(blocks.size(), division_.ways, way);
  }

  Unfolder make_unfolder(const Request& request, const void* source) const {
    int64_t first = INT64_MAX, end = 0;
    for (const Block* block = begin_; block < end_; ++block) {
      first = std::min(first, block->tiles.front().first_column);
      end = std::max(end, block->tiles.back().first_column + block->tiles.back().columns);
    }
    return {request, stencil_, source, *division_.plan, first, end, division_.panels_of(slot)};
  }

  template <class Visit>
  void split(Stretch& stretch, const Panel& panel, int64_t row, int64_t end, const Visit& visit) {
    const int64_t channels = stencil_.target.channels;
    while (row < end) {
      const int64_t channel = row % channels, count = std::min(end - row, channels - channel);
      stretch.move_to(row / channels, panel.first, panel.count);
      visit(stretch.of(channel, count), row, channel);
      row += count;
    }
  }

  const Stencil& stencil_;
  const Slots& division_;
  const Block *begin_, *end_;
  Unfolder unfolder_;
  Scratch buffer_;
  Stretch here_, ahead_;
  Lookahead lookahead_;
  Panel next_panel_{};
};

// Calls visit(walk, panel, block) for every pair, and checks the indices.
template <class Visit>
void sweep(const Request& request, const Stencil& stencil, const Slots& division,
           const void* source, const void* target, const Visit& visit) {
  IndexCheck check(request.csr);
  const int64_t tasks = division.abreast * division.ways;
  run_tasks(division.workers, tasks + division.workers, [&](int64_t task) {
    if (task >= tasks) return check.add_share(division.workers, task - tasks);
    Walk walk(request, stencil, division, task, source, target);
    walk.run([&](const Panel& panel, const Block& block) { visit(walk, panel, block); });
  });
  check.require_match(request.pattern);
}

// The size of a result, whose elements must leave no gaps.
int64_t result_bytes(const Request& request, int64_t batch, const Side& side) {
  const sl_images& images = side.images;
  const int64_t sizes[] = {batch, side.channels, images.sizes[0], images.sizes[1], images.sizes[2]};
  int64_t count = 1, last = 0;
  for (int at = 0; at < kAxes + 2; ++at) {
    count *= sizes[at];
    last += (sizes[at] - 1) * images.strides[at];
  }
  require(last + 1 == count);
  return count * stored_bytes(request.dtype);
}

}  // namespace

void convolve(const Request& request, const sl_convolution& convolution, bool transpose,
              const void* values, const void* bias, const void* in, void* out) {
  const Stencil stencil(convolution, request.csr.rows, request.csr.cols, transpose);
  const int64_t bytes = result_bytes(request, convolution.batch, stencil.target);
  const Slots division(request, stencil, INT64_MAX);
  const DtypeKernels& kernels = request.kernels();
  prefer_huge_pages(out, bytes);
  if (!stencil.covers_target) {
    const int workers = division.workers;
    run_tasks(workers, workers, [&](int64_t part) {
      const int64_t begin = share(bytes, workers, part);
      std::memset(static_cast<char*>(out) + begin, 0, share(bytes, workers, part + 1) - begin);
    });
  }
  const PlannedValues planned(request, *division.plan, division.workers, division.panels, values);
  sweep(request, stencil, division, in, out,
        [&](Walk& walk, const Panel& panel, const Block& block) {
          const auto multiply = kernels.tiles[panel.lines - 1].multiply;
          walk.for_each_tile(panel, block, false,
                             [&](const Tile& tile, const char* columns, Ahead ahead) {
                               const bool is_first = &tile == &block.tiles.front();
                               planned.with(tile, [&](const void* own, bool in_place) {
                                 multiply(tile.entries, own, in_place, columns, walk.buffer(),
                                          is_first, ahead);
                               });
                             });
          walk.for_each_strip(
              panel, block, [&](const Strip& strip, const char* sums, int64_t channel) {
                const int64_t skipped = channel * stored_bytes(request.dtype);
                kernels.scatter(sums, bias ? static_cast<const char*>(bias) + skipped : nullptr,
                                strip);
              });
        });
}

void sample_convolution(const Request& request, const sl_convolution& convolution,
                        const void* output, const void* input, void* values) {
  const Stencil stencil(convolution, request.csr.rows, request.csr.cols, false);
  // Each slot needs sums of its own. Tasks that share one all unfold its panels, which is cheap
  // enough while each has many entries for a column.
  const int64_t columns = stencil.source.channels * stencil.taps.size();
  const int64_t ways = std::max<int64_t>(1, request.csr.nnz / (kEntriesForAColumn * columns));
  const int64_t slots = std::min(Dots::most_slots(request), divide_up(request.threads, ways));
  const Slots division(request, stencil, slots);
  const DtypeKernels& kernels = request.kernels();
  const Dots dots(request, *division.plan, division.abreast, division.panels, values);
  sweep(request, stencil, division, input, output,
        [&](Walk& walk, const Panel& panel, const Block& block) {
          const auto sample = kernels.tiles[panel.lines - 1].sample;
          walk.for_each_strip(panel, block, [&](const Strip& strip, char* rows, int64_t) {
            kernels.gather(strip, rows, strip.length);
          });
          walk.for_each_tile(panel, block, true,
                             [&](const Tile& tile, const char* columns, Ahead ahead) {
                               dots.with(walk.slot, tile, [&](char* own) {
                                 sample(tile.entries, walk.buffer(), columns, own, panel.index == 0,
                                        ahead);
                               });
                             });
        });
  dots.finish(division.workers);
}

}  // namespace sl
