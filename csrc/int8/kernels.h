// What the driver asks of an instruction set. simd/ is compiled once for each.
//
// Only plain data belongs here: the linker keeps one copy of an inline function, and it might be
// the copy that needs AVX-512.
#pragma once

#include "api.h"

namespace sl::int8 {

// A strip is 16 rows of the matrix, and a group the columns whose inputs share a scale. A chunk is
// a strip's part of a group, and a segment is one row's.
constexpr int kStripRows = 16;
constexpr int kFixedGroup = 64;    // in the layouts that give every chunk the same size
constexpr int kMaskedGroup = 128;  // in those with a mask, where a segment's end costs more
constexpr int kOverread = 64;      // the bytes after the values that a kernel may load
constexpr int kMaxStrips = 32;     // in one call of a kernel

constexpr int kRearrangeCycles = 24;  // roughly, to put a segment in the dense layout

// A panel is the input rows that are quantised together: up to this many vectors of 32-bit lanes.
constexpr int kPanelVectors = 8;

// The sections of a packed matrix, which are known to lie inside it. Their contents are unchecked.
struct Matrix {
  sl_int8_layout layout;
  int group;
  int64_t rows, cols, groups, value_bytes;
  const char* factors;  // a float for each column of whole groups, or null
  const char* index;
  const char* sums;
  const char* starts;
  const char* values;
};

// Quantised inputs, as bytes in one of three orders:
//   rows     [group][row][column]
//   quads    [group][column / 4][row][column % 4]
//   columns  [group][column][row], with room for Kernels::group_columns in each group
struct Panel {
  char* bytes;
  float* scales;  // [group][row]
  int group;
  int64_t groups, group_bytes;
  int count;  // of rows
  int room;   // for rows; whole vectors, unless in the order `rows`
};

// Pieces of memory at equal distances.
struct Runs {
  const char* first;
  int64_t bytes, stride, count;
};

// The products of some strips with a panel, before the weights' scales.
struct Sums {
  float* data;
  int64_t stride;
  bool by_feature;   // [feature][row], or else [row][feature]
  Runs destination;  // where they will be stored, as a hint
};

// For the lanes in `lanes`, lane i is the element `offset + i * step` of a channel.
struct Piece {
  int64_t offset;
  uint32_t lanes;
};

// One vector of a convolution's output positions, where channels do not lie side by side.
struct Patches {
  const void* data;
  int64_t extent;  // the elements that may be read
  int64_t channels, channel_stride, cols;
  int step;             // 1 or 2
  const Piece* pieces;  // those of a place in the kernel are firsts[place] to firsts[place + 1]
  const int64_t* firsts;
  const char* factors;  // the matrix's
};

// Features [first, first + count) of the rows from `first_row` on. With a `plane` of 1 a row's
// features are contiguous. Otherwise the output is [row / plane][feature][row % plane].
struct Output {
  void* data;
  const float* scales;
  const void* bias;
  bool has_float_bias;
  int64_t features, plane;
  int64_t first_row, rows;
  int64_t first, count;
};

// False if the matrix turns out to be damaged.
using Multiply = bool (*)(const Matrix&, int64_t first_strip, int strips, const Panel&,
                          const Sums&);

struct FormatKernels {
  void (*quantize_row)(const void* from, const Matrix&, const Panel& rows, int row);
  void (*quantize_patches)(const Patches&, int64_t group, const Panel& quads, int vector);
  void (*finish)(const Sums&, const Output&);
};

struct Kernels {
  int lanes, group_columns;
  // Rough costs, to choose between kernels: of spreading out a segment's values, and of a vector's
  // dot products.
  int expand_cycles;
  double dot_cycles;
  FormatKernels formats[SL_DTYPE_COUNT];
  // Between the first `lanes` rows of `rows` and one vector of `quads`.
  void (*to_quads)(const Panel& rows, const Panel& quads, int vector);
  void (*to_rows)(const Panel& quads, int vector, const Panel& rows);
  void (*to_columns)(const Panel& quads);  // in place; `room` is a multiple of four vectors
  Multiply by_row[SL_LAYOUT_COUNT];        // takes `rows`
  Multiply by_feature[SL_LAYOUT_COUNT];    // takes `quads` for blocks and `columns` for a bitmask
};

}  // namespace sl::int8
