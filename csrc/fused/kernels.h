// What the drivers ask of an instruction set.
//
// A panel is four vectors of positions, of which the last panel may use fewer. A line is 32 bits
// for each of those positions: one feature as a float, or four features as bytes.
#pragma once

#include "api.h"

namespace sl::fused {

constexpr int kPanelVectors = 4;
constexpr int kMaxPanelWidth = 64;

// Two rows of about the same length in a tile, which are multiplied together.
struct RowPair {
  uint16_t rows[2];    // within their block
  uint16_t counts[2];  // of entries, or for both rows of Quads; the longer row is first
  union {
    float sums[2];      // of the int8 weights
    int32_t starts[2];  // of the float values
  };
};

// Two blocks of four weights from each row of a pair, and the byte offsets of their lines.
struct Quads {
  int32_t weights[4];
  uint16_t offsets[4];
};

// A block of a matrix's rows times the lines of a tile.
struct Tile {
  const RowPair *pairs, *pairs_end;
  const Quads* quads;
  const uint16_t* offsets;  // of float entries: a pair's rows in turn, then the longer one's rest
  const float* values;
  const float* input;
  const float* coding;  // two lines: a byte stands for byte × scale + offset
  float* sums;
  bool is_first;
};

// Elements of a tensor, as features of up to a panel of positions.
struct Lanes {
  float* starts[kMaxPanelWidth];  // null where there is no position
  int64_t features, feature_stride;
};

struct Epilogue {
  const float *scales, *shifts;
  const float* other;  // may be null
  bool multiplies_other;
  const sl_activation* activation;
};

// The same features in successive panels.
struct Panels {
  const float* data;
  int64_t stride;
};

// One sample's channels, padded and split into a plane for each phase of the stride, so that a tap
// of the window reads runs of neighbours.
struct Planes {
  const sl_window* window;
  int64_t phases[2], size[2];
};

struct Spread {
  Panels input;
  int64_t first_position, size[2];
  int64_t channels;
  const float* factors;  // null for floats, which are padded with `padding`
  float low, high, padding;
  Planes planes;
  float* output;
  int64_t line_stride;
  float* coding;  // receives the scale and the offset, if not null
  float* scratch;
};

// A vector to copy from a tap's place in a plane to a line.
struct Copy {
  int64_t from, to;
};

struct Unfolding {
  const float* planes;
  int64_t line_stride;
  const int64_t* taps;  // their offsets in the planes
  int64_t tap_count;
  Copy copies[kMaxPanelWidth];
  int copy_count;
};

struct Mask {
  const float* data;  // at the first query and key
  int64_t query_stride, key_stride;
};

// One head for the queries of one sample that lie in lanes [first_lane, end_lane) of a panel.
struct Attention {
  const float* queries;
  float* output;
  int first_lane, end_lane;
  Panels keys, values;
  int64_t first_key, key_count, depth, value_depth;
  float scale;
  Mask masks[SL_MAX_MASKS];
  int mask_count;
  float* scratch;  // value_depth + 2 × kKeysAtOnce lines
};
constexpr int kKeysAtOnce = 128;

struct Kernels {
  int lanes;
  // How large the positive, and the negative, weights that meet in 16 bits may sum; 0 for any.
  int weight_limit;
  void (*load)(const Lanes& lanes, int vectors, float* output);
  void (*store)(const Lanes& lanes, int vectors, const float* input);
  void (*map)(const Epilogue& epilogue, const float* input, int64_t lines, int vectors,
              float* output);
  void (*normalize)(const float* input, int64_t lines, int vectors, bool centres, float epsilon,
                    float* output);
  // Two lines: the least and the greatest of zero and the features times their factors.
  void (*find_range)(const float* input, const float* factors, int64_t features, int vectors,
                     float* range);
  void (*round)(const float* input, const float* factors, int64_t features, int vectors,
                float* output, float* coding);
  void (*multiply_bytes)(const Tile& tile, int vectors);
  void (*multiply_floats)(const Tile& tile, int vectors);
  void (*spread)(const Spread& spread);
  // Line i of the output is tap (first + i) % taps of line (first + i) / taps. It may overwrite one
  // more line.
  void (*unfold)(const Unfolding& unfolding, int64_t first, int64_t count, float* output);
  void (*find_maximum)(const float* input, int64_t lines, int vectors, float* output);
  void (*attend)(const Attention& attention);
};

}  // namespace sl::fused
