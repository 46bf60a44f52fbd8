// Compiled once per instruction set, which SL_ISA names. Only the table has external linkage.
#include "../simd/exponential.h"
#include "../simd/formats.h"
#include "kernels.h"

namespace sl::heads {
namespace {

// A row's entries are taken in runs, and a group's rows take turns. Where neighbouring rows have
// columns in common, as in a band, those rows of the dense operand are then still in L1.
constexpr int kRun = 32;

// Calls body(row, start, end, is_first). An empty row has one empty run.
template <class Body>
SL_INLINE void for_runs(const Group& group, const Body& body) {
  for (int64_t done = 0, longest = 1; done < longest; done += kRun) {
    for (int64_t row = 0; row < group.rows; ++row) {
      const int64_t start = group.starts[row] + done, rest = group.ends[row] - start;
      if (done + rest > longest) longest = done + rest;
      if (rest <= 0 && done) continue;
      body(group.first_row + row, start, start + smaller<int64_t>(rest, kRun), done == 0);
    }
  }
}

// Count vectors of a row from element `first` on, or if Count is 0 only `rest` elements.
template <class T, int Count>
struct Span {
  static constexpr int kCount = Count, kVectors = Count ? Count : 1;
  int64_t first, rest;

  SL_INLINE Vector<T> load(const T* row, int vector) const {
    if constexpr (Count) return read<Vector<T>>(row + vector * kLanes<T>);
    return load_up_to<Plain<T, void>>(row, rest);
  }
  SL_INLINE void store(T* row, int vector, Vector<T> value) const {
    if constexpr (Count) return write(row + vector * kLanes<T>, value);
    store_up_to<Plain<T, void>>(row, rest, value);
  }
};

template <class T, int Most, class Body>
SL_INLINE void for_spans(int64_t width, const Body& body, int64_t first = 0) {
  if constexpr (Most == 0) {
    if (first < width) body(Span<T, 0>{first, width - first});
  } else {
    for (; first + Most * kLanes<T> <= width; first += Most * kLanes<T>) {
      body(Span<T, Most>{first, 0});
    }
    for_spans<T, Most / 2>(width, body, first);
  }
}

// The rows of `right` by entry. It is copied into registers, which stores cannot alias.
template <class T>
struct ByEntry {
  T* data;
  int64_t stride;
  const int32_t* col;
  uint32_t last;

  SL_INLINE ByEntry(const Group& group, const Rows<T>& right, int64_t first)
      : data(right.data + first), stride(right.stride), col(group.col), last(group.last_column) {}
  SL_INLINE T* operator[](int64_t entry) const {
    return pinned(data + smaller<uint32_t>(col[entry], last) * stride);
  }
};

#define SL_EACH_VECTOR(v) SL_UNROLL for (int v = 0; v < decltype(span)::kVectors; ++v)

template <class T>
void multiply(const Group& group, T* values, const Rows<T>& left, const Rows<T>& right) {
  for_runs(group, [&](int64_t row, int64_t start, int64_t end, bool is_first) SL_INLINE_LAMBDA {
    for_spans<T, 8>(left.width, [&](auto span) SL_INLINE_LAMBDA {
      const ByEntry<T> inputs(group, right, span.first);
      T* const output = left.data + row * left.stride + span.first;
      Vector<T> sums[decltype(span)::kVectors];
      SL_EACH_VECTOR(v) sums[v] = is_first ? Vector<T>{} : span.load(output, v);
      for (int64_t k = start; k < end; ++k) {
        const T* const input = inputs[k];
        const Vector<T> value = splat(values[k]);
        SL_EACH_VECTOR(v) sums[v] += value * span.load(input, v);
      }
      SL_EACH_VECTOR(v) span.store(output, v, sums[v]);
    });
  });
}

template <class T>
void add_transposed(const Group& group, T* values, const Rows<T>& left, const Rows<T>& right) {
  for_runs(group, [&](int64_t row, int64_t start, int64_t end, bool) SL_INLINE_LAMBDA {
    for_spans<T, 8>(left.width, [&](auto span) SL_INLINE_LAMBDA {
      const ByEntry<T> sums(group, right, span.first);
      Vector<T> own[decltype(span)::kVectors];
      SL_EACH_VECTOR(v) own[v] = span.load(left.data + row * left.stride + span.first, v);
      for (int64_t k = start; k < end; ++k) {
        T* const sum = sums[k];
        const Vector<T> value = splat(values[k]);
        SL_EACH_VECTOR(v) span.store(sum, v, span.load(sum, v) + value * own[v]);
      }
    });
  });
}

template <class T>
void sample(const Group& group, T* values, const Rows<T>& left, const Rows<T>& right) {
  constexpr int kAtOnce = kPartLanes<T>;  // their lanes are added up together
  for_runs(group, [&](int64_t row, int64_t start, int64_t end, bool) SL_INLINE_LAMBDA {
    Part<T> dots[kRun / kAtOnce];
    for_spans<T, 8>(left.width, [&](auto span) SL_INLINE_LAMBDA {
      const ByEntry<T> others(group, right, span.first);
      Vector<T> own[decltype(span)::kVectors];
      SL_EACH_VECTOR(v) own[v] = span.load(left.data + row * left.stride + span.first, v);
      Part<T>* dot = dots;
      for (int64_t k = start; k < end; k += kAtOnce, ++dot) {
        Vector<T> sums[kAtOnce];
        SL_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
          const T* const other = others[smaller(k + i, end - 1)];
          SL_EACH_VECTOR(v) {
            sums[i] = v ? sums[i] + own[v] * span.load(other, v) : own[v] * span.load(other, v);
          }
        }
        Vector<T> all = add_neighbours<T>(sums[0], sums[1]);
        if constexpr (kAtOnce == 4) {
          all = add_neighbours<T>(all, add_neighbours<T>(sums[2], sums[3]));
        }
        *dot = span.first ? *dot + add_parts<T>(all) : add_parts<T>(all);
      }
    });
    const Part<T>* dot = dots;
    int64_t k = start;
    for (; k + kAtOnce <= end; k += kAtOnce) write(values + k, *pinned(dot++));
    for (int i = 0; i < kAtOnce - 1 && k + i < end; ++i) values[k + i] = (*dot)[i];
  });
}

// Combines term(k, zero) over [start, end), where `zero` is a vector or a number and says which.
template <class T, class Term, class Combine>
SL_INLINE T fold(int64_t start, int64_t end, T result, const Term& term, const Combine& combine) {
  constexpr int N = kLanes<T>;
  if (start + 2 * N <= end) {
    Vector<T> even = splat(result), odd = even;
    for (; start + 2 * N <= end; start += 2 * N) {
      even = combine(even, term(start, Vector<T>{}));
      odd = combine(odd, term(start + N, Vector<T>{}));
    }
    even = combine(even, odd);
    for (int lane = 0; lane < N; ++lane) result = combine(result, T(even[lane]));
  }
  for (; start < end; ++start) result = combine(result, term(start, T{}));
  return result;
}

template <class T, class Term>
SL_INLINE void fill(T* result, int64_t start, int64_t end, const Term& term) {
  for (; start + kLanes<T> <= end; start += kLanes<T>) {
    write(result + start, term(start, Vector<T>{}));
  }
  // Pinned, or the compiler vectorises this again.
  for (; start < end; ++start) *pinned(result + start) = term(start, T{});
}

#define SL_TERM(expression) [=](int64_t k, auto zero) SL_INLINE_LAMBDA { return expression; }
#define SL_AT(array) read<decltype(zero)>(array + k)
constexpr auto kAdd = [](auto a, auto b) { return a + b; };
constexpr auto kLarger = [](auto a, auto b) { return a > b ? a : b; };

template <class T>
void softmax(const Group& group, T factor, const T* values, T* weights) {
  constexpr T kLowest = sizeof(T) == 4 ? -__FLT_MAX__ : -__DBL_MAX__;  // -∞ less this is no NaN
  for (int64_t row = 0; row < group.rows; ++row) {
    const int64_t start = group.starts[row], end = group.ends[row];
    // Stored first: an FMA would subtract the largest from a product that was not rounded as it is.
    const T* scores = factor == 1 ? values : weights;
    if (factor != 1) fill(weights, start, end, SL_TERM(factor * SL_AT(values)));
    const T largest = fold(start, end, kLowest, SL_TERM(SL_AT(scores)), kLarger);
    fill(weights, start, end, SL_TERM(SL_AT(scores) - largest));
  }
  // Across the rows, which in a graph are mostly shorter than a vector.
  if constexpr (sizeof(T) == 4) {
    for_spans<T, 1>(group.entries, [&](auto span) SL_INLINE_LAMBDA {
      T* const at = weights + span.first;
      span.store(at, 0, power_of_two(span.load(at, 0) * kLog2OfE));
    });
  } else {
    for (int64_t k = 0; k < group.entries; ++k) weights[k] = __builtin_exp(weights[k]);
  }
  for (int64_t row = 0; row < group.rows; ++row) {
    const int64_t start = group.starts[row], end = group.ends[row];
    const T sum = fold(start, end, T{}, SL_TERM(SL_AT(weights)), kAdd);
    const T inverse = sum == 0 ? 0 : 1 / sum;
    fill(weights, start, end, SL_TERM(SL_AT(weights) * inverse));
  }
}

template <class T>
void softmax_gradient(const Group& group, T factor, const T* weights, const T* upstream,
                      T* gradient) {
  for (int64_t row = 0; row < group.rows; ++row) {
    const int64_t start = group.starts[row], end = group.ends[row];
    const T mean = fold(start, end, T{}, SL_TERM(SL_AT(weights) * SL_AT(upstream)), kAdd);
    fill(gradient, start, end, SL_TERM(factor * SL_AT(weights) * (SL_AT(upstream) - mean)));
  }
}

template <class T>
void extremes(const Group& group, T sign, const T* values, const Rows<T>& left,
              const Rows<T>& right, Entry<T>* chosen) {
  using Entries = Vector<Entry<T>>;
  for (int64_t row = 0; row < group.rows; ++row) {
    const int64_t start = group.starts[row], end = group.ends[row];
    for_spans<T, 4>(left.width, [&](auto span) SL_INLINE_LAMBDA {
      const ByEntry<T> inputs(group, right, span.first);
      Vector<T> best[decltype(span)::kVectors];
      Entries entry = splat<Entry<T>>(start < end ? group.first_entry + start : -1);
      Entries best_entry[decltype(span)::kVectors];
      SL_EACH_VECTOR(v) {
        best[v] = splat<T>(start < end ? -__builtin_inf() : sign * 0);
        best_entry[v] = entry;
      }
      for (int64_t k = start; k < end; ++k, entry += 1) {
        const T* const input = inputs[k];
        const Vector<T> value = splat(sign * values[k]);
        SL_EACH_VECTOR(v) {
          const Vector<T> term = value * span.load(input, v);
          const auto wins = (term > best[v]) | (term != term);
          best[v] = wins ? term : best[v];
          best_entry[v] = wins ? entry : best_entry[v];
        }
      }
      const int64_t at = (group.first_row + row) * left.stride + span.first;
      SL_EACH_VECTOR(v) span.store(left.data + at, v, sign * best[v]);
      const Span<Entry<T>, decltype(span)::kCount> places{span.first, span.rest};
      SL_EACH_VECTOR(v) places.store(chosen + at, v, best_entry[v]);
    });
  }
}

template <class T>
constexpr TypedKernels<T> typed_kernels() {
  return {multiply<T>, add_transposed<T>, sample<T>, softmax<T>, softmax_gradient<T>, extremes<T>};
}

}  // namespace

namespace tables {
extern const Kernels SL_ISA;
constexpr Kernels SL_ISA = {typed_kernels<float>(), typed_kernels<double>()};
}  // namespace tables
}  // namespace sl::heads
