// Shares a product among threads, and picks the kernel for each panel.
#include "product.h"

#include <numeric>
#include <optional>
#include <vector>

#include "../machine.h"
#include "../workers.h"

namespace sl::int8 {
namespace {

int round_up(int count, int multiple) { return divide_up(count, multiple) * multiple; }

// Rows come in multiples of this in the order that suits many of them.
int rows_per_step(const Product& product) {
  return product.kernels.lanes * (product.matrix.layout == SL_BITMASK ? 4 : 1);
}

// Roughly, for one segment and `count` rows.
double cycles_by_row(const Product& product, int count) {
  const Kernels& kernels = product.kernels;
  const double dots = count * (kMaskedGroup / 4.0) / kernels.lanes * kernels.dot_cycles;
  return std::min<double>(count * kernels.expand_cycles,
                          kernels.expand_cycles + kRearrangeCycles + dots);
}

double cycles_by_feature(const Product& product, int count) {
  const Matrix& matrix = product.matrix;
  const double blocks = matrix.value_bytes / (4.0 * matrix.rows * matrix.groups);
  const int vectors = round_up(count, rows_per_step(product)) / product.kernels.lanes;
  const double dots = vectors * product.kernels.dot_cycles, ending = 12 + 2.5 * vectors;
  if (matrix.layout == SL_BLOCKS) return ending + blocks * (2 + dots);
  return ending + (blocks + 0.5) * (1.3 * vectors + dots);
}

// Every order gives the same result, to the last bit.
Order order_for(const Product& product, int count) {
  const sl_int8_layout layout = product.matrix.layout;
  if (!product.kernels.by_feature[layout]) return Order::kRows;
  if (cycles_by_row(product, count) < cycles_by_feature(product, count)) return Order::kRows;
  return layout == SL_BITMASK ? Order::kColumns : Order::kQuads;
}

// All but its memory.
Panel panel_for(const Product& product, Order order, int count) {
  const Matrix& matrix = product.matrix;
  const int room =
      round_up(count, order == Order::kRows ? product.kernels.lanes : rows_per_step(product));
  const int columns = order == Order::kColumns ? product.kernels.group_columns : matrix.group;
  return {nullptr, nullptr, matrix.group, matrix.groups, room * columns, count, room};
}

struct Range {
  int64_t first, end;
};

// Where these results lie in the output, as far as the first row's image goes.
Runs runs_of(const Product& product, Range rows, Range features) {
  const int64_t size = element_bytes(product), plane = product.plane;
  const int64_t position = rows.first % plane, all = product.matrix.rows;
  const char* first = static_cast<const char*>(product.given.out) +
                      ((rows.first - position) * all + features.first * plane + position) * size;
  const int64_t row_count = rows.end - rows.first, feature_count = features.end - features.first;
  if (plane == 1) return {first, feature_count * size, all * size, row_count};
  return {first, std::min(row_count, plane - position) * size, plane * size, feature_count};
}

// Some rows of the input, quantised, and the memory for their sums.
class Rows {
 public:
  Rows(const Product& product, int64_t convolution_group, Range rows)
      : product_(product),
        rows_(rows),
        order_(order_for(product, rows.end - rows.first)),
        panel_(panel_for(product, order_, rows.end - rows.first)),
        bytes_(Scratch::kPanel, panel_.groups * panel_.group_bytes),
        scales_(Scratch::kSharedPanels, panel_.groups * panel_.room * sizeof(float)) {
    panel_.bytes = bytes_.data();
    panel_.scales = reinterpret_cast<float*>(scales_.data());
    quantize(product, convolution_group, rows.first, order_, panel_);
  }

  void multiply(Range features) const {
    const Matrix& matrix = product_.matrix;
    const Kernels& kernels = product_.kernels;
    const sl_int8_product& given = product_.given;
    const bool by_feature = order_ != Order::kRows;
    // By feature the sums lie in L2, and by row in L1. `finish` loads a little beyond them.
    const int64_t most =
        by_feature ? kMaxStrips : std::clamp(256 / panel_.count, 2, kMaxStrips) & -2;
    const int64_t stride = by_feature ? panel_.room : (most + 1) * kStripRows;
    const int64_t lines = by_feature ? (most + 2) * kStripRows : panel_.room + kernels.lanes;
    const Scratch block(Scratch::kBlock, lines * stride * sizeof(float));
    const Multiply kernel = (by_feature ? kernels.by_feature : kernels.by_row)[matrix.layout];
    for (int64_t first = features.first, end; first < features.end; first = end) {
      const int64_t strip = first / kStripRows;
      end = std::min(features.end, (strip + most) * kStripRows);
      Sums sums{reinterpret_cast<float*>(block.data()), stride, by_feature,
                runs_of(product_, rows_, {first, end})};
      const int strips = divide_up(end, kStripRows) - strip;
      require(kernel(matrix, strip, strips, panel_, sums), SL_BAD_INDICES);
      // A convolution's group may begin inside a strip.
      sums.data += first % kStripRows * (by_feature ? stride : 1);
      const Output output{given.out,   given.scales,   given.bias,  given.bias_dtype == SL_FLOAT32,
                          matrix.rows, product_.plane, rows_.first, panel_.count,
                          first,       end - first};
      kernels.formats[given.dtype].finish(sums, output);
    }
  }

 private:
  const Product& product_;
  Range rows_;
  Order order_;
  Panel panel_;
  Scratch bytes_, scales_;
};

}  // namespace

void multiply(const Product& product) {
  const Matrix& matrix = product.matrix;
  const int64_t width = product.width, groups = product.convolution_groups;
  // Reading the matrix from memory, multiplying, and quantising and storing.
  const double cycles = matrix.value_bytes / 2.0 + width * (matrix.value_bytes / 32.0) +
                        width * (groups * matrix.cols + matrix.rows) / 2.0;
  const int workers = workers_for(cycles, product.given.threads);

  prefer_huge_pages(product.given.out, width * matrix.rows * element_bytes(product));

  const int step = rows_per_step(product), most = kPanelVectors * product.kernels.lanes;
  const int64_t steps = divide_up(width, step);
  int64_t panels = divide_up(width, most);
  // Half a panel is still efficient, and threads that share a panel each quantise it.
  panels = std::max(panels, std::min(divide_up(workers, groups), width / (most / 2)));

  const int64_t features = matrix.rows / groups, strips = divide_up(features, kStripRows);
  const int64_t whole = panels * groups;
  const int64_t even_parts =
      std::min(workers / std::gcd<int64_t>(whole, workers), divide_up(4 * workers, whole));
  const int64_t spare_parts = workers > 1 ? strips / even_parts / kMaxStrips : 1;
  const int64_t parts = std::min(even_parts * std::max<int64_t>(spare_parts, 1), strips);
  const auto row_at = [&](int64_t panel) {
    return std::min(width, share(steps, panels, panel) * step);
  };
  const auto feature_at = [&](int64_t group, int64_t part) {
    return group * features + std::min(features, share(strips, parts, part) * kStripRows);
  };

  // A worker takes a run of pieces, so that it quantises a panel once and its neighbour in memory
  // is its own. Then it helps the others with theirs.
  struct alignas(kLineBytes) Taken {
    std::atomic<int64_t> count{0};
  };
  std::vector<Taken> taken(workers);
  run_tasks(workers, workers, [&](int64_t worker) {
    std::optional<Rows> rows;
    int64_t quantized = -1;
    for (int64_t turn = 0; turn < workers; ++turn) {
      const int64_t owner = (worker + turn) % workers;
      const int64_t first = share(whole * parts, workers, owner),
                    end = share(whole * parts, workers, owner + 1);
      // The first piece is left to its owner, who may only be waking up and has it in its caches.
      const auto next = [&] { return first + 1 + taken[owner].count++; };
      for (int64_t piece = turn ? next() : first; piece < end; piece = next()) {
        const int64_t part = piece % parts, group = piece / parts % groups;
        if (const int64_t panel = piece / parts / groups; piece / parts != quantized) {
          rows.emplace(product, group, Range{row_at(panel), row_at(panel + 1)});
          quantized = piece / parts;
        }
        rows->multiply({feature_at(group, part), feature_at(group, part + 1)});
      }
    }
  });
}

}  // namespace sl::int8
