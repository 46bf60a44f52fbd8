// What the threaded drivers ask of an instruction set. simd/ is compiled once for each.
//
// Only plain data belongs here: the linker keeps one copy of an inline function, and it might be
// the copy that needs AVX-512.
#pragma once

#include <stdint.h>

#include "api.h"

namespace sl {

// A panel is a slice of the width, packed so that each feature's part is 1 to 4 cache lines of
// float (double for SL_FLOAT64). One stored entry then costs one FMA per vector of the panel.
constexpr int kLineBytes = 64;
constexpr int kMaxLines = 4;

using Dense = sl_dense;

// The features [first_feature, +features) and the width [first, +count), padded to `lines`.
struct Slice {
  int64_t first_feature;
  int64_t features;
  int64_t first;
  int count;
  int lines;
};

// Positions that follow each other at a strip's stride, from `offset` on.
struct Run {
  int64_t offset;
  int64_t count;
};
constexpr int64_t kNowhere = -1;  // such a run reads as zeros, and is not written

// Some channels of a batch of images, at `length` positions: whole lines, which the runs cover.
struct Strip {
  void* data;
  int64_t channels;
  int64_t channel_stride;
  bool along_channels;  // channels last
  const Run* runs;
  int64_t run_count;
  int64_t stride;
  int64_t length;
};

// Channel c of a tap begins at rows[start + c × pitch].
struct Place {
  int64_t start;
  int64_t pitch;
};

// A convolution's staged input. Column (c, tap) is zero where the tap's `lanes` have no bit.
struct Taps {
  const void* rows;
  const Place* places;
  const uint64_t* lanes;
  int64_t count;
};

// One row's entries within one tile. Segments 2i and 2i + 1 of a tile are a pair.
struct Segment {
  uint16_t row;  // within the block
  uint16_t length;
  uint32_t start;  // in row-major order
  // A bit for each entry whose column the other of the pair has too. In plan order they come first.
  uint32_t shared;
};
constexpr int kMostShared = 32;
constexpr int kSegmentsAhead = 12;  // so many more follow a tile's last one, for prefetching

// A tile's segments, longest first, and their tile-local columns in that same "plan order".
struct TileEntries {
  const Segment* segments;
  int64_t segment_count;
  const uint16_t* columns;
  int64_t entry_count;
  bool scaled;  // columns are stored times kLineBytes, which saves the inner loop an instruction
};

struct Csr {
  const int32_t* crow;
  const int32_t* col;
  int64_t rows;
  int64_t cols;
  int64_t nnz;
};

// Addresses that will be needed next. A tile's loop prefetches them at an even pace, so that
// memory works while the arithmetic does.
constexpr int64_t kAheadBytes = kMaxLines * kLineBytes;  // from each, wherever in a line it is
struct Ahead {
  const char* const* addresses;
  int64_t count;
};

// Tiles in the type of the sums, for one panel size.
struct TileKernels {
  // sums[row] = or += Σ value × panel[column]. `values` are the tile's in plan order, or if
  // `in_place` the whole matrix's in row-major order.
  void (*multiply)(const TileEntries& tile, const void* values, bool in_place, const void* panel,
                   void* sums, bool overwrite, const Ahead& ahead);
  // dots[entry] = or += left[row] · right[column], in plan order.
  void (*sample)(const TileEntries& tile, const void* left, const void* right, void* dots,
                 bool overwrite, const Ahead& ahead);
  // Both at once, with `panel` as the right operand, or null if that is no faster.
  void (*multiply_and_sample)(const TileEntries& tile, const void* values, const void* panel,
                              const void* left, void* sums, bool overwrite_sums, void* dots,
                              bool overwrite_dots, const Ahead& ahead);
  // The panel of the columns [first, +count).
  void (*spread)(const Taps& taps, int64_t first, int64_t count, void* panel);
};

// Everything that touches a tensor's own dtype.
struct DtypeKernels {
  int term_bytes;     // of an element of a packed panel, and of a value in plan order
  bool shares_loads;  // whether they take segments with shared entries
  void (*pack)(const Dense& from, const Slice& slice, void* panel);
  void (*unpack)(const void* panel, const Slice& slice, const void* bias, const Dense& to);
  // Between a strip and a row for each channel. `scatter` may read a line past the last row.
  void (*gather)(const Strip& from, void* rows, int64_t pitch);
  void (*scatter)(const void* rows, const void* bias, const Strip& to);
  // Values into plan order: by segments, or by `order` if that is not null.
  void (*order_values)(const TileEntries& tile, const uint32_t* order, const void* values,
                       int64_t nnz, void* ordered);
  // Add `parts` arrays of dots into the first, then store them where `order_values` reads.
  void (*store_dots)(const TileEntries& tile, const uint32_t* order, void* dots, int parts,
                     int64_t part_stride, void* values);
  // `count` strided elements into the type of the sums.
  void (*widen)(const void* from, int64_t stride, int64_t count, void* to);
  // Rows [begin, end) of W × vector. The indices are untrusted: `vector` has mask + 1 elements.
  void (*matvec)(const Csr& csr, int64_t begin, int64_t end, const void* values, const void* vector,
                 uint32_t mask, const void* bias, void* out, int64_t stride);
  int64_t (*count_nonzeros)(const void* row, int64_t count);
  void (*copy_nonzeros)(const void* row, int64_t count, int64_t room, int32_t* col, void* values);
  TileKernels tiles[kMaxLines];
};

struct Kernels {
  int panel_lines;  // the widest panel
  // Σ indices[i] × (2i + 1) over [begin, end), so that any split adds up to the same.
  uint32_t (*fingerprint)(const int32_t* indices, int64_t begin, int64_t end);
  DtypeKernels dtypes[SL_DTYPE_COUNT];
  // The linear products on bfloat16 instructions, which the processor may still lack; or null.
  const DtypeKernels* bfloat16_dots;
  // The lowest biased exponent among the non-zeros of some runs of `count` bfloat16.
  int (*lowest_exponent)(const void* data, int64_t runs, int64_t stride, int64_t count);
};

}  // namespace sl
