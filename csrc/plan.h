// A pattern rearranged for the kernels: blocks of rows, each cut into tiles of columns.
//
// A block's sums stay in L2 while each tile's part of the panel stays in L1.
#pragma once

#include <tuple>
#include <vector>

#include "kernels.h"
#include "workers.h"

namespace sl {

struct Tile {
  int64_t first_column;
  int64_t columns;
  int64_t first_entry;  // in plan order
  TileEntries entries;
  std::vector<Run> sources;  // for a transpose: runs of the values that hold them, if long enough
};

// The first tile has a segment for every row, if only an empty one, so that it can set the sums.
struct Block {
  int64_t first_row;
  int64_t rows;
  std::vector<Tile> tiles;
  Buffer<Segment> segments;
};

struct Plan {
  int64_t rows;
  int64_t cols;
  int64_t nnz;
  int64_t tallest_block;
  int64_t widest_tile;
  int64_t tiled_columns;  // the widths of all tiles together
  std::vector<Block> blocks;
  Buffer<uint16_t> columns;
  Buffer<uint32_t> order;  // for a transpose: where in the values each entry lies

  int64_t bytes() const;
  const uint32_t* order_of(const Tile& tile) const {
    return order.data() ? order.data() + tile.first_entry : nullptr;
  }
};

// The matrix that is planned, made of a pattern's entries.
struct Arrangement {
  bool transpose;
  // Each of so many even runs of rows gets the columns anew.
  int64_t groups;
  // For the transpose of a convolution: the phase and tap that each place in the kernel turns into.
  std::vector<std::pair<int32_t, int32_t>> places;

  int64_t rows(const Csr& csr) const;
  bool operator<(const Arrangement& other) const {
    return std::tie(transpose, groups, places) <
           std::tie(other.transpose, other.groups, other.places);
  }
};

// Which entries of two rows share their loads. With kAnyColumns, a segment's entries are reordered.
enum class Sharing { kNone, kEqualRows, kAnyColumns };

// What the loops that will run a plan ask of it.
struct PlanStyle {
  int64_t column_bytes;  // in the widest panel
  Sharing sharing;

  bool operator<(const PlanStyle& other) const {
    return std::tie(column_bytes, sharing) < std::tie(other.column_bytes, other.sharing);
  }
};

// How many blocks to cut `rows` into so that they can be shared out `ways` ways.
int64_t block_count(int64_t rows, int64_t ways);

// `csr` must be valid, and safe from writes meanwhile.
Plan make_plan(const Csr& csr, const Arrangement& arrangement, const PlanStyle& style,
               int64_t blocks, int threads);

}  // namespace sl
