// Checks the arguments and turns exceptions into status codes.
#include "api.h"

#include "machine.h"
#include "products.h"

using namespace sl;

namespace {

Request as_request(const sl_product* given) {
  require(given && given->pattern && given->crow && given->col && is_size(given->threads));
  require(given->values && given->output.data);
  return {*given->pattern, given->pattern->view(given->crow, given->col), int(given->threads),
          as_dtype(given->dtype), *active_instruction_set().floats};
}

const Dense& readable(const Dense& dense) {
  require(dense.data && dense.feature_stride >= 0 && dense.width_stride >= 0);
  return dense;
}

const Dense& writable(const Dense& dense) {
  require(dense.feature_stride == 1 || dense.width_stride == 1);
  return readable(dense);
}

int32_t multiply(const sl_product* product, bool transpose) {
  return guarded([&] {
    const Request request = as_request(product);
    const sl_product& p = *product;
    const Dense &from = transpose ? p.output : p.input, &to = transpose ? p.input : p.output;
    require(p.input.data && (p.convolution || p.width > 0) && !(transpose && p.bias));
    if (p.convolution) {
      convolve(request, *p.convolution, transpose, p.values, p.bias, from.data, to.data);
    } else if (p.width == 1 && !transpose) {
      matvec(request, p.values, p.bias, readable(from), writable(to));
    } else {
      spmm(request, transpose, p.width, p.values, p.bias, readable(from), writable(to));
    }
  });
}

Matrix as_matrix(const void* data, int64_t rows, int64_t cols, int32_t dtype) {
  require(data && is_size(rows) && is_size(cols));
  return {data, rows, cols, as_dtype(dtype)};
}

}  // namespace

int32_t sl_abi_version() { return SL_ABI_VERSION; }

void sl_use_parallel_for(sl_parallel_for pool) { parallel_for = pool; }

const char* sl_instruction_set(int32_t index) {
  return size_t(index) < instruction_sets().size() ? instruction_sets()[index].name : nullptr;
}

int32_t sl_use_instruction_set(int32_t index) {
  return guarded([&] {
    require(sl_instruction_set(index));
    activate(instruction_sets()[index]);
  });
}

int32_t sl_processor_is_amd() { return features().is_amd; }

int64_t sl_cache_bytes(int32_t level) {
  return level == 1 ? caches().level1_bytes : level == 2 ? caches().level2_bytes : 0;
}

void sl_assume_caches(int64_t level1_bytes, int64_t level2_bytes) {
  assume_caches({level1_bytes, level2_bytes});
}

int32_t sl_pattern_create(const int32_t* crow, const int32_t* col, int64_t rows, int64_t cols,
                          int64_t nnz, sl_pattern** created) {
  return guarded([&] {
    require(crow && col && created);
    *created = new sl_pattern({crow, col, rows, cols, nnz});
  });
}

void sl_pattern_plan_cheaply(sl_pattern* pattern) {
  if (pattern) pattern->plans_cheaply = true;
}

void sl_pattern_destroy(sl_pattern* pattern) { delete pattern; }

int64_t sl_pattern_bytes(sl_pattern* pattern) { return pattern ? pattern->bytes() : 0; }

int32_t sl_multiply(const sl_product* product) { return multiply(product, false); }

int32_t sl_multiply_transposed(const sl_product* product) { return multiply(product, true); }

int32_t sl_sample(const sl_product* product) {
  return guarded([&] {
    const Request request = as_request(product);
    const sl_product& p = *product;
    require(p.input.data && (p.convolution || p.width > 0));
    if (p.convolution) {
      sample_convolution(request, *p.convolution, p.output.data, p.input.data, p.values);
    } else {
      sddmm(request, p.width, readable(p.output), readable(p.input), p.values);
    }
  });
}

int32_t sl_gradients(const sl_product* product, void* value_gradient,
                     const sl_dense* input_gradient) {
  return guarded([&] {
    const Request request = as_request(product);
    const sl_product& p = *product;
    require(!p.convolution && p.width > 0 && value_gradient && input_gradient);
    spmm_gradients(request, p.width, p.values, readable(p.input), readable(p.output),
                   writable(*input_gradient), value_gradient);
  });
}

int32_t sl_scatter(const sl_product* product, int64_t places) {
  return guarded([&] {
    const Request request = as_request(product);
    scatter(request, places, product->values, product->output.data);
  });
}

int32_t sl_gather(const sl_product* product, int64_t places) {
  return guarded([&] {
    const Request request = as_request(product);
    gather(request, places, product->output.data, product->values);
  });
}

int32_t sl_count_nonzeros(int32_t threads, int32_t dtype, const void* matrix, int64_t rows,
                          int64_t cols, int64_t limit, int32_t* crow, int64_t* nnz) {
  return guarded([&] {
    require(threads > 0 && crow && nnz);
    *nnz = count_nonzeros(as_matrix(matrix, rows, cols, dtype), threads, limit, crow);
  });
}

int32_t sl_copy_nonzeros(int32_t threads, int32_t dtype, const void* matrix, int64_t rows,
                         int64_t cols, const int32_t* crow, int32_t* col, void* values) {
  return guarded([&] {
    require(threads > 0 && crow && col && values);
    copy_nonzeros(as_matrix(matrix, rows, cols, dtype), threads, crow, col, values);
  });
}

int32_t sl_sum_rows(const sl_lookup* lookup, int32_t threads, int32_t dtype, const void* values,
                    void* sums) {
  return guarded([&] {
    require(lookup && threads > 0 && values && sums);
    sum_rows(*lookup, threads, as_dtype(dtype), values, sums);
  });
}

int32_t sl_sample_rows(const sl_lookup* lookup, int32_t threads, int32_t dtype, const void* dense,
                       const int64_t* slots, int64_t room, void* sums, int64_t* entries) {
  return guarded([&] {
    require(lookup && threads > 0 && dense && room >= 0 && (sums || room == 0));
    sample_rows(*lookup, threads, as_dtype(dtype), dense, slots, room, sums, entries);
  });
}
