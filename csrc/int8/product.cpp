// Shares a product among threads, and picks the kernel for each panel.
#include "product.h"

#include <numeric>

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

void multiply_panel(const Product& product, int64_t convolution_group, Range rows, Range features) {
  const Matrix& matrix = product.matrix;
  const Kernels& kernels = product.kernels;
  const sl_int8_product& given = product.given;
  const int count = rows.end - rows.first;
  const Order order = order_for(product, count);
  const bool by_feature = order != Order::kRows;
  const int room = round_up(count, by_feature ? rows_per_step(product) : kernels.lanes);

  const int64_t group_bytes =
      room * (order == Order::kColumns ? kernels.group_columns : matrix.group);
  const Scratch bytes(Scratch::kPanel, matrix.groups * group_bytes);
  const Scratch scales(Scratch::kSharedPanels, matrix.groups * room * sizeof(float));
  const Panel panel{bytes.data(), reinterpret_cast<float*>(scales.data()),
                    matrix.group, matrix.groups,
                    group_bytes,  count,
                    room};
  quantize(product, convolution_group, rows.first, order, panel);

  const int64_t most =
      by_feature ? kMaxStrips : std::clamp<int64_t>(256 / count, 2, kMaxStrips) & -2;
  const int64_t stride = by_feature ? room : (most + 1) * kStripRows;
  const int64_t floats =
      by_feature ? (most + 2) * kStripRows * room : (room + kernels.lanes) * stride;
  const Scratch block(Scratch::kBlock, floats * sizeof(float));
  Sums sums{reinterpret_cast<float*>(block.data()), stride, by_feature, {}};
  const Multiply kernel = (by_feature ? kernels.by_feature : kernels.by_row)[matrix.layout];
  for (int64_t first = features.first; first < features.end;) {
    const int64_t strip = first / kStripRows;
    const int64_t end = std::min(features.end, (strip + most) * kStripRows);
    sums.destination = runs_of(product, rows, {first, end});
    if (!kernel(matrix, strip, divide_up(end, kStripRows) - strip, panel, sums)) {
      throw Failure{SL_BAD_INDICES};
    }
    // A convolution's group may begin inside a strip.
    Sums wanted = sums;
    wanted.data += first % kStripRows * (by_feature ? stride : 1);
    const Output output{given.out,   given.scales,  given.bias, given.bias_dtype == SL_FLOAT32,
                        matrix.rows, product.plane, rows.first, count,
                        first,       end - first};
    kernels.formats[given.dtype].finish(wanted, output);
    first = end;
  }
}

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
  const int64_t parts = std::min(
      {workers / std::gcd<int64_t>(whole, workers), divide_up(4 * workers, whole), strips});
  run_tasks(workers, whole * parts, [&](int64_t task) {
    const int64_t part = task % parts, group = task / parts % groups, panel = task / parts / groups;
    const auto row_at = [&](int64_t index) {
      return std::min(width, share(steps, panels, index) * step);
    };
    const auto feature_at = [&](int64_t index) {
      return group * features + std::min(features, share(strips, parts, index) * kStripRows);
    };
    multiply_panel(product, group, {row_at(panel), row_at(panel + 1)},
                   {feature_at(part), feature_at(part + 1)});
  });
}

}  // namespace sl::int8
