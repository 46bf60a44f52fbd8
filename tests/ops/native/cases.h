// A random pattern, and its linear products against plain loops.
#pragma once

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>

#include "stored.h"

inline std::mt19937 generator;
inline int case_number;

inline int64_t below(int64_t limit) { return generator() % limit; }

template <class T>
T one_of(std::initializer_list<T> choices) {
  return choices.begin()[below(choices.size())];
}

inline void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "case %d: %s\n", case_number, what);
  std::exit(1);
}

inline int32_t thread_for_each(int64_t begin, int64_t end, int64_t,
                               void (*body)(int64_t, int64_t, void*), void* context) {
  std::vector<std::thread> threads;
  for (int64_t at = begin; at < end; ++at) threads.emplace_back(body, at, at + 1, context);
  for (std::thread& thread : threads) thread.join();
  return 0;
}

// The sizes of the caches decide the plans, so the cases run with those of many processors.
inline void assume_random_caches() {
  sl_assume_caches(one_of({16, 32, 48, 64, 128}) << 10, one_of({256, 512, 1280, 2048}) << 10);
}

inline Stored random_values(int dtype, int64_t count) {
  Stored stored(dtype, count);
  for (int64_t at = 0; at < count; ++at) stored.set(at, below(7) - 3);
  return stored;
}

struct Operand {
  int64_t feature_stride, width_stride;
  Stored stored;
  std::vector<int> exact;  // features × width

  int64_t at(int64_t feature, int64_t column) const {
    return feature * feature_stride + column * width_stride;
  }
  sl_dense dense() { return {stored.data(), feature_stride, width_stride}; }
};

inline Operand random_operand(int dtype, int64_t features, int64_t width, bool is_result) {
  const int64_t gap = one_of({0, 0, 3});
  const int64_t strides[][2] = {{1, features + gap}, {width + gap, 1}, {2, 2 * features}, {1, 0}};
  const auto [by_feature, by_width] = strides[below(is_result ? 2 : 4)];
  const int64_t count = (features - 1) * by_feature + (width - 1) * by_width + 1;
  Operand operand{by_feature, by_width, random_values(dtype, count), {}};
  for (int64_t at = 0; !is_result && at < features * width; ++at) {
    operand.exact.push_back(operand.stored.get(operand.at(at / width, at % width)));
  }
  return operand;
}

struct Case {
  int64_t rows, cols, width;
  int dtype = below(SL_DTYPE_COUNT), threads = one_of({1, 2, 3, 8, 48});
  std::vector<int32_t> crow{0}, col, row_of;
  Stored values{dtype, 0};
  sl_pattern* pattern = nullptr;
  int32_t status = SL_OK;  // what each call must return

  Case(int64_t rows, int64_t cols, int64_t width, int64_t row_length)
      : rows(rows), cols(cols), width(width) {
    const bool is_skewed = below(2), is_banded = below(4) == 0;
    const int64_t equal_rows = one_of({1, 1, 1, 4});
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t length = is_skewed ? row_length * one_of({0, 0, 0, 1, 4}) : row_length;
      const int64_t span = is_banded ? std::min(cols, 3 * row_length) : cols;
      const int64_t first = (cols - span) * row / rows;
      for (int64_t k = 0; k < length + (row == rows / 2); ++k) col.push_back(first + below(span));
      if (row % equal_rows && crow[row - 1] < crow[row]) {
        col.resize(crow[row]);
        for (int64_t at = crow[row - 1]; at < crow[row]; ++at) col.push_back(col[at]);
      }
      std::sort(col.begin() + crow.back(), col.end());
      col.erase(std::unique(col.begin() + crow.back(), col.end()), col.end());
      crow.push_back(col.size());
      row_of.resize(col.size(), row);
    }
    crow.shrink_to_fit();
    col.shrink_to_fit();
    values = random_values(dtype, col.size());
    expect(create(&pattern) == SL_OK, "a valid pattern was refused");
    if (below(8) == 0) sl_pattern_plan_cheaply(pattern);
  }
  ~Case() { sl_pattern_destroy(pattern); }

  int32_t create(sl_pattern** made) {
    return sl_pattern_create(crow.data(), col.data(), rows, cols, col.size(), made);
  }

  sl_product product(Stored& entries, Stored* bias, sl_dense input, sl_dense output,
                     const sl_convolution* convolution = nullptr) {
    const void* added = bias ? bias->data() : nullptr;
    return {pattern, crow.data(), col.data(), threads, dtype,      entries.data(),
            added,   width,       input,      output,  convolution};
  }

  int32_t multiply(bool transpose, Stored* bias, sl_dense in, sl_dense out,
                   const sl_convolution* convolution = nullptr) {
    if (transpose) std::swap(in, out);
    const sl_product operands = product(values, bias, in, out, convolution);
    return transpose ? sl_multiply_transposed(&operands) : sl_multiply(&operands);
  }

  bool gave_result(int32_t returned) const {
    expect(returned == status, "unexpected status");
    return status == SL_OK;
  }

  void spmm(bool transpose) {
    const int64_t features = transpose ? cols : rows;
    Operand in = random_operand(dtype, transpose ? rows : cols, width, false);
    Operand out = random_operand(dtype, features, width, true);
    Stored bias = random_values(dtype, features);
    Stored* added = !transpose && below(2) ? &bias : nullptr;
    if (!gave_result(multiply(transpose, added, in.dense(), out.dense()))) return;
    check_product(transpose, in, added, out);
  }

  void check_product(bool transpose, Operand& in, Stored* bias, Operand& out) {
    const int64_t features = transpose ? cols : rows;
    std::vector<int> sums(features * width);
    for (size_t k = 0; k < col.size(); ++k) {
      const int64_t to = transpose ? col[k] : row_of[k], from = transpose ? row_of[k] : col[k];
      const int value = values.get(k);
      for (int64_t j = 0; j < width; ++j) {
        sums[to * width + j] += value * in.exact[from * width + j];
      }
    }
    for (int64_t at = 0; at < features * width; ++at) {
      const double exact = sums[at] + (bias ? bias->get(at / width) : 0);
      expect(out.stored.holds(out.at(at / width, at % width), exact), "wrong product");
    }
  }

  void sddmm() {
    Operand left = random_operand(dtype, rows, width, false);
    Operand right = random_operand(dtype, cols, width, false);
    Stored dots(dtype, col.size());
    const sl_product operands = product(dots, nullptr, right.dense(), left.dense());
    if (!gave_result(sl_sample(&operands))) return;
    check_dots(left, right, dots);
  }

  void gradients() {
    Operand in = random_operand(dtype, cols, width, false);
    Operand upstream = random_operand(dtype, rows, width, false);
    Operand out = random_operand(dtype, cols, width, true);
    Stored dots(dtype, col.size());
    const sl_product operands = product(values, nullptr, in.dense(), upstream.dense());
    const sl_dense input_gradient = out.dense();
    if (!gave_result(sl_gradients(&operands, dots.data(), &input_gradient))) return;
    check_product(true, upstream, nullptr, out);
    check_dots(upstream, in, dots);
  }

  void check_dots(Operand& left, Operand& right, Stored& dots) {
    for (size_t k = 0; k < col.size(); ++k) {
      int dot = 0;
      for (int64_t j = 0; j < width; ++j) {
        dot += left.exact[row_of[k] * width + j] * right.exact[col[k] * width + j];
      }
      expect(dots.holds(k, dot), "wrong sampled product");
    }
  }

  void conversions(int64_t places) {
    if (rows * cols > 1 << 20) return;
    Stored matrix(dtype, rows * cols), gathered(dtype, col.size());
    const sl_product to_matrix = product(values, nullptr, {}, {matrix.data(), 0, 0});
    const sl_product from_matrix = product(gathered, nullptr, {}, to_matrix.output);
    gave_result(sl_scatter(&to_matrix, places));
    if (!gave_result(sl_gather(&from_matrix, places))) return;
    int64_t nnz = 0, seen = 0;
    std::vector<int32_t> new_crow(rows + 1);
    gave_result(sl_count_nonzeros(threads, dtype, matrix.data(), rows, cols, INT32_MAX,
                                  new_crow.data(), &nnz));
    std::vector<int32_t> new_col(nnz + !nnz);
    Stored nonzeros(dtype, new_col.size());
    gave_result(sl_copy_nonzeros(threads, dtype, matrix.data(), rows, cols, new_crow.data(),
                                 new_col.data(), nonzeros.data()));
    for (size_t k = 0; k < col.size(); ++k) {
      const double value = values.get(k);
      const int64_t cell = col[k] % places * (cols / places) + col[k] / places;
      expect(matrix.holds(row_of[k] * cols + cell, value), "wrong scatter");
      expect(gathered.holds(k, value), "wrong gather");
      if (value == 0 || places > 1) continue;
      expect(seen < nnz && new_col[seen] == col[k] && nonzeros.holds(seen, value), "wrong entry");
      ++seen;
    }
    expect(seen == nnz || places > 1, "wrong count of non-zeros");
  }

  // Every row once, backwards. A spoilt offset or column is then sure to be met.
  void lookups() {
    if (rows * cols > 1 << 20) return;
    std::vector<int64_t> ids(rows), targets(rows);
    for (int64_t i = 0; i < rows; ++i) targets[i] = (ids[i] = rows - 1 - i) / 2;
    const int64_t nnz = col.size(), count = (rows + 1) / 2;
    const sl_lookup lookup{crow.data(),    col.data(), rows, cols,  nnz, ids.data(),
                           targets.data(), nullptr,    rows, count, -1};
    const int wide = dtype == SL_FLOAT64 ? SL_FLOAT64 : SL_FLOAT32;
    Stored sums = random_values(wide, count * cols), sampled = random_values(wide, nnz);
    Stored sums_before = sums, sampled_before = sampled;
    gave_result(sl_sum_rows(&lookup, threads, dtype, values.data(), sums.data()));
    if (!gave_result(sl_sample_rows(&lookup, threads, dtype, sums_before.data(), nullptr, nnz,
                                    sampled.data(), nullptr))) {
      return;
    }
    std::vector<double> added(count * cols);
    for (int64_t k = 0; k < nnz; ++k) {
      const int64_t at = row_of[k] / 2 * cols + col[k];
      added[at] += values.get(k);
      expect(sampled.holds(k, sampled_before.get(k) + sums_before.get(at)), "wrong sampled row");
    }
    for (int64_t at = 0; at < count * cols; ++at) {
      expect(sums.holds(at, added[at]), "wrong sum of rows");
    }
  }

  void run_all() {
    spmm(false);
    if (below(2)) {
      gradients();
    } else {
      spmm(true);
      sddmm();
    }
    conversions(1);
    conversions(cols % 3 ? cols : 3);
    lookups();
  }

  // As a write through `.data` would, after validation.
  void spoil() {
    const int32_t wild = one_of<int32_t>({-1, INT32_MIN, INT32_MAX, 1 << 30});
    std::vector<int32_t>& indices = below(2) ? crow : col;
    indices[below(indices.size())] = wild;
    status = SL_BAD_INDICES;
    sl_pattern* made = nullptr;
    expect(create(&made) == SL_BAD_INDICES, "an invalid pattern was accepted");
  }
};
