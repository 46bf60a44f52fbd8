// The three products, on a plan.
#include "entries.h"
#include "lookahead.h"
#include "sweep.h"

namespace sl {
namespace {

// What a product reads beside the pattern, and in which order.
struct Reads {
  const Dense& operand;  // a tile at a time
  const void* values;    // likewise, or null if they are read beforehand
  const Dense& other;    // a block at a time
};

// Calls work(tile, ahead) for a block's tiles. Meanwhile memory fetches what the next tile reads,
// and a share of `later`, the slice of the other tensor that is needed once the block is done.
template <class Work>
void walk_tiles(const Request& request, const Sweep& sweep, const Panel& panel, const Block& block,
                const Reads& reads, const Slice& later, const Work& work) {
  Lookahead ahead(stored_bytes(request.dtype));
  const int64_t count = block.tiles.size();
  for (int64_t at = 0; at < count; ++at) {
    if (at + 1 < count) {
      const Tile& next = block.tiles[at + 1];
      if (reads.values) ahead.add(reads.values, sweep.plan(), next);
      if (sweep.packs_by_tile()) {
        ahead.add(reads.operand, panel.of(next.first_column, next.columns));
      }
    }
    ahead.add(reads.other, later, at, count);
    work(block.tiles[at], ahead.take());
  }
}

void prepare_result(const Request& request, const Dense& result, int64_t features, int64_t width) {
  const int64_t last = (features - 1) * result.feature_stride + (width - 1) * result.width_stride;
  if (last < features * width) prefer_huge_pages(result.data, last * stored_bytes(request.dtype));
}

// One pass must scatter the values' gradient, which the saved loads repay from a whole panel on.
bool fuses_gradients(const Request& request, int64_t width) {
  return request.kernels().tiles[0].multiply_and_sample && !has_bfloat16_kernels(request) &&
         width * request.sum_bytes() >= kMaxLines * kLineBytes;
}

}  // namespace

void spmm(const Request& given, bool transpose, int64_t width, const void* values,
          const void* bias, const Dense& in, const Dense& out) {
  const Csr& csr = given.csr;
  const Factor weights{{const_cast<void*>(values), 1, 0}, csr.nnz, 1};
  const Request request =
      with_fastest_kernels(given, weights, {in, transpose ? csr.rows : csr.cols, width});
  prepare_result(request, out, transpose ? csr.cols : csr.rows, width);
  const Sweep sweep(request, transpose, width, INT64_MAX);
  const DtypeKernels& kernels = request.kernels();
  const PlannedValues planned(request, sweep.plan(), sweep.workers(), sweep.panels(), values);
  const Reads reads{in, planned.still_unread(), out};
  sweep.run(in, [&](const Panel& panel, const Block& block, char* sums, const auto& packed) {
    const auto multiply = kernels.tiles[panel.lines - 1].multiply;
    const Slice rows = panel.of(block.first_row, block.rows);
    walk_tiles(request, sweep, panel, block, reads, rows, [&](const Tile& tile, Ahead ahead) {
      const bool is_first = &tile == &block.tiles.front();
      planned.with(tile, [&](const void* own, bool in_place) {
        multiply(tile.entries, own, in_place, packed(tile), sums, is_first, ahead);
      });
    });
    kernels.unpack(sums, rows, bias, out);
  });
}

void sddmm(const Request& given, int64_t width, const Dense& left, const Dense& right,
           void* values) {
  const Request request =
      with_fastest_kernels(given, {left, given.csr.rows, width}, {right, given.csr.cols, width});
  const Sweep sweep(request, false, width, Dots::most_slots(request));
  const DtypeKernels& kernels = request.kernels();
  const int64_t slots = sweep.slots();
  const Dots dots(request, sweep.plan(), slots, sweep.panels(), values);
  const Reads reads{right, nullptr, left};
  sweep.run(right, [&](const Panel& panel, const Block& block, char* rows, const auto& packed) {
    const auto sample = kernels.tiles[panel.lines - 1].sample;
    kernels.pack(left, panel.of(block.first_row, block.rows), rows);
    const bool is_last = &block == &sweep.plan().blocks.back();
    const Slice next = is_last ? panel.of(0, 0) : panel.of((&block)[1].first_row, (&block)[1].rows);
    walk_tiles(request, sweep, panel, block, reads, next, [&](const Tile& tile, Ahead ahead) {
      dots.with(panel.index % slots, tile, [&](char* own) {
        sample(tile.entries, rows, packed(tile), own, panel.index < slots, ahead);
      });
    });
  });
  dots.finish(sweep.workers());
}

void spmm_gradients(const Request& request, int64_t width, const void* values, const Dense& in,
                    const Dense& upstream, const Dense& in_gradient, void* value_gradient) {
  if (!fuses_gradients(request, width)) {
    sddmm(request, width, upstream, in, value_gradient);
    return spmm(request, true, width, values, nullptr, upstream, in_gradient);
  }
  prepare_result(request, in_gradient, request.csr.cols, width);
  const Sweep sweep(request, true, width, Dots::most_slots(request), 2);
  const DtypeKernels& kernels = request.kernels();
  const int64_t slots = sweep.slots();
  const PlannedValues planned(request, sweep.plan(), sweep.workers(), sweep.panels(), values);
  const Dots dots(request, sweep.plan(), slots, sweep.panels(), value_gradient);
  const Reads reads{upstream, planned.still_unread(), in_gradient};
  sweep.run(upstream, [&](const Panel& panel, const Block& block, char* sums, const auto& packed) {
    const auto both = kernels.tiles[panel.lines - 1].multiply_and_sample;
    const Slice rows = panel.of(block.first_row, block.rows);
    char* const left = sums + panel.bytes(block.rows);
    kernels.pack(in, rows, left);
    walk_tiles(request, sweep, panel, block, reads, rows, [&](const Tile& tile, Ahead ahead) {
      const bool is_first = &tile == &block.tiles.front();
      planned.with(tile, [&](const void* own_values, bool) {
        dots.with(panel.index % slots, tile, [&](char* own_dots) {
          both(tile.entries, own_values, packed(tile), left, sums, is_first, own_dots,
               panel.index < slots, ahead);
        });
      });
    });
    kernels.unpack(sums, rows, nullptr, in_gradient);
  });
  dots.finish(sweep.workers());
}

}  // namespace sl
