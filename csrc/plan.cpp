#include "plan.h"

#include <cmath>
#include <numeric>

#include "machine.h"
#include "pairing.h"

namespace sl {
namespace {

constexpr int64_t kPanelBytes = kMaxLines * kLineBytes;
constexpr int64_t kWidestTile = 1 << 15;  // columns and lengths must fit 16 bits
constexpr int64_t kRowCost = 8;           // packing or unpacking a row, in entries

int64_t level2_rows() { return caches().level2_bytes / 4 / kPanelBytes; }

// Narrow tiles read the panel from L1, but load and store a row's sums once for each. So a tile
// grows into L2 until a row has enough entries in it, and beyond if even there it has hardly any.
int64_t tile_width(double density, int64_t span, int64_t column_bytes) {
  constexpr double kEnoughEntries = 12, kFewestEntries = 4;
  const double level1_columns = caches().level1_bytes * 3 / 4 / column_bytes;
  const double level2_columns = caches().level2_bytes / 2 / column_bytes;
  double width = kWidestTile;
  if (density * level2_columns >= kFewestEntries) {
    width = std::max(level1_columns, std::min(kEnoughEntries / density, level2_columns));
  }
  // Even tiles, in whole squares for the transposes.
  const int64_t even = divide_up(span, std::max<int64_t>(1, std::llround(span / width)));
  return std::min(divide_up(even, 16) * 16, kWidestTile);
}

// Cuts the rows into about `count` runs of equal work.
std::vector<Block> cut_blocks(const Csr& csr, int64_t count) {
  // Whole squares suit the transposes, but would make short blocks uneven.
  const int64_t step = csr.rows >= 128 * count ? 16 : csr.rows >= 32 * count ? 4 : 1;
  const int64_t tallest = std::min<int64_t>(2 * level2_rows(), 1 << 15);
  auto work_before = [&](int64_t row) { return csr.crow[row] + kRowCost * row; };
  std::vector<Block> blocks;
  for (int64_t first = 0, cut = 1; first < csr.rows;) {
    const int64_t goal = share(work_before(csr.rows), count, std::min(cut, count));
    int64_t end = first;
    do {
      end = std::min(end + step, csr.rows);
    } while (end < csr.rows && end - first < tallest &&
             work_before(end) + work_before(std::min(end + step, csr.rows)) < 2 * goal);
    if (end - first < tallest) ++cut;
    blocks.push_back({first, end - first, {}, {}});
    first = end;
  }
  return blocks;
}

struct Piece {
  Segment segment;
  int32_t tile;
};

// Stable counting sort by a key below `limit`.
template <class Key>
void sort_pieces(std::vector<Piece>& pieces, int64_t limit, const Key& key) {
  std::vector<int64_t> starts(limit + 1);
  for (const Piece& piece : pieces) ++starts[key(piece) + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<Piece> sorted(pieces.size());
  for (const Piece& piece : pieces) sorted[starts[key(piece)]++] = piece;
  pieces.swap(sorted);
}

// The columns that a block touches, and how wide its tiles are.
struct Tiling {
  int64_t first_column;
  int64_t end_column;
  int64_t width;
};

Tiling choose_tiling(const Csr& csr, const Block& block, const PlanStyle& style) {
  int64_t lowest = csr.cols, highest = 0;
  double gaps = 0, spans = 1;
  for (int64_t row = block.first_row; row < block.first_row + block.rows; ++row) {
    const int64_t start = csr.crow[row], end = csr.crow[row + 1];
    if (start == end) continue;
    lowest = std::min<int64_t>(lowest, csr.col[start]);
    highest = std::max<int64_t>(highest, csr.col[end - 1]);
    // Measured between a row's own entries, so that a band or a diagonal block counts as dense.
    gaps += end - start - 1;
    spans += csr.col[end - 1] - csr.col[start];
  }
  const int64_t first = std::min(lowest, highest) / 16 * 16;
  const int64_t end = std::min(csr.cols, (highest / 16 + 1) * 16);
  return {first, end, tile_width(gaps / spans, end - first, style.column_bytes)};
}

// A block's segments by tile, and within a tile longest first: the inner loop then runs equally
// often many times over, and the branch predictor learns its exit.
std::vector<Piece> cut_pieces(const Csr& csr, const Block& block, const Tiling& tiling) {
  std::vector<Piece> pieces;
  const uint32_t width = tiling.width;
  int64_t longest = 0;
  for (int64_t row = 0; row < block.rows; ++row) {
    int64_t at = csr.crow[block.first_row + row];
    const int64_t end = csr.crow[block.first_row + row + 1];
    for (int32_t tile = 0;; tile = uint32_t(csr.col[at] - tiling.first_column) / width) {
      const int64_t start = at, limit = tiling.first_column + (tile + 1) * tiling.width;
      while (at + 8 <= end && csr.col[at + 7] < limit) at += 8;
      while (at < end && csr.col[at] < limit) ++at;
      pieces.push_back({{uint16_t(row), uint16_t(at - start), uint32_t(start), 0}, tile});
      longest = std::max(longest, at - start);
      if (at == end) break;
    }
  }
  sort_pieces(pieces, longest + 1,
              [&](const Piece& piece) { return longest - piece.segment.length; });
  const int64_t tiles = divide_up(tiling.end_column - tiling.first_column, tiling.width);
  sort_pieces(pieces, tiles, [](const Piece& piece) { return piece.tile; });
  return pieces;
}

// Calls place(an entry of the segment, where it goes in plan order).
template <class Place>
void for_each_entry(const Segment& segment, const Place& place) {
  int k = 0, front = 0, back = segment.shared ? __builtin_popcount(segment.shared) : 0;
  for (const int moved = back ? std::min<int>(segment.length, kMostShared) : 0; k < moved; ++k) {
    const int is_shared = segment.shared >> k & 1;
    place(k, back + ((front - back) & -is_shared));
    front += is_shared;
    back += 1 - is_shared;
  }
  for (; k < segment.length; ++k) place(k, k);
}

void fill_tile(const Csr& csr, const uint32_t* sources, const Tile& tile, Plan& plan) {
  const uint16_t scale = tile.entries.scaled ? kLineBytes : 1;
  const int32_t first = tile.first_column;
  int64_t entry = tile.first_entry;
  for (int64_t index = 0; index < tile.entries.segment_count; ++index) {
    const Segment segment = tile.entries.segments[index];
    uint16_t* local = plan.columns.data() + entry;
    const int32_t* global = csr.col + segment.start;
    for_each_entry(segment, [&](int k, int to) { local[to] = (global[k] - first) * scale; });
    if (sources) {
      uint32_t* order = plan.order.data() + entry;
      for_each_entry(segment, [&](int k, int to) { order[to] = sources[segment.start + k]; });
    }
    entry += segment.length;
  }
}

// The entries of one column of a transpose lie side by side in the values.
std::vector<Run> find_sources(const Tile& tile, const Plan& plan) {
  constexpr int64_t kShortestRun = 16;
  const TileEntries& entries = tile.entries;
  if (entries.entry_count < kShortestRun * tile.columns) return {};
  std::vector<uint32_t> firsts(tile.columns, UINT32_MAX), ends(tile.columns, 0);
  const uint32_t* order = plan.order_of(tile);
  for (int64_t at = 0; at < entries.entry_count; ++at) {
    const int column = entries.scaled ? entries.columns[at] / kLineBytes : entries.columns[at];
    firsts[column] = std::min(firsts[column], order[at]);
    ends[column] = std::max(ends[column], order[at] + 1);
  }
  std::vector<Run> runs;
  for (int64_t column = 0; column < tile.columns; ++column) {
    if (ends[column] == 0) continue;
    const bool goes_on = !runs.empty() && runs.back().offset + runs.back().count == firsts[column];
    if (!goes_on) runs.push_back({firsts[column], 0});
    runs.back().count = ends[column] - runs.back().offset;
  }
  runs.shrink_to_fit();
  return runs;
}

void fill_block(const Csr& csr, const uint32_t* sources, const PlanStyle& style, Block& block,
                Plan& plan) {
  const Tiling tiling = choose_tiling(csr, block, style);
  const bool scaled = tiling.width * kLineBytes <= 1 << 16;
  const std::vector<Piece> pieces = cut_pieces(csr, block, tiling);
  block.segments = Buffer<Segment>(pieces.size() + kSegmentsAhead);
  std::fill_n(&block.segments[pieces.size()], kSegmentsAhead, Segment{});
  int64_t entry = csr.crow[block.first_row];
  for (size_t begin = 0, end = 0; begin < pieces.size(); begin = end) {
    const int64_t first = tiling.first_column + pieces[begin].tile * tiling.width;
    Tile tile{first, std::min(tiling.width, tiling.end_column - first), entry, {}, {}};
    for (; end < pieces.size() && pieces[end].tile == pieces[begin].tile; ++end) {
      block.segments[end] = pieces[end].segment;
      entry += pieces[end].segment.length;
    }
    tile.entries = {&block.segments[begin], int64_t(end - begin),
                    plan.columns.data() + tile.first_entry, entry - tile.first_entry, scaled};
    pair_segments(csr, tile, style.sharing, &block.segments[begin]);
    fill_tile(csr, sources, tile, plan);
    if (sources) tile.sources = find_sources(tile, plan);
    block.tiles.push_back(std::move(tile));
  }
}

Plan plan_rows(const Csr& csr, const uint32_t* sources, const PlanStyle& style, int64_t blocks,
               int threads) {
  Plan plan{csr.rows, csr.cols, csr.nnz, 0, 0, 0, cut_blocks(csr, blocks), {}, {}};
  plan.columns = Buffer<uint16_t>(csr.nnz);
  if (sources) plan.order = Buffer<uint32_t>(csr.nnz);
  run_tasks(workers_for(5.0 * csr.nnz, threads), plan.blocks.size(),
            [&](int64_t index) { fill_block(csr, sources, style, plan.blocks[index], plan); });
  for (const Block& block : plan.blocks) {
    plan.tallest_block = std::max(plan.tallest_block, block.rows);
    for (const Tile& tile : block.tiles) {
      plan.widest_tile = std::max(plan.widest_tile, tile.columns);
      plan.tiled_columns += tile.columns;
    }
  }
  return plan;
}

// `row_of` gives the transpose's row for a column of `csr`, and `column_of` its column for an
// entry. The columns that share a row lie within one run of `step`.
template <class RowOf, class ColumnOf>
Plan plan_turned(const Csr& csr, int64_t rows, int64_t cols, int64_t step, const RowOf& row_of,
                 const ColumnOf& column_of, const PlanStyle& style, int64_t blocks, int threads) {
  std::vector<int32_t> starts(rows + 1);
  for (int64_t at = 0; at < csr.nnz; ++at) ++starts[row_of(csr.col[at]) + int64_t{1}];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<int32_t> next(starts);
  const Buffer<int32_t> columns(csr.nnz);
  const Buffer<uint32_t> sources(csr.nnz);
  // A task writes to a few hundred rows at a time, whose ends stay in L1.
  const int64_t bands = std::clamp<int64_t>(csr.nnz / csr.rows / 32, 1, divide_up(rows, 128));
  run_tasks(workers_for(5.0 * csr.nnz, threads), bands, [&](int64_t band) {
    const int64_t first = share(csr.cols / step, bands, band) * step;
    const int64_t limit = share(csr.cols / step, bands, band + 1) * step;
    for (int64_t row = 0; row < csr.rows; ++row) {
      const int32_t* const end = csr.col + csr.crow[row + 1];
      const int32_t* column = std::lower_bound(csr.col + csr.crow[row], end, first);
      for (; column < end && *column < limit; ++column) {
        const int32_t slot = next[row_of(*column)]++;
        columns[slot] = static_cast<int32_t>(column_of(row, *column));
        sources[slot] = static_cast<uint32_t>(column - csr.col);
      }
    }
  });
  const Csr transpose{starts.data(), columns.data(), rows, cols, csr.nnz};
  return plan_rows(transpose, sources.data(), style, blocks, threads);
}

Plan plan_transpose(const Csr& csr, const Arrangement& arrangement, int64_t rows,
                    const PlanStyle& style, int64_t blocks, int threads) {
  const auto& places = arrangement.places;
  if (places.empty()) {
    return plan_turned(
        csr, rows, csr.rows, 1, [](int32_t column) { return column; },
        [](int64_t row, int32_t) { return row; }, style, blocks, threads);
  }
  const uint32_t count = places.size(), channels = csr.cols / count;
  int64_t taps = 0;
  for (const auto& [phase, tap] : places) taps = std::max<int64_t>(taps, tap + 1);
  return plan_turned(
      csr, rows, csr.rows * taps, count,
      [&](uint32_t column) { return places[column % count].first * channels + column / count; },
      [&](int64_t row, uint32_t column) { return row * taps + places[column % count].second; },
      style, blocks, threads);
}

}  // namespace

int64_t Plan::bytes() const {
  int64_t total = columns.size() * sizeof(uint16_t) + order.size() * sizeof(uint32_t);
  for (const Block& block : blocks) {
    total += sizeof block + block.tiles.capacity() * sizeof(Tile);
    total += block.segments.size() * sizeof(Segment);
    for (const Tile& tile : block.tiles) total += tile.sources.size() * sizeof(Run);
  }
  return total;
}

int64_t block_count(int64_t rows, int64_t ways) {
  return std::min(rows, divide_up(divide_up(rows, level2_rows()), ways) * ways);
}

int64_t Arrangement::rows(const Csr& csr) const {
  if (!transpose) return csr.rows;
  if (places.empty()) return csr.cols * groups;
  const int64_t phases = std::max_element(places.begin(), places.end())->first + 1;
  return csr.cols * groups / places.size() * phases;
}

Plan make_plan(const Csr& given, const Arrangement& arrangement, const PlanStyle& style,
               int64_t blocks, int threads) {
  Csr csr = given;
  Buffer<int32_t> col;
  if (arrangement.groups > 1) {
    col = Buffer<int32_t>(csr.nnz);
    for (int64_t row = 0; row < csr.rows; ++row) {
      const int64_t first = row / (csr.rows / arrangement.groups) * csr.cols;
      for (int64_t at = csr.crow[row]; at < csr.crow[row + 1]; ++at) col[at] = csr.col[at] + first;
    }
    csr = {csr.crow, col.data(), csr.rows, csr.cols * arrangement.groups, csr.nnz};
  }
  if (!arrangement.transpose) return plan_rows(csr, nullptr, style, blocks, threads);
  return plan_transpose(csr, arrangement, arrangement.rows(given), style, blocks, threads);
}

}  // namespace sl
