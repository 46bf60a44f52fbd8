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

enum { SL_ABI_VERSION = 3 };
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

// A dense operand is features × width, with a stride in elements for each.

// out = W × in + bias, or Wᵀ × in. One of out's strides must be 1. bias may be null.
SL_API int32_t sl_spmm(sl_pattern* pattern, const int32_t* crow, const int32_t* col,
                       int32_t threads, int32_t dtype, int32_t transpose, int64_t width,
                       const void* values, const void* bias, const void* in,
                       int64_t in_feature_stride, int64_t in_width_stride, void* out,
                       int64_t out_feature_stride, int64_t out_width_stride);

// values = left × rightᵀ at the pattern's entries.
SL_API int32_t sl_sddmm(sl_pattern* pattern, const int32_t* crow, const int32_t* col,
                        int32_t threads, int32_t dtype, int64_t width, const void* left,
                        int64_t left_feature_stride, int64_t left_width_stride, const void* right,
                        int64_t right_feature_stride, int64_t right_width_stride, void* values);

// Both gradients of W × in, given that of the result: as sl_spmm of the transpose and sl_sddmm.
SL_API int32_t sl_spmm_gradients(sl_pattern* pattern, const int32_t* crow, const int32_t* col,
                                 int32_t threads, int32_t dtype, int64_t width, const void* values,
                                 const void* in, int64_t in_feature_stride, int64_t in_width_stride,
                                 const void* upstream, int64_t upstream_feature_stride,
                                 int64_t upstream_width_stride, void* out,
                                 int64_t out_feature_stride, int64_t out_width_stride,
                                 void* value_gradient);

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

// From the input `in` to the output `out`, plus a bias that may be null. If `transpose`, from the
// output's gradient to the input's, with no bias. The elements of `out` must leave no gaps.
SL_API int32_t sl_convolve(sl_pattern* pattern, const int32_t* crow, const int32_t* col,
                           int32_t threads, int32_t dtype, const sl_convolution* convolution,
                           int32_t transpose, const void* values, const void* bias, const void* in,
                           void* out);

// The values' gradient, from the output's gradient and the input.
SL_API int32_t sl_sample_convolution(sl_pattern* pattern, const int32_t* crow, const int32_t* col,
                                     int32_t threads, int32_t dtype,
                                     const sl_convolution* convolution, const void* output,
                                     const void* input, void* values);

// Between the values and a contiguous rows × cols matrix, which sl_scatter fills whole. Column
// channel × places + place lies at place × channels + channel, as in a channels-last weight.
SL_API int32_t sl_scatter(sl_pattern* pattern, const int32_t* crow, const int32_t* col,
                          int32_t threads, int32_t dtype, int64_t places, const void* values,
                          void* matrix);
SL_API int32_t sl_gather(sl_pattern* pattern, const int32_t* crow, const int32_t* col,
                         int32_t threads, int32_t dtype, int64_t places, const void* matrix,
                         void* values);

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
