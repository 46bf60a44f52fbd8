// The threaded products. Each throws Failure or std::bad_alloc.
#pragma once

#include "pattern.h"

namespace sl {

struct Request {
  sl_pattern& pattern;
  Csr csr;
  int threads;
  sl_dtype dtype;
  const Kernels& instruction_set;
  const DtypeKernels* chosen = &instruction_set.dtypes[dtype];

  const DtypeKernels& kernels() const { return *chosen; }
  int sum_bytes() const { return dtype == SL_FLOAT64 ? 8 : 4; }
  // Of one packed feature, in a panel whose sums take `lines`.
  int64_t packed_bytes(int64_t lines) const {
    return divide_up(lines * kernels().term_bytes, sum_bytes()) * kLineBytes;
  }
};

inline int stored_bytes(sl_dtype dtype) {
  return dtype == SL_FLOAT64 ? 8 : dtype == SL_FLOAT32 ? 4 : 2;
}

// bfloat16.cpp
struct Factor {
  Dense dense;
  int64_t features;
  int64_t width;
};
bool has_bfloat16_kernels(const Request& request);
// For a product whose terms are an element of `first` times one of `second`.
Request with_fastest_kernels(const Request& request, const Factor& first, const Factor& second);

// tiled.cpp
void spmm(const Request& request, bool transpose, int64_t width, const void* values,
          const void* bias, const Dense& in, const Dense& out);
void sddmm(const Request& request, int64_t width, const Dense& left, const Dense& right,
           void* values);
void spmm_gradients(const Request& request, int64_t width, const void* values, const Dense& in,
                    const Dense& upstream, const Dense& in_gradient, void* value_gradient);

// convolution.cpp
void convolve(const Request& request, const sl_convolution& convolution, bool transpose,
              const void* values, const void* bias, const void* in, void* out);
void sample_convolution(const Request& request, const sl_convolution& convolution,
                        const void* output, const void* input, void* values);

// rowwise.cpp
void matvec(const Request& request, const void* values, const void* bias, const Dense& in,
            const Dense& out);
void scatter(const Request& request, int64_t places, const void* values, void* matrix);
void gather(const Request& request, int64_t places, const void* matrix, void* values);

struct Matrix {
  const void* data;
  int64_t rows;
  int64_t cols;
  sl_dtype dtype;
};
int64_t count_nonzeros(const Matrix& matrix, int threads, int64_t limit, int32_t* crow);
void copy_nonzeros(const Matrix& matrix, int threads, const int32_t* crow, int32_t* col,
                   void* values);

// lookup.cpp
void sum_rows(const sl_lookup& lookup, int threads, sl_dtype dtype, const void* values, void* sums);
void sample_rows(const sl_lookup& lookup, int threads, sl_dtype dtype, const void* dense,
                 const int64_t* slots, int64_t room, void* sums, int64_t* entries);

}  // namespace sl
