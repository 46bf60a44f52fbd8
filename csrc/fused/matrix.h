// A weight in the order in which the fused kernels read it.
#pragma once

#include <vector>

#include "kernels.h"

// Its columns are lines, with a line's taps side by side. Tiles of lines stay in L1, and within a
// tile each block of rows is sorted by length, so that the inner loop's exit is predictable.
struct sl_matrix {
  sl_matrix(const sl_matrix_source& source, const sl::fused::Kernels& kernels);

  // Where a block's part of a tile begins.
  struct Start {
    int64_t pair, entry;
  };
  const Start* start(int64_t tile, int64_t block) const { return &starts[tile * blocks + block]; }

  const sl::fused::Kernels& kernels;
  bool is_int8;
  int64_t rows, channels, taps;
  int64_t lines, tile_lines, tiles, block_rows, blocks;
  std::vector<float> factors;  // padded with zeros to whole quads
  std::vector<Start> starts;
  std::vector<sl::fused::RowPair> pairs;
  std::vector<sl::fused::Quads> quads;
  std::vector<uint16_t> offsets;
};
