#include "matrix.h"

#include <cstring>

#include "../pattern.h"
#include "../workers.h"

using namespace sl;
using namespace sl::fused;

namespace {

// A tile also shares one scale, so it is kept short where a narrow panel would allow more.
constexpr int64_t kTileBytes = 24 << 10, kMaxTileLines = 192;
constexpr int64_t kSparePairs = 8;  // which the kernels may look ahead at

struct Entry {
  int8_t weights[4];
  uint16_t offset;
  // For each half, the sum of its positive and that of its negative weights, in 16 bits each.
  uint64_t sizes;
};

// A row's part of a tile.
struct Segment {
  int64_t row = 0, start = 0, weight_sum = 0;
  std::vector<Entry> entries;
};

Entry measured(Entry entry) {
  entry.sizes = 0;
  for (int i = 0; i < 4; ++i) {
    const int weight = entry.weights[i];
    entry.sizes += uint64_t(std::abs(weight)) << (i / 2 * 32 + (weight < 0) * 16);
  }
  return entry;
}

bool is_within(uint64_t sizes, int limit) {
  constexpr uint64_t kEach = 0x0001'0001'0001'0001;
  return !((sizes + (0x7fff - limit) * kEach) & 0x8000 * kEach);
}

int largest_size(uint64_t sizes) {
  return std::max(
      {uint16_t(sizes), uint16_t(sizes >> 16), uint16_t(sizes >> 32), uint16_t(sizes >> 48)});
}

// Orders the entries in twos whose sizes are together within the limit. One that is too large
// alone is halved, and one with no partner gets zeros.
void pair_within(int limit, std::vector<Entry>& entries) {
  static thread_local std::vector<Entry> sorted;
  static thread_local std::vector<uint32_t> keys;
  for (size_t at = 0, count = entries.size(); at < count; ++at) {
    Entry whole = entries[at] = measured(entries[at]), half = whole;
    if (is_within(whole.sizes, limit)) continue;
    for (int i = 0; i < 4; ++i) whole.weights[i] -= half.weights[i] /= 2;
    entries[at] = measured(whole);
    entries.push_back(measured(half));
  }
  keys.clear(), sorted.clear();
  for (const Entry& entry : entries) keys.push_back(largest_size(entry.sizes) << 16 | keys.size());
  std::sort(keys.begin(), keys.end());
  for (const uint32_t key : keys) sorted.push_back(entries[key & 0xffff]);
  entries.clear();
  while (!sorted.empty()) {  // the largest left takes the largest that fits
    const Entry first = sorted.back();
    sorted.pop_back();
    const auto partner = std::find_if(sorted.rbegin(), sorted.rend(), [&](const Entry& other) {
      return is_within(first.sizes + other.sizes, limit);
    });
    entries.push_back(first);
    entries.push_back(partner == sorted.rend() ? Entry{} : *partner);
    if (partner != sorted.rend()) sorted.erase(std::next(partner).base());
  }
}

class Arranger {
 public:
  Arranger(const sl_matrix_source& source, sl_matrix& matrix)
      : source_(source), m_(matrix), line_bytes_(m_.kernels.lanes * kPanelVectors * 4) {}

  void add(int64_t tile, int64_t block) {
    const int64_t first = tile * m_.tile_lines, end = std::min(first + m_.tile_lines, m_.lines);
    const int64_t rows = std::min(m_.block_rows, m_.rows - block * m_.block_rows);
    segments_.resize(rows + rows % 2);  // an odd row's partner is empty, and has a spare line
    for (int64_t at = 0; at < int64_t(segments_.size()); ++at) {
      Segment& segment = segments_[at];
      segment.row = at, segment.start = segment.weight_sum = 0;
      segment.entries.clear();
      if (at == rows) break;
      const int64_t row = block * m_.block_rows + at;
      m_.is_int8 ? read_blocks(row, first, end, segment) : read_entries(row, first, end, segment);
    }
    std::stable_sort(segments_.begin(), segments_.end(), [](const Segment& a, const Segment& b) {
      return a.entries.size() > b.entries.size();
    });
    for (size_t at = 0; at < segments_.size(); at += 2) add_pair(&segments_[at]);
  }

 private:
  void read_blocks(int64_t row, int64_t first, int64_t end, Segment& segment) const {
    int64_t channel = first / m_.taps * 4, tap = first % m_.taps;
    for (int64_t line = first; line < end; ++line) {
      Entry entry{{}, uint16_t((line - first) * line_bytes_), 0};
      const int8_t* from = source_.weights + (row * m_.taps + tap) * m_.channels + channel;
      if (channel + 4 <= m_.channels) {
        std::memcpy(entry.weights, from, 4);
      } else {
        std::copy(from, from + (m_.channels - channel), entry.weights);
      }
      if (++tap == m_.taps) tap = 0, channel += 4;
      const int8_t* w = entry.weights;
      if (!(w[0] | w[1] | w[2] | w[3])) continue;
      segment.weight_sum += w[0] + w[1] + w[2] + w[3];
      segment.entries.push_back(entry);
    }
    if (m_.kernels.weight_limit) pair_within(m_.kernels.weight_limit, segment.entries);
  }

  void read_entries(int64_t row, int64_t first, int64_t end, Segment& segment) const {
    const int32_t* const row_end = source_.col + source_.crow[row + 1];
    const int32_t* at = std::lower_bound(source_.col + source_.crow[row], row_end, first);
    segment.start = at - source_.col;
    for (; at != row_end && *at < end; ++at) {
      segment.entries.push_back({{}, uint16_t((*at - first) * line_bytes_), 0});
    }
  }

  void add_pair(Segment* two) {
    RowPair& pair = m_.pairs.emplace_back();
    const size_t longer = two[0].entries.size(), steps = divide_up(longer, 2);
    for (int r = 0; r < 2; ++r) {
      pair.rows[r] = two[r].row;
      pair.counts[r] = m_.is_int8 ? steps : two[r].entries.size();
      if (!m_.is_int8) pair.starts[r] = two[r].start;
      if (m_.is_int8) pair.sums[r] = two[r].weight_sum, two[r].entries.resize(2 * steps);
    }
    for (size_t step = 0; m_.is_int8 && step < steps; ++step) {
      Quads& quads = m_.quads.emplace_back();
      for (int i = 0; i < 4; ++i) {
        const Entry& entry = two[i / 2].entries[2 * step + i % 2];
        std::memcpy(&quads.weights[i], entry.weights, 4);
        quads.offsets[i] = entry.offset;
      }
    }
    for (size_t at = 0; !m_.is_int8 && at < longer; ++at) {
      m_.offsets.push_back(two[0].entries[at].offset);
      if (at < pair.counts[1]) m_.offsets.push_back(two[1].entries[at].offset);
    }
  }

  const sl_matrix_source& source_;
  sl_matrix& m_;
  int64_t line_bytes_;
  std::vector<Segment> segments_;
};

}  // namespace

sl_matrix::sl_matrix(const sl_matrix_source& source, const fused::Kernels& kernels)
    : kernels(kernels),
      is_int8(source.weights),
      rows(source.rows),
      channels(source.channels),
      taps(source.taps) {
  require(is_size(rows) && is_size(channels) && is_size(taps) && is_size(channels * taps));
  if (is_int8) {
    factors.assign(divide_up(channels, 4) * 4, 0);
    for (int64_t at = 0; at < channels; ++at) factors[at] = source.factors ? source.factors[at] : 1;
  } else {
    require(source.crow && is_size(source.nnz, 0) && (source.col || !source.nnz));
    require_valid({source.crow, source.col, rows, channels * taps, source.nnz});
  }
  lines = (is_int8 ? divide_up(channels, 4) : channels) * taps;
  const int64_t most = std::min(kMaxTileLines, kTileBytes / (kernels.lanes * kPanelVectors * 4));
  tile_lines = divide_up(lines, divide_up(lines, most));
  tiles = divide_up(lines, tile_lines);
  block_rows = rows < 768 ? 64 : 128;  // threads that share a panel divide its blocks
  blocks = divide_up(rows, block_rows);
  Arranger arranger(source, *this);
  for (int64_t at = 0; at <= tiles * blocks; ++at) {
    starts.push_back({int64_t(pairs.size()), int64_t(is_int8 ? quads.size() : offsets.size())});
    if (at < tiles * blocks) arranger.add(at / blocks, at % blocks);
  }
  pairs.resize(pairs.size() + kSparePairs);
  pairs.shrink_to_fit(), quads.shrink_to_fit(), offsets.shrink_to_fit();
}
