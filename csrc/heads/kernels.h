// What the driver asks of an instruction set. As in ../kernels.h, only plain data belongs here.
#pragma once

#include <stdint.h>

#include <type_traits>

namespace sl::heads {

constexpr int kGroupRows = 16;

// Neighbouring rows of the pattern. Their entries are counted from the group's first, as are `col`
// and the values that go with it. The columns are untrusted.
struct Group {
  int64_t first_row, rows, first_entry, entries;
  int64_t starts[kGroupRows], ends[kGroupRows];
  const int32_t* col;
  uint32_t last_column;
};

template <class T>
struct Rows {
  T* data;
  int64_t stride, width;
};

template <class T>
using Entry = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

// `left` has a row for each row of the whole pattern, and `right` for each column.
template <class T>
struct TypedKernels {
  using Product = void (*)(const Group&, T* values, const Rows<T>& left, const Rows<T>& right);
  Product multiply;        // left = W × right
  Product add_transposed;  // right += Wᵀ × left
  Product sample;          // values = left × rightᵀ
  // In these two the result may be the last operand.
  void (*softmax)(const Group& group, T factor, const T* values, T* weights);
  void (*softmax_gradient)(const Group& group, T factor, const T* weights, const T* upstream,
                           T* gradient);
  // `chosen` is laid out like `left`.
  void (*extremes)(const Group& group, T sign, const T* values, const Rows<T>& left,
                   const Rows<T>& right, Entry<T>* chosen);
};

struct Kernels {
  TypedKernels<float> floats;
  TypedKernels<double> doubles;
};

}  // namespace sl::heads
