// The C ABI of the CPU kernels. sparselayers/ops/backends/native/library.py declares the same.
#pragma once

#include <stdint.h>

#if !defined(_WIN32)
#define SL_API extern "C" __attribute__((visibility("default")))
#elif defined(SL_EXPORTS)
#define SL_API extern "C" __declspec(dllexport)
#else
#define SL_API extern "C" __declspec(dllimport)
#endif

enum { SL_ABI_VERSION = 5 };
enum sl_status { SL_OK, SL_BAD_ARGUMENT, SL_BAD_INDICES, SL_OUT_OF_MEMORY, SL_THREADS_FAILED };
enum sl_dtype { SL_FLOAT32, SL_FLOAT64, SL_BFLOAT16, SL_FLOAT16, SL_DTYPE_COUNT };

// The signature of torch_parallel_for, which returns 0 on success.
typedef int32_t (*sl_parallel_for)(int64_t begin, int64_t end, int64_t grain,
                                   void (*body)(int64_t, int64_t, void*), void* context);

// A checked CSR pattern and the plans made from it. It keeps no pointer to the indices: each call
// passes them again, and fails with SL_BAD_INDICES if they have changed.
struct sl_pattern;

SL_API int32_t sl_abi_version();
SL_API void sl_use_parallel_for(sl_parallel_for parallel_for);

// The instruction sets that this processor runs, best first; null past the last.
SL_API const char* sl_instruction_set(int32_t index);
SL_API int32_t sl_use_instruction_set(int32_t index);
SL_API int32_t sl_processor_is_amd();

// The caches, of level 1 or 2, that plans are made for. The self-test assumes those of other
// processors, which is safe only while no pattern exists.
SL_API int64_t sl_cache_bytes(int32_t level);
SL_API void sl_assume_caches(int64_t level1_bytes, int64_t level2_bytes);

SL_API int32_t sl_pattern_create(const int32_t* crow, const int32_t* col, int64_t rows,
                                 int64_t cols, int64_t nnz, sl_pattern** created);
// For a pattern that serves too few products to repay the best plan. Call it before the first.
SL_API void sl_pattern_plan_cheaply(sl_pattern* pattern);
SL_API void sl_pattern_destroy(sl_pattern* pattern);
SL_API int64_t sl_pattern_bytes(sl_pattern* pattern);

// A batch of images has three axes, of which the first ones may have a size of 1.
struct sl_images {
  int64_t sizes[3];
  int64_t strides[5];  // in elements: between images, between channels, and along each axis
};

// W has a row for each output channel, and a column for each of a group's input channels and each
// place in the kernel. The input counts as zero beyond its edges.
struct sl_convolution {
  int64_t batch, groups;
  int64_t kernel[3], stride[3], dilation[3];
  int64_t padding[3];  // before the input; the output's size implies what follows it
  sl_images input, output;
};

// A dense operand of features × width, with a stride in elements for each.
struct sl_dense {
  void* data;
  int64_t feature_stride, width_stride;
};

// The operands of output = W × input + bias. Each function below writes one and reads the others.
// They are one struct, since ctypes takes time for each argument.
struct sl_product {
  sl_pattern* pattern;
  const int32_t* crow;
  const int32_t* col;
  int64_t threads, dtype;
  void* values;
  const void* bias;  // may be null
  int64_t width;
  // A matrix that is written has a stride of 1, and images that are written leave no gaps.
  sl_dense input, output;
  // Null for matrices. Otherwise it describes the operands, in place of the width and the strides.
  const sl_convolution* convolution;
};

// output = W × input + bias.
SL_API int32_t sl_multiply(const sl_product* product);
// input = Wᵀ × output, with no bias.
SL_API int32_t sl_multiply_transposed(const sl_product* product);
// values = output × inputᵀ at the pattern's entries.
SL_API int32_t sl_sample(const sl_product* product);
// The last two in one pass, for matrices: `output` is the output's gradient, and no operand is
// written.
SL_API int32_t sl_gradients(const sl_product* product, void* value_gradient,
                            const sl_dense* input_gradient);

// Between the values and `output`, a contiguous rows × cols matrix that sl_scatter fills whole.
// Column channel × places + place lies at place × channels + channel, as in a channels-last weight.
SL_API int32_t sl_scatter(const sl_product* product, int64_t places);
SL_API int32_t sl_gather(const sl_product* product, int64_t places);

// The CSR form of a contiguous matrix's non-zeros, in two steps. The first fills crow and sets
// *nnz, or sets it to -1 as soon as there are more than `limit`.
SL_API int32_t sl_count_nonzeros(int32_t threads, int32_t dtype, const void* matrix, int64_t rows,
                                 int64_t cols, int64_t limit, int32_t* crow, int64_t* nnz);
SL_API int32_t sl_copy_nonzeros(int32_t threads, int32_t dtype, const void* matrix, int64_t rows,
                                int64_t cols, const int32_t* crow, int32_t* col, void* values);

// Row ids[i] of a CSR table, times weights[i], belongs to row targets[i] of a contiguous matrix.
// That matrix, the weights (null for ones) and all sums are float, or double for SL_FLOAT64.
struct sl_lookup {
  const int32_t* crow;
  const int32_t* col;
  int64_t rows, cols, nnz;
  const int64_t* ids;
  const int64_t* targets;
  const void* weights;
  int64_t id_count, target_count, skipped_id;
};

// Fills the matrix `sums` with the sums of the rows.
SL_API int32_t sl_sum_rows(const sl_lookup* lookup, int32_t threads, int32_t dtype,
                           const void* values, void* sums);

// The reverse: adds `dense` at the entries of row ids[i] to sums[slots[i]...], of `room` elements,
// and writes those entries' numbers likewise. Only equal ids may share a slot. With null slots,
// sums is laid out like the values.
SL_API int32_t sl_sample_rows(const sl_lookup* lookup, int32_t threads, int32_t dtype,
                              const void* dense, const int64_t* slots, int64_t room, void* sums,
                              int64_t* entries);
