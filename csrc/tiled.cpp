// The three products, on a plan.
#include "entries.h"
#include "lookahead.h"
#include "sweep.h"

namespace sl {
namespace {

// Calls work(tile, ahead) for a block's tiles. Meanwhile memory fetches the operand's next tile,
// and a share of `later`, a slice of `other` that is needed once the block is done.
template <class Work>
void walk_tiles(const Request& request, const Sweep& sweep, const Panel& panel, const Block& block,
                const Dense& operand, const Dense& other, const Slice& later, const Work& work) {
  Lookahead ahead(stored_bytes(request.dtype));
  const int64_t count = block.tiles.size();
  for (int64_t at = 0; at < count; ++at) {
    if (sweep.packs_by_tile() && at + 1 < count) {
      const Tile& next = block.tiles[at + 1];
      ahead.add(operand, panel.of(next.first_column, next.columns));
    }
    ahead.add(other, later, at, count);
    work(block.tiles[at], ahead.take());
  }
}

}  // namespace

void spmm(const Request& request, bool transpose, int64_t width, const void* values,
          const void* bias, const Dense& in, const Dense& out) {
  const Sweep sweep(request, transpose, width, INT64_MAX);
  const DtypeKernels& kernels = request.kernels();
  const PlannedValues planned(request, sweep.plan(), sweep.workers(), sweep.panels(), values);
  sweep.run(in, [&](const Panel& panel, const Block& block, char* sums, const auto& packed) {
    const auto multiply = kernels.tiles[panel.lines - 1].multiply;
    const Slice rows = panel.of(block.first_row, block.rows);
    walk_tiles(request, sweep, panel, block, in, out, rows, [&](const Tile& tile, Ahead ahead) {
      const bool is_first = &tile == &block.tiles.front();
      multiply(tile.entries, planned.of(tile), planned.in_place(), packed(tile), sums, is_first,
               ahead);
    });
    kernels.unpack(sums, rows, bias, out);
  });
}

void sddmm(const Request& request, int64_t width, const Dense& left, const Dense& right,
           void* values) {
  const Sweep sweep(request, false, width, Dots::most_slots(request));
  const DtypeKernels& kernels = request.kernels();
  const int64_t slots = sweep.slots();
  const Dots dots(request, slots);
  sweep.run(right, [&](const Panel& panel, const Block& block, char* rows, const auto& packed) {
    const auto sample = kernels.tiles[panel.lines - 1].sample;
    kernels.pack(left, panel.of(block.first_row, block.rows), rows);
    const bool is_last = &block == &sweep.plan().blocks.back();
    const Slice next = is_last ? panel.of(0, 0) : panel.of((&block)[1].first_row, (&block)[1].rows);
    walk_tiles(request, sweep, panel, block, right, left, next, [&](const Tile& tile, Ahead ahead) {
      char* own = dots.of(panel.index % slots, tile);
      sample(tile.entries, rows, packed(tile), own, panel.index < slots, ahead);
    });
  });
  dots.store(sweep.plan(), sweep.workers(), values);
}

}  // namespace sl
