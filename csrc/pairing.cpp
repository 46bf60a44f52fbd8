#include "pairing.h"

namespace sl {
namespace {

constexpr int64_t kCandidates = 32;       // more would save hardly any loads
constexpr int64_t kWidestSearched = 256;  // in wider tiles, rows meet too rarely

// A bit for each column, modulo 128.
struct Sketch {
  uint64_t words[2];
};

// Not every x86-64 has an instruction for this.
int count_bits(uint64_t a, uint64_t b) {
  const auto in_nibbles = [](uint64_t bits) {
    bits -= bits >> 1 & 0x5555555555555555;
    return (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333);
  };
  const uint64_t both = in_nibbles(a) + in_nibbles(b), low = 0x0f0f0f0f0f0f0f0f;
  return ((both & low) + (both >> 4 & low)) * 0x0101010101010101 >> 56;
}

int64_t sharable(const Segment& segment) { return std::min<int64_t>(segment.length, kMostShared); }

// Gives each segment at an even place the best partner among the next few of its length.
void choose_partners(const Csr& csr, int64_t count, Segment* segments) {
  std::vector<Sketch> sketches(count);
  for (int64_t at = 0; at < count; ++at) {
    uint64_t low = 0, high = 0;
    for (int64_t k = 0; k < sharable(segments[at]); ++k) {
      const uint32_t column = csr.col[segments[at].start + k];
      const uint64_t is_high = column >> 6 & 1;
      low |= (is_high ^ 1) << column % 64;
      high |= is_high << column % 64;
    }
    sketches[at] = {{low, high}};
  }
  for (int64_t at = 0; at + 1 < count && segments[at + 1].length > 0; at += 2) {
    const Sketch own = sketches[at];
    const int64_t next = at + 1, end = std::min(count, next + kCandidates);
    int64_t best = 0;  // the overlap, then the nearness
    for (int64_t other = next; other < end; ++other) {
      if (segments[other].length != segments[next].length) break;
      const uint64_t* words = sketches[other].words;
      const int64_t overlap = count_bits(own.words[0] & words[0], own.words[1] & words[1]);
      best = std::max(best, overlap * kCandidates + (end - 1 - other));
    }
    const int64_t partner = end - 1 - best % kCandidates;
    std::swap(segments[next], segments[partner]);
    std::swap(sketches[next], sketches[partner]);
  }
}

// The entries of `segment` whose columns `other` has too. `seen` is all zeros, before and after.
uint32_t common_entries(const Csr& csr, const Tile& tile, const Segment& segment,
                        const Segment& other, std::vector<uint8_t>& seen) {
  const int32_t *own = csr.col + segment.start, *others = csr.col + other.start;
  const int64_t first = tile.first_column, own_count = sharable(segment), count = sharable(other);
  uint8_t* const marks = seen.data();
  uint32_t common = 0;
  for (int64_t k = 0; k < count; ++k) marks[others[k] - first] = 1;
  for (int64_t k = 0; k < own_count; ++k) common |= uint32_t{marks[own[k] - first]} << k;
  for (int64_t k = 0; k < count; ++k) marks[others[k] - first] = 0;
  return common;
}

// Equal pairs follow each other, so that the branch predictor learns their loops.
void sort_pairs(int64_t pairs, Segment* segments) {
  std::vector<uint64_t> keys(pairs);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const Segment* both = segments + 2 * pair;
    const uint64_t shortness = 2 * UINT16_MAX - both[0].length - both[1].length;
    keys[pair] = shortness << 40 | uint64_t(count_bits(both->shared, 0)) << 32 | pair;
  }
  std::sort(keys.begin(), keys.end());
  const std::vector<Segment> before(segments, segments + 2 * pairs);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    std::copy_n(&before[2 * size_t{uint32_t(keys[pair])}], 2, segments + 2 * pair);
  }
}

}  // namespace

void pair_segments(const Csr& csr, const Tile& tile, Sharing sharing, Segment* segments) {
  if (sharing == Sharing::kNone) return;
  const int64_t count = tile.entries.segment_count;
  if (sharing == Sharing::kEqualRows || tile.columns > kWidestSearched) {
    for (Segment* pair = segments; pair + 1 < segments + count; pair += 2) {
      const int32_t *first = csr.col + pair[0].start, *second = csr.col + pair[1].start;
      if (std::equal(first, first + pair[0].length, second, second + pair[1].length)) {
        pair[0].shared = pair[1].shared = (uint64_t{1} << sharable(*pair)) - 1;
      }
    }
    return;
  }
  choose_partners(csr, count, segments);
  std::vector<uint8_t> seen(tile.columns);
  for (Segment* pair = segments; pair + 1 < segments + count; pair += 2) {
    pair[0].shared = common_entries(csr, tile, pair[0], pair[1], seen);
    pair[1].shared = common_entries(csr, tile, pair[1], pair[0], seen);
  }
  sort_pairs(count / 2, segments);
}

}  // namespace sl
