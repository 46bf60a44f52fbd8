// Finds a panel's inputs, in a matrix or in images, and has them quantised in the order wanted.
#include <cstring>
#include <numeric>
#include <vector>

#include "../workers.h"
#include "product.h"

namespace sl::int8 {
namespace {

constexpr int64_t kPadding = -1;

int64_t places_of(const sl_convolution& c) { return c.kernel[0] * c.kernel[1] * c.kernel[2]; }

// Output positions that follow each other along the last axis, from the panel's row `row` on.
struct Line {
  int row, count;
  int64_t base;       // the offset of the image's first channel in this group
  int64_t origin[3];  // where the first position's kernel begins in the input
};

// No line crosses a multiple of `cut` rows.
std::vector<Line> lines_of(const sl_convolution& c, int64_t first_channel, int64_t first, int count,
                           int cut) {
  std::vector<Line> lines;
  lines.reserve(32);
  const int64_t* sizes = c.output.sizes;
  int64_t position[3], image = first;
  for (int axis = 2; axis >= 0; image /= sizes[axis--]) position[axis] = image % sizes[axis];
  for (int row = 0; row < count;) {
    Line line{row,
              int(std::min<int64_t>({count - row, cut - row % cut, sizes[2] - position[2]})),
              image * c.input.strides[0] + first_channel * c.input.strides[1],
              {}};
    for (int axis = 0; axis < 3; ++axis)
      line.origin[axis] = position[axis] * c.stride[axis] - c.padding[axis];
    lines.push_back(line);
    row += line.count;
    position[2] += line.count;
    for (int axis = 2; axis >= 0 && position[axis] == sizes[axis]; position[axis--] = 0) {
      ++(axis ? position[axis - 1] : image);
    }
  }
  return lines;
}

// Calls visit(place, row, count, offset) for each place in the kernel and each line, with the part
// of the line that sees the input there and not its padding.
template <class Visit>
void for_each_run(const sl_convolution& c, const Line* lines, const Line* end, const Visit& visit) {
  const int64_t *sizes = c.input.sizes, *strides = c.input.strides + 2, stride = c.stride[2];
  int64_t place = 0;
  for (int64_t i = 0; i < c.kernel[0]; ++i) {
    for (int64_t j = 0; j < c.kernel[1]; ++j) {
      for (int64_t k = 0; k < c.kernel[2]; ++k, ++place) {
        for (const Line* line = lines; line < end; ++line) {
          const int64_t z = line->origin[0] + i * c.dilation[0];
          const int64_t y = line->origin[1] + j * c.dilation[1];
          if (z < 0 || z >= sizes[0] || y < 0 || y >= sizes[1]) continue;
          int64_t x = line->origin[2] + k * c.dilation[2];
          int row = line->row, count = line->count;
          for (; count && x < 0; x += stride) ++row, --count;
          while (count && x + (count - 1) * stride >= sizes[2]) --count;
          if (count)
            visit(place, row, count, line->base + z * strides[0] + y * strides[1] + x * strides[2]);
        }
      }
    }
  }
}

int64_t step_of(const sl_convolution& c) { return c.stride[2] * c.input.strides[4]; }

// One vector's worth of rows, for the way from one order to the other.
class Staging {
 public:
  Staging(const Panel& like, int lanes)
      : scratch_(Scratch::kEntries, like.groups * lanes * (like.group + sizeof(float))),
        panel_(like) {
    panel_.count = panel_.room = lanes;
    panel_.group_bytes = lanes * like.group;
    panel_.bytes = scratch_.data();
    panel_.scales = reinterpret_cast<float*>(panel_.bytes + like.groups * panel_.group_bytes);
  }

  const Panel& panel() const { return panel_; }

 private:
  Scratch scratch_;
  Panel panel_;
};

// row_at(row) gives a contiguous row, which need only last until the next is asked for.
template <class RowAt>
void quantize_rows(const Product& product, Order order, const Panel& panel, const RowAt& row_at) {
  const auto quantize_row = product.kernels.formats[product.given.dtype].quantize_row;
  const Matrix& matrix = product.matrix;
  if (order == Order::kRows) {
    for (int row = 0; row < panel.count; ++row) quantize_row(row_at(row), matrix, panel, row);
    return;
  }
  const int lanes = product.kernels.lanes;
  const Staging staging(panel, lanes);
  // Lanes past the last row repeat it, since leftovers might be slow denormals.
  for (int row = 0; row < panel.room; ++row) {
    if (row < std::max(panel.count, lanes)) {
      quantize_row(row_at(std::min(row, panel.count - 1)), matrix, staging.panel(), row % lanes);
    }
    if (row % lanes == lanes - 1) product.kernels.to_quads(staging.panel(), panel, row / lanes);
  }
}

// With channels side by side, a patch is a few copies.
void quantize_channels(const Product& product, const std::vector<Line>& lines, Order order,
                       const Panel& panel) {
  const sl_convolution& c = *product.given.convolution;
  const int64_t places = places_of(c), size = element_bytes(product), step = step_of(c);
  const int64_t channels = product.matrix.cols / places;
  std::vector<int64_t> offsets(panel.count * places, kPadding);
  for_each_run(c, lines.data(), lines.data() + lines.size(),
               [&](int64_t place, int row, int count, int64_t offset) {
                 for (int i = 0; i < count; ++i)
                   offsets[(row + i) * places + place] = offset + i * step;
               });
  const char* in = static_cast<const char*>(product.given.in);
  const Buffer<char> patch(places * channels * size);
  quantize_rows(product, order, panel, [&](int row) -> const char* {
    const int64_t* offset = offsets.data() + row * places;
    for (int64_t place = 0, count; place < places; place += count) {
      char* to = patch.data() + place * channels * size;
      count = 1;
      if (offset[place] == kPadding) {
        std::memset(to, 0, channels * size);
        continue;
      }
      while (place + count < places && offset[place + count] == offset[place] + count * channels)
        ++count;
      if (count == places) return in + *offset * size;
      std::memcpy(to, in + offset[place] * size, count * channels * size);
    }
    return patch.data();
  });
}

// Each lane of a vector is an output position, so neighbours in the image load together.
void quantize_lanes(const Product& product, const std::vector<Line>& lines, Order order,
                    const Panel& panel) {
  const sl_convolution& c = *product.given.convolution;
  const int lanes = product.kernels.lanes, vectors = panel.room / lanes;
  const int64_t places = places_of(c), channels = product.matrix.cols / places, apart = step_of(c);
  const int step = apart == 2 ? 2 : 1;
  std::vector<Piece> pieces;
  pieces.reserve(lines.size() * places);
  std::vector<int64_t> firsts(vectors * places + 1);
  const Line *next = lines.data(), *const end = next + lines.size();
  for (int v = 0; v < vectors; ++v) {
    const Line* const begin = next;
    while (next < end && next->row < (v + 1) * lanes) ++next;
    for_each_run(c, begin, next, [&](int64_t place, int row, int count, int64_t offset) {
      int64_t& made = firsts[v * places + place + 1];
      const int together = apart == step ? count : 1;
      for (int i = 0, lane = row - v * lanes; i < count; i += together, lane += together) {
        const Piece piece{offset + i * apart - lane * step, ((1u << together) - 1) << lane};
        if (made && pieces.back().offset == piece.offset) {
          pieces.back().lanes |= piece.lanes;
        } else {
          pieces.push_back(piece);
          ++made;
        }
      }
    });
  }
  std::partial_sum(firsts.begin(), firsts.end(), firsts.begin());

  int64_t extent = 1 + (c.batch - 1) * c.input.strides[0];
  extent += (channels * c.groups - 1) * c.input.strides[1];
  for (int axis = 0; axis < 3; ++axis)
    extent += (c.input.sizes[axis] - 1) * c.input.strides[2 + axis];
  const auto quantize_patches = product.kernels.formats[product.given.dtype].quantize_patches;
  const auto patches = [&](int vector) {
    return Patches{product.given.in,      extent, channels,      c.input.strides[1],
                   product.matrix.cols,   step,   pieces.data(), firsts.data() + vector * places,
                   product.matrix.factors};
  };
  if (order != Order::kRows) {
    for (int64_t group = 0; group < panel.groups; ++group) {
      for (int v = 0; v < vectors; ++v) quantize_patches(patches(v), group, panel, v);
    }
    return;
  }
  const Staging staging(panel, lanes);
  Panel rows = panel;
  for (int v = 0; v < vectors; ++v, rows.bytes += lanes * rows.group, rows.scales += lanes) {
    for (int64_t group = 0; group < panel.groups; ++group) {
      quantize_patches(patches(v), group, staging.panel(), 0);
    }
    product.kernels.to_rows(staging.panel(), 0, rows);
  }
}

}  // namespace

void quantize(const Product& product, int64_t convolution_group, int64_t first_row, Order order,
              const Panel& panel) {
  const int64_t cols = product.matrix.cols;
  if (const sl_convolution* c = product.given.convolution) {
    const int64_t channels = cols / places_of(*c);
    const int lanes = product.kernels.lanes;
    const auto lines = lines_of(*c, convolution_group * channels, first_row, panel.count, lanes);
    const bool by_lanes = c->input.strides[1] != 1 || channels < lanes;
    (by_lanes ? quantize_lanes : quantize_channels)(product, lines, order, panel);
  } else {
    const int64_t row_bytes = cols * element_bytes(product);
    const char* in = static_cast<const char*>(product.given.in) + first_row * row_bytes;
    quantize_rows(product, order, panel, [&](int row) { return in + row * row_bytes; });
  }
  if (order == Order::kColumns) product.kernels.to_columns(panel);
}

}  // namespace sl::int8
