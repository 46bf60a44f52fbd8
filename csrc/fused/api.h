// The C ABI of the fused kernels, which run a list of steps in one call.
// sparselayers/ops/backends/native/fused.py declares the same.
//
// A step's result is float32 features at each position of each sample, and has the step's number.
// Its space gives the height and width of a sample. A sequence has a height of one.
#pragma once

#include "../api.h"

// A weight, arranged for the instruction set that was active when it was made.
struct sl_matrix;
struct sl_program;

// An int8 weight is dense here, and a float one is a pattern whose values come with each call.
struct sl_matrix_source {
  int64_t rows, channels, taps;
  const int8_t* weights;      // rows × taps × channels, or null
  const float* factors;       // by which each channel of the input is multiplied, or null
  const int32_t *crow, *col;  // of rows × (channels × taps)
  int64_t nnz;
};

enum sl_step_kind {
  SL_LOAD,
  SL_STORE,
  SL_MAP,
  SL_LAYER_NORM,
  SL_RMS_NORM,
  SL_PRODUCT,
  SL_MAX_POOL,
  SL_ATTENTION,
  SL_STEP_KIND_COUNT
};
enum sl_term_kind { SL_ADD, SL_MULTIPLY, SL_SUBTRACT, SL_DIVIDE_BY_ROOT, SL_TERM_KIND_COUNT };
enum { SL_MAX_TERMS = 8, SL_MAX_MASKS = 4, SL_GATE_TERMS = 6 };

// Some features of an earlier step's result. None if `features` is 0.
struct sl_operand {
  int64_t step, first, features;
};

// Combines each feature with `constant` plus its element of a vector, if `vector` is not negative.
struct sl_term {
  int64_t kind, vector;
  double constant;
};

// Height, then width. The padding is that before the first element. None if the kernel is 0.
struct sl_window {
  int64_t kernel[2], stride[2], dilation[2], padding[2];
};

// x × sigmoid(x × gate(x²)) if the polynomial is not zero, and otherwise x clamped.
struct sl_activation {
  float low, high, gate[SL_GATE_TERMS];
};

struct sl_step {
  int64_t kind, space, features;
  sl_operand input, keys, values;
  int64_t tensor;  // that is loaded or stored
  int64_t vector;  // of a float matrix's values
  const sl_matrix* matrix;
  sl_window window;
  double constant;  // a norm's epsilon, or attention's scale
  int64_t heads, mask_count, masks[SL_MAX_MASKS];
  // The epilogue of a map, a norm or a product: the terms, then `other`, then the activation.
  int64_t term_count;
  sl_term terms[SL_MAX_TERMS];
  sl_operand other;
  int64_t multiplies_other;
  sl_activation activation;
};

// What is loaded or stored is (sample, 1, position, feature), and a mask (sample, head, query,
// key).
struct sl_tensor {
  float* data;
  int64_t strides[4];
};

struct sl_call {
  int64_t threads, samples;
  const int64_t* spaces;  // a height and a width for each
  const sl_tensor* tensors;
  const float* const* vectors;
};

SL_API int32_t sl_matrix_create(const sl_matrix_source* source, sl_matrix** matrix);
SL_API void sl_matrix_destroy(sl_matrix* matrix);

// The matrices must outlive the program. Any number of threads may run it at once.
SL_API int32_t sl_program_create(const sl_step* steps, int64_t count, sl_program** program);
SL_API void sl_program_destroy(sl_program* program);
SL_API int32_t sl_program_run(const sl_program* program, const sl_call* call);
