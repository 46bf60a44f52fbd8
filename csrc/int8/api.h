// The C ABI of the integer kernels. sparselayers/ops/backends/native/int8.py declares the same, and
// sparselayers/ops/backends/packed.py describes and writes the packed matrix.
#pragma once

#include "../api.h"

enum sl_int8_layout { SL_DENSE, SL_8_OF_16, SL_4_OF_16, SL_BLOCKS, SL_BITMASK, SL_LAYOUT_COUNT };

// "SLINT8", a zero and the version of the layouts. Version 2 has a factor for each input.
constexpr int64_t SL_INT8_TAG = 0x0100'3854'4e49'4c53;
constexpr int64_t SL_INT8_TAG_WITH_FACTORS = 0x0200'3854'4e49'4c53;

// The first bytes of a packed matrix.
struct sl_int8_header {
  int64_t tag, layout, rows, cols, value_bytes;
  int64_t unread[3];
};

// out = (in × factors) × Wᵀ × scales + bias.
struct sl_int8_product {
  int64_t threads;
  int64_t dtype, bias_dtype;  // any but SL_FLOAT64; the bias has the input's dtype or SL_FLOAT32
  int64_t rows, cols;         // of W, which its header must confirm
  int64_t width;              // the rows of `in`; unused by a convolution
  int64_t packed_bytes;
  const void* packed;
  const float* scales;
  const void* bias;  // may be null
  const void* in;
  void* out;
  // Null if `in` and `out` are contiguous matrices. Otherwise W's columns are in channels-last
  // order, and the output is contiguous or channels-last.
  const sl_convolution* convolution;
};

// Fails with SL_BAD_INDICES if the packed bytes contradict themselves or the product's sizes.
SL_API int32_t sl_int8_multiply(const sl_int8_product* product);
