// Checks a call, and shares its heads and rows among the threads.
#include "api.h"

#include <cstring>

#include "../machine.h"
#include "../pattern.h"
#include "kernels.h"

namespace sl::heads {
namespace {

// Each operation's stacks: v for values, and for dense ones a letter that equal widths share. It is
// a capital if the stack has a row for each column. The results follow the colon.
constexpr const char* kSignatures[SL_HEADS_OPERATION_COUNT] = {
    "vA:a", "va:A", "aA:v", "v:v", "vv:v", "vA:aa", "vAaa:vA", "aAB:b", "aABb:aAB"};

template <class T>
class Job {
 public:
  Job(const sl_heads& call, const TypedKernels<T>& kernels)
      : call_(call), kernels_(kernels), csr_(call.pattern->view(call.crow, call.col)) {
    const double cycles = (4 + check_stacks() / 8.0) * (csr_.nnz + csr_.rows + csr_.cols);
    workers_ = workers_for(cycles * call.count, call.threads);
  }

  void run() const {
    const T factor = call_.factor;
    switch (call_.operation) {
      case SL_HEADS_MULTIPLY:
        return for_all_groups([&](int64_t head, const Group& group) {
          kernels_.multiply(group, values(0, head, group), rows(2, head), rows(1, head));
        });
      case SL_HEADS_MULTIPLY_TRANSPOSED:
        return multiply_transposed();
      case SL_HEADS_SAMPLE:
        return for_all_groups([&](int64_t head, const Group& group) {
          kernels_.sample(group, values(2, head, group), rows(0, head), rows(1, head));
        });
      case SL_HEADS_SOFTMAX:
        return for_all_groups([&](int64_t head, const Group& group) {
          kernels_.softmax(group, factor, values(0, head, group), values(1, head, group));
        });
      case SL_HEADS_SOFTMAX_GRADIENT:
        return for_all_groups([&](int64_t head, const Group& group) {
          kernels_.softmax_gradient(group, factor, values(0, head, group), values(1, head, group),
                                    values(2, head, group));
        });
      case SL_HEADS_EXTREMES:
        return for_all_groups([&](int64_t head, const Group& group) {
          kernels_.extremes(group, factor, values(0, head, group), rows(2, head), rows(1, head),
                            rows<Entry<T>>(3, head).data);
        });
      case SL_HEADS_EXTREMES_GRADIENT:
        if (call_.stacks[4].data) extremes_value_gradient();
        if (call_.stacks[5].data) extremes_input_gradient();
        return;
      case SL_HEADS_ATTENTION:
        return for_all_groups([&](int64_t head, const Group& group) {
          const Scratch scratch(Scratch::kDots, (group.entries + 1) * sizeof(T));
          kernels_.multiply(group, weigh(head, group, scratch), rows(3, head), rows(2, head));
        });
      default:
        return attention_gradient();
    }
  }

 private:
  // Gives the sum of the dense stacks' widths.
  int64_t check_stacks() const {
    int64_t widths[2] = {}, total = 0;
    const sl_stack* stack = call_.stacks;
    bool is_result = false;
    for (const char* kind = kSignatures[call_.operation]; *kind; ++kind) {
      if (*kind == ':') {
        is_result = true;
        continue;
      }
      const sl_stack& s = *stack++;
      if (!s.data && is_result && call_.operation == SL_HEADS_EXTREMES_GRADIENT) continue;
      require(s.data && is_size(s.width) && s.head_stride >= 0 && s.row_stride >= 0);
      const int64_t height = *kind == 'v' ? csr_.nnz : *kind >= 'a' ? csr_.rows : csr_.cols;
      if (is_result || *kind == 'v') require(s.row_stride == s.width || height == 1);
      if (is_result) prefer_huge_pages(s.data, call_.count * height * s.width * sizeof(T));
      if (*kind == 'v') continue;
      int64_t& width = widths[*kind == 'b' || *kind == 'B'];
      require(width == 0 || width == s.width);
      total += width = s.width;
    }
    return total;
  }

  template <class Element = T>
  Rows<Element> rows(int index, int64_t head) const {
    const sl_stack& s = call_.stacks[index];
    return {static_cast<Element*>(s.data) + head * s.head_stride, s.row_stride, s.width};
  }

  T* values(int index, int64_t head, const Group& group) const {
    return rows(index, head).data + group.first_entry;
  }

  static void clear(const Rows<T>& matrix, int64_t first, int64_t end) {
    std::memset(matrix.data + first * matrix.width, 0, (end - first) * matrix.width * sizeof(T));
  }

  // Calls work(head, part), and checks the indices along the way.
  template <class Work>
  void for_parts(int64_t parts, const Work& work) const {
    IndexCheck check(csr_);
    run_tasks(workers_, call_.count * parts, [&](int64_t task) {
      check.add_share(call_.count * parts, task);
      work(task / parts, task % parts);
    });
    check.require_match(*call_.pattern);
  }

  // The offsets are read once and made to rise, whatever they hold.
  template <class Work>
  void for_groups(int64_t begin, int64_t end, const Work& work) const {
    for (Group group; begin < end; begin += kGroupRows) {
      group.first_row = begin;
      group.rows = std::min<int64_t>(kGroupRows, end - begin);
      group.first_entry = row_start(csr_, begin);
      group.entries = 0;
      for (int64_t row = 0; row < group.rows; ++row) {
        group.starts[row] = group.entries;
        const int64_t next = row_start(csr_, begin + row + 1) - group.first_entry;
        group.ends[row] = group.entries = std::max(group.entries, next);
      }
      group.col = csr_.col + group.first_entry;
      group.last_column = csr_.cols - 1;
      work(group);
    }
  }

  // For work that writes only what belongs to a group's rows.
  template <class Work>
  void for_all_groups(const Work& work) const {
    const int64_t parts = divide_up(workers_ > 1 ? 4 * workers_ : 1, call_.count);
    const std::vector<int64_t> cuts = balanced_rows(csr_, parts, 4);
    for_parts(parts, [&](int64_t head, int64_t part) {
      for_groups(cuts[part], cuts[part + 1], [&](const Group& group) { work(head, group); });
    });
  }

  // Each part owns some columns, and finds their entries in every row. That needs no transpose.
  void multiply_transposed() const {
    const int64_t parts = divide_up(workers_, call_.count);
    for_parts(parts, [&](int64_t head, int64_t part) {
      const int64_t first = share(csr_.cols, parts, part), end = share(csr_.cols, parts, part + 1);
      clear(rows(2, head), first, end);
      for_groups(0, csr_.rows, [&](Group& group) {
        for (int64_t row = 0; row < group.rows; ++row) {
          const int32_t *from = group.col + group.starts[row], *to = group.col + group.ends[row];
          if (part > 0) from = std::lower_bound(from, to, first);
          if (part < parts - 1) to = std::lower_bound(from, to, end);
          group.starts[row] = from - group.col;
          group.ends[row] = to - group.col;
        }
        kernels_.add_transposed(group, values(0, head, group), rows(1, head), rows(2, head));
      });
    });
  }

  // Calls work(entry, its column, j, the output's gradient) for the elements [first, end) of a row.
  template <class Work>
  void for_chosen(int64_t head, int64_t row, int64_t first, int64_t end, const Work& work) const {
    const Rows<Entry<T>> chosen = rows<Entry<T>>(2, head);
    const Rows<T> upstream = rows(3, head);
    const Csr csr = csr_;
    for (int64_t j = first; j < end; ++j) {
      const uint64_t entry = chosen.data[row * chosen.stride + j];
      if (entry >= uint64_t(csr.nnz)) continue;
      const int64_t column = std::min<uint32_t>(csr.col[entry], csr.cols - 1);
      work(entry, column, j, upstream.data[row * upstream.stride + j]);
    }
  }

  void extremes_value_gradient() const {
    for_all_groups([&](int64_t head, const Group& group) {
      const Rows<T> input = rows(1, head), sums = rows(4, head);
      clear(sums, group.first_entry, group.first_entry + group.entries);
      for (int64_t row = group.first_row; row < group.first_row + group.rows; ++row) {
        for_chosen(head, row, 0, input.width, [=](int64_t k, int64_t column, int64_t j, T grad) {
          sums.data[k] += grad * input.data[column * input.stride + j];
        });
      }
    });
  }

  // Each part owns some cache lines of every row.
  void extremes_input_gradient() const {
    constexpr int64_t kLine = kLineBytes / sizeof(T);
    const int64_t width = call_.stacks[1].width, lines = divide_up(width, kLine);
    const int64_t parts = std::min(divide_up(workers_, call_.count), lines);
    for_parts(parts, [&](int64_t head, int64_t part) {
      const int64_t first = share(lines, parts, part) * kLine;
      const int64_t end = std::min(share(lines, parts, part + 1) * kLine, width);
      T *const factors = rows(0, head).data, *const sums = rows(5, head).data;
      for (int64_t column = 0; column < csr_.cols; ++column) {
        std::memset(sums + column * width + first, 0, (end - first) * sizeof(T));
      }
      for (int64_t row = 0; row < csr_.rows; ++row) {
        for_chosen(head, row, first, end, [=](int64_t k, int64_t column, int64_t j, T grad) {
          sums[column * width + j] += grad * factors[k];
        });
      }
    });
  }

  T* weigh(int64_t head, const Group& group, const Scratch& scratch) const {
    T* const weights = reinterpret_cast<T*>(scratch.data());
    kernels_.sample(group, weights, rows(0, head), rows(1, head));
    kernels_.softmax(group, call_.factor, weights, weights);
    return weights;
  }

  // The weights are computed again. Where a head has several parts, each but the first sums the
  // gradients of the keys and values in a copy, so there are fewer copies than threads.
  void attention_gradient() const {
    const int64_t parts = std::max<int64_t>(workers_ / call_.count, 1);
    const std::vector<int64_t> cuts = balanced_rows(csr_, parts, 4);
    const int64_t key_width = call_.stacks[1].width, both = key_width + call_.stacks[2].width;
    const Buffer<T> copies(call_.count * (parts - 1) * csr_.cols * both);
    const auto sums_of = [&](int index, int64_t head, int64_t part) {
      Rows<T> sums = rows(index, head);
      const int64_t at = (head * (parts - 1) + part - 1) * both + (index == 5 ? 0 : key_width);
      if (part > 0) sums.data = copies.data() + at * csr_.cols;
      return sums;
    };
    for_parts(parts, [&](int64_t head, int64_t part) {
      const Rows<T> of_keys = sums_of(5, head, part), of_values = sums_of(6, head, part);
      clear(of_keys, 0, csr_.cols);
      clear(of_values, 0, csr_.cols);
      for_groups(cuts[part], cuts[part + 1], [&](const Group& group) {
        const Scratch scratch(Scratch::kDots, (2 * group.entries + 1) * sizeof(T));
        T *const weights = weigh(head, group, scratch), *const of_scores = weights + group.entries;
        kernels_.sample(group, of_scores, rows(3, head), rows(2, head));
        kernels_.softmax_gradient(group, call_.factor, weights, of_scores, of_scores);
        kernels_.multiply(group, of_scores, rows(4, head), rows(1, head));
        kernels_.add_transposed(group, of_scores, rows(0, head), of_keys);
        kernels_.add_transposed(group, weights, rows(3, head), of_values);
      });
    });
    if (parts == 1) return;
    for_parts(parts, [&](int64_t head, int64_t share_index) {
      for (const int index : {5, 6}) {
        const Rows<T> sums = rows(index, head);
        const int64_t first = share(csr_.cols * sums.width, parts, share_index);
        const int64_t end = share(csr_.cols * sums.width, parts, share_index + 1);
        for (int64_t part = 1; part < parts; ++part) {
          const T* const copy = sums_of(index, head, part).data;
          for (int64_t at = first; at < end; ++at) sums.data[at] += copy[at];
        }
      }
    });
  }

  const sl_heads& call_;
  const TypedKernels<T>& kernels_;
  Csr csr_;
  int workers_;
};

}  // namespace
}  // namespace sl::heads

int32_t sl_run_heads(const sl_heads* call) {
  using namespace sl;
  return guarded([&] {
    require(call && call->pattern && call->crow && call->col);
    require(is_size(call->threads) && is_size(call->count));
    require(call->operation >= 0 && call->operation < SL_HEADS_OPERATION_COUNT);
    const heads::Kernels& kernels = *active_instruction_set().heads;
    if (call->dtype == SL_FLOAT64) return heads::Job<double>(*call, kernels.doubles).run();
    require(call->dtype == SL_FLOAT32);
    heads::Job<float>(*call, kernels.floats).run();
  });
}
