// Work that needs no plan. It reads the caller's indices, so it bounds each one that it uses.
#include <cstring>

#include "machine.h"
#include "products.h"

namespace sl {
namespace {

// Each worker calls start(), and its result on runs of rows (begin, end). Checking a run's indices
// first also brings them into the cache.
template <class Start>
void for_checked_rows(const Request& request, int64_t row_cost, const Start& start) {
  const Csr& csr = request.csr;
  const int workers = workers_for(csr.nnz + double(row_cost) * csr.rows, request.threads);
  const std::vector<int64_t> cuts = balanced_rows(csr, workers, row_cost);
  const int64_t run = 16 * divide_up(256 * csr.rows, csr.nnz + row_cost * csr.rows);
  IndexCheck check(csr);
  run_tasks(workers, workers, [&](int64_t part) {
    const auto work = start();
    const int64_t last = cuts[part + 1];
    uint32_t fingerprint = 0;
    for (int64_t begin = cuts[part]; begin < last; begin += run) {
      const int64_t end = std::min(begin + run, last);
      fingerprint += fingerprint_rows(csr, begin, end);
      work(begin, end);
    }
    check.add(fingerprint);
  });
  check.require_match(request.pattern);
}

template <int Bytes, bool ToMatrix>
void copy_entries(const Request& request, int64_t places, char* matrix, char* values) {
  const Csr csr = request.csr;
  std::vector<uint32_t> moved(places > 1 ? csr.cols : 0);
  for (uint32_t column = 0, count = places; column < moved.size(); ++column) {
    moved[column] = column % count * (csr.cols / places) + column / count;
  }
  const uint32_t* const table = places > 1 ? moved.data() : nullptr;
  const auto copy_rows = [=](int64_t begin, int64_t end) {
    const int32_t* const col = csr.col;
    char* const entries = values;
    const uint32_t last = csr.cols - 1;
    for (int64_t row = begin; row < end; ++row) {
      char* line = matrix + row * csr.cols * Bytes;
      if (ToMatrix) std::memset(line, 0, csr.cols * Bytes);
      auto copy = [&](const auto& cell_of) {
        const int64_t stop = row_start(csr, row + 1);
#pragma GCC unroll 4
        for (int64_t at = row_start(csr, row); at < stop; ++at) {
          char* cell = line + int64_t{cell_of(std::min<uint32_t>(col[at], last))} * Bytes;
          char* entry = entries + at * Bytes;
          std::memcpy(ToMatrix ? cell : entry, ToMatrix ? entry : cell, Bytes);
        }
      };
      if (const uint32_t* const cells = table) {
        copy([cells](uint32_t column) { return cells[column]; });
      } else {
        copy([](uint32_t column) { return column; });
      }
    }
  };
  for_checked_rows(request, ToMatrix ? csr.cols / 16 + 1 : 1, [&] { return copy_rows; });
}

template <bool ToMatrix>
void copy_entries(const Request& request, int64_t places, const void* matrix, const void* values) {
  require(places > 0 && request.csr.cols % places == 0);
  const int bytes = stored_bytes(request.dtype);
  const auto copy = bytes == 8   ? copy_entries<8, ToMatrix>
                    : bytes == 4 ? copy_entries<4, ToMatrix>
                                 : copy_entries<2, ToMatrix>;
  copy(request, places, static_cast<char*>(const_cast<void*>(matrix)),
       static_cast<char*>(const_cast<void*>(values)));
}

// Calls work(row, its data) for each row until one returns false.
template <class Work>
void for_rows(const Matrix& matrix, int threads, const Work& work) {
  const int workers = workers_for(double(matrix.rows) * matrix.cols / 2, threads);
  const int64_t row_bytes = matrix.cols * stored_bytes(matrix.dtype);
  run_tasks(workers, workers, [&](int64_t part) {
    const int64_t end = share(matrix.rows, workers, part + 1);
    for (int64_t row = share(matrix.rows, workers, part); row < end; ++row) {
      if (!work(row, static_cast<const char*>(matrix.data) + row * row_bytes)) return;
    }
  });
}

}  // namespace

void matvec(const Request& request, const void* values, const void* bias, const Dense& in,
            const Dense& out) {
  // Padded to a power of two, so that a mask keeps any index in bounds.
  int64_t padded = 1;
  while (padded < request.csr.cols) padded *= 2;
  for_checked_rows(request, 16, [&] {
    // A copy for each worker: scattered reads of another core's cache would stall one by one.
    Scratch vector(Scratch::kPanel, padded * request.sum_bytes());
    request.kernels().widen(in.data, in.feature_stride, request.csr.cols, vector.data());
    return [&, vector = std::move(vector)](int64_t begin, int64_t end) {
      request.kernels().matvec(request.csr, begin, end, values, vector.data(), padded - 1, bias,
                               out.data, out.feature_stride);
    };
  });
}

void scatter(const Request& request, int64_t places, const void* values, void* matrix) {
  copy_entries<true>(request, places, matrix, values);
}

void gather(const Request& request, int64_t places, const void* matrix, void* values) {
  copy_entries<false>(request, places, matrix, values);
}

int64_t count_nonzeros(const Matrix& matrix, int threads, int64_t limit, int32_t* crow) {
  const auto count = active_instruction_set().floats->dtypes[matrix.dtype].count_nonzeros;
  limit = std::min<int64_t>(limit, INT32_MAX);
  std::atomic<int64_t> total{0};
  for_rows(matrix, threads, [&](int64_t row, const void* data) {
    crow[row + 1] = static_cast<int32_t>(count(data, matrix.cols));
    return (total += crow[row + 1]) <= limit;
  });
  if (total > limit) return -1;
  crow[0] = 0;
  for (int64_t row = 0; row < matrix.rows; ++row) crow[row + 1] += crow[row];
  return total;
}

void copy_nonzeros(const Matrix& matrix, int threads, const int32_t* crow, int32_t* col,
                   void* values) {
  const auto copy = active_instruction_set().floats->dtypes[matrix.dtype].copy_nonzeros;
  for_rows(matrix, threads, [&](int64_t row, const void* data) {
    char* own = static_cast<char*>(values) + int64_t{crow[row]} * stored_bytes(matrix.dtype);
    copy(data, matrix.cols, crow[row + 1] - crow[row], col + crow[row], own);
    return true;
  });
}

}  // namespace sl
