// The kernels for heads that share a pattern, against plain loops in double precision.
#pragma once

#include "../../../csrc/heads/api.h"
#include "cases.h"

// A matrix for each head. One that is read may have gaps, or be the same for all heads.
struct Stack {
  int64_t height, width, row_stride, head_stride;
  Stored stored;

  Stack(int dtype, int64_t count, int64_t height, int64_t width, bool is_packed)
      : height(height),
        width(width),
        row_stride(width + (is_packed ? 0 : one_of({0, 3}))),
        head_stride(is_packed || below(4) ? height * row_stride : 0),
        stored(random_values(dtype, (count - 1) * head_stride + (height - 1) * row_stride + width)) {
  }

  double at(int64_t head, int64_t row, int64_t j = 0) const {
    return stored.get(head * head_stride + row * row_stride + j);
  }
};

struct HeadsCase : Case {
  using Sums = std::vector<double>;
  int64_t count = one_of({1, 1, 2, 5}), nnz = col.size();
  int wide = below(2) ? SL_FLOAT64 : SL_FLOAT32;

  using Case::Case;

  Stack input(int64_t height, int64_t across) { return {wide, count, height, across, false}; }
  Stack packed(int64_t height, int64_t across = 1) { return {wide, count, height, across, true}; }

  bool run(sl_heads_operation operation, double factor, std::initializer_list<Stack*> stacks) {
    sl_heads call{pattern, crow.data(), col.data(), threads, wide, operation, count, factor, {}};
    sl_stack* next = call.stacks;
    for (Stack* s : stacks) *next++ = {s->stored.data(), s->head_stride, s->row_stride, s->width};
    return gave_result(sl_run_heads(&call));
  }

  // With no tolerance for sums of small integers.
  void check(const Stack& found, int64_t head, const Sums& sums, double tolerance,
             const char* what) {
    double largest = 1;
    for (const double sum : sums) largest = std::max(largest, std::abs(sum));
    const double allowed = largest * tolerance * (wide == SL_FLOAT64 ? 1e-8 : 1);
    for (size_t at = 0; at < sums.size(); ++at) {
      expect(std::abs(found.at(head, 0, at) - sums[at]) <= allowed, what);
    }
  }

  Sums entries_of(const Stack& stack, int64_t head) {
    Sums entries(nnz);
    for (int64_t k = 0; k < nnz; ++k) entries[k] = stack.at(head, k);
    return entries;
  }

  Sums times(const Sums& entries, const Stack& dense, int64_t head, bool transpose) {
    Sums sums((transpose ? cols : rows) * dense.width);
    for (int64_t k = 0; k < nnz; ++k) {
      const int64_t to = transpose ? col[k] : row_of[k], from = transpose ? row_of[k] : col[k];
      for (int64_t j = 0; j < dense.width; ++j) {
        sums[to * dense.width + j] += entries[k] * dense.at(head, from, j);
      }
    }
    return sums;
  }

  Sums dots(const Stack& left, const Stack& right, int64_t head) {
    Sums sums(nnz);
    for (int64_t k = 0; k < nnz; ++k) {
      for (int64_t j = 0; j < left.width; ++j) {
        sums[k] += left.at(head, row_of[k], j) * right.at(head, col[k], j);
      }
    }
    return sums;
  }

  Sums softmax(Sums scores, double factor) {
    Sums totals(rows);
    for (int64_t k = 0; k < nnz; ++k) totals[row_of[k]] += scores[k] = std::exp(factor * scores[k]);
    for (int64_t k = 0; k < nnz; ++k) scores[k] /= totals[row_of[k]];
    return scores;
  }

  Sums softmax_gradient(const Sums& weights, Sums upstream, double factor) {
    Sums means(rows);
    for (int64_t k = 0; k < nnz; ++k) means[row_of[k]] += weights[k] * upstream[k];
    for (int64_t k = 0; k < nnz; ++k) {
      upstream[k] = factor * weights[k] * (upstream[k] - means[row_of[k]]);
    }
    return upstream;
  }

  void products() {
    Stack entries = packed(nnz), left = input(rows, width), right = input(cols, width);
    Stack product = packed(rows, width), transposed = packed(cols, width), sampled = packed(nnz);
    run(SL_HEADS_MULTIPLY, 1, {&entries, &right, &product});
    run(SL_HEADS_MULTIPLY_TRANSPOSED, 1, {&entries, &left, &transposed});
    if (!run(SL_HEADS_SAMPLE, 1, {&left, &right, &sampled})) return;
    for (int64_t h = 0; h < count; ++h) {
      check(product, h, times(entries_of(entries, h), right, h, false), 0, "wrong product");
      check(transposed, h, times(entries_of(entries, h), left, h, true), 0, "wrong transpose");
      check(sampled, h, dots(left, right, h), 0, "wrong sample");
    }
  }

  void softmaxes() {
    Stack scores = packed(nnz), weights = packed(nnz), upstream = packed(nnz), found = packed(nnz);
    const double factor = one_of({1.0, -2.5});
    run(SL_HEADS_SOFTMAX, factor, {&scores, &weights});
    if (!run(SL_HEADS_SOFTMAX_GRADIENT, factor, {&weights, &upstream, &found})) return;
    for (int64_t h = 0; h < count; ++h) {
      const Sums exact = softmax(entries_of(scores, h), factor);
      check(weights, h, exact, 2e-6, "wrong softmax");
      const Sums gradient = softmax_gradient(exact, entries_of(upstream, h), factor);
      check(found, h, gradient, 2e-5, "wrong gradient of the softmax");
    }
  }

  void extremes() {
    Stack entries = packed(nnz), right = input(cols, width), upstream = input(rows, width);
    Stack output = packed(rows, width), chosen = packed(rows, width);
    Stack of_entries = packed(nnz), of_right = packed(cols, width);
    const double sign = one_of({1, -1});
    run(SL_HEADS_EXTREMES, sign, {&entries, &right, &output, &chosen});
    if (!run(SL_HEADS_EXTREMES_GRADIENT, sign,
             {&entries, &right, &chosen, &upstream, &of_entries, &of_right})) {
      return;
    }
    for (int64_t h = 0; h < count; ++h) {
      Sums best(rows * width), by_entry(nnz), by_column(cols * width);
      for (int64_t at = 0; at < rows * width; ++at) {
        const int64_t row = at / width, j = at % width;
        const auto term = [&](int64_t k) { return entries.at(h, k) * right.at(h, col[k], j); };
        int64_t first = crow[row];
        if (first == crow[row + 1]) continue;
        for (int64_t k = first; k < crow[row + 1]; ++k) {
          if (sign * term(k) > sign * term(first)) first = k;
        }
        best[at] = term(first);
        by_entry[first] += upstream.at(h, row, j) * right.at(h, col[first], j);
        by_column[col[first] * width + j] += upstream.at(h, row, j) * entries.at(h, first);
      }
      check(output, h, best, 0, "wrong extremes");
      check(of_entries, h, by_entry, 0, "wrong gradient of the extremes' values");
      check(of_right, h, by_column, 0, "wrong gradient of the extremes' input");
    }
  }

  void attention() {
    const int64_t other = 1 + below(2 * width);
    Stack q = input(rows, width), k = input(cols, width), v = input(cols, other);
    Stack output = packed(rows, other), upstream = input(rows, other);
    Stack of_q = packed(rows, width), of_k = packed(cols, width), of_v = packed(cols, other);
    const double scale = 0.125;
    run(SL_HEADS_ATTENTION, scale, {&q, &k, &v, &output});
    if (!run(SL_HEADS_ATTENTION_GRADIENT, scale, {&q, &k, &v, &upstream, &of_q, &of_k, &of_v})) {
      return;
    }
    for (int64_t h = 0; h < count; ++h) {
      const Sums weights = softmax(dots(q, k, h), scale);
      const Sums of_scores = softmax_gradient(weights, dots(upstream, v, h), scale);
      check(output, h, times(weights, v, h, false), 1e-5, "wrong attention");
      check(of_q, h, times(of_scores, k, h, false), 5e-5, "wrong gradient of the queries");
      check(of_k, h, times(of_scores, q, h, true), 5e-5, "wrong gradient of the keys");
      check(of_v, h, times(weights, upstream, h, true), 1e-5, "wrong gradient of the values");
    }
  }

  void run_all() {
    products();
    softmaxes();
    extremes();
    attention();
  }
};
