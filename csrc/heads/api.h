// The C ABI for heads that share one pattern. These kernels read dense rows where they lie, with no
// plan and no panels, which also suits a pattern that is used once or has few entries in a column.
#pragma once

#include "../api.h"

// A matrix for each head, with contiguous rows and strides in elements. One of values has a row of
// width 1 for each entry. The matrices of a result are contiguous.
struct sl_stack {
  void* data;
  int64_t head_stride, row_stride, width;
};

// Each with its operands, and then its results.
enum sl_heads_operation {
  SL_HEADS_MULTIPLY,             // values, input: output
  SL_HEADS_MULTIPLY_TRANSPOSED,  // values, output: input
  SL_HEADS_SAMPLE,               // output, input: values
  // Of factor × values, over each row's entries. A row of only -∞ gives zeros.
  SL_HEADS_SOFTMAX,           // values: weights
  SL_HEADS_SOFTMAX_GRADIENT,  // weights, their gradient: that of the values
  // The first largest term of each sum, or with a factor of -1 the smallest. NaN beats any number.
  // `chosen` holds its entry, or -1 in an empty row, as an integer of the dtype's size.
  SL_HEADS_EXTREMES,           // values, input: output, chosen
  SL_HEADS_EXTREMES_GRADIENT,  // values, input, chosen, the output's gradient: theirs, or null
  // softmax(factor × query × keyᵀ) × value, with no more scores in memory than a few rows have.
  SL_HEADS_ATTENTION,           // query, key, value: output
  SL_HEADS_ATTENTION_GRADIENT,  // query, key, value, the output's gradient: theirs
  SL_HEADS_OPERATION_COUNT
};

struct sl_heads {
  sl_pattern* pattern;
  const int32_t* crow;
  const int32_t* col;
  int64_t threads, dtype;  // SL_FLOAT32 or SL_FLOAT64
  int64_t operation, count;
  double factor;
  sl_stack stacks[7];
};

SL_API int32_t sl_run_heads(const sl_heads* heads);
