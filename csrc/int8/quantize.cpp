// Finds a panel's inputs, in a matrix or in images, and has them quantised in the order wanted.
#include <cstring>
#include <vector>

#include "../workers.h"
#include "product.h"

namespace sl::int8 {
namespace {

constexpr int64_t kPadding = -1;

int64_t places_of(const sl_convolution& c) { return c.kernel[0] * c.kernel[1] * c.kernel[2]; }

// For each of `count` output positions and each place in the kernel, the offset of the group's
// first channel in the input, or kPadding.
std::vector<int64_t> offsets_of(const sl_convolution& c, int64_t first_channel, int64_t first,
                                int count) {
  std::vector<int64_t> offsets(count * places_of(c), kPadding);
  const int64_t *sizes = c.input.sizes, *strides = c.input.strides + 2;
  int64_t position[3], image = first;
  for (int axis = 2; axis >= 0; --axis) {
    position[axis] = image % c.output.sizes[axis];
    image /= c.output.sizes[axis];
  }
  int64_t* to = offsets.data();
  for (int row = 0; row < count; ++row) {
    const auto at = [&](int axis, int64_t place) {
      return position[axis] * c.stride[axis] - c.padding[axis] + place * c.dilation[axis];
    };
    const auto is_inside = [&](int axis, int64_t index) {
      return uint64_t(index) < uint64_t(sizes[axis]);
    };
    const int64_t base = image * c.input.strides[0] + first_channel * c.input.strides[1];
    for (int64_t i = 0; i < c.kernel[0]; ++i) {
      for (int64_t j = 0; j < c.kernel[1]; ++j, to += c.kernel[2]) {
        if (!is_inside(0, at(0, i)) || !is_inside(1, at(1, j))) continue;
        const int64_t line = base + at(0, i) * strides[0] + at(1, j) * strides[1];
        for (int64_t k = 0, x = at(2, 0), end = c.kernel[2]; k < end; ++k, x += c.dilation[2]) {
          if (is_inside(2, x)) to[k] = line + x * strides[2];
        }
      }
    }
    int axis = 2;
    for (; axis >= 0 && ++position[axis] == c.output.sizes[axis]; --axis) position[axis] = 0;
    if (axis < 0) ++image;
  }
  return offsets;
}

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
  const int64_t cols = product.matrix.cols;
  if (order == Order::kRows) {
    for (int row = 0; row < panel.count; ++row) quantize_row(row_at(row), cols, panel, row);
    return;
  }
  const int lanes = product.kernels.lanes;
  const Staging staging(panel, lanes);
  // Lanes past the last row repeat it, since leftovers might be slow denormals.
  for (int row = 0; row < panel.room; ++row) {
    if (row < std::max(panel.count, lanes)) {
      quantize_row(row_at(std::min(row, panel.count - 1)), cols, staging.panel(), row % lanes);
    }
    if (row % lanes == lanes - 1) product.kernels.to_quads(staging.panel(), panel, row / lanes);
  }
}

// Each lane of a vector is an output position, so neighbours in the image load together.
void quantize_lanes(const Product& product, const std::vector<int64_t>& offsets, Order order,
                    const Panel& panel) {
  const sl_convolution& c = *product.given.convolution;
  const int lanes = product.kernels.lanes, vectors = divide_up(panel.room, lanes);
  const int64_t places = places_of(c), channels = product.matrix.cols / places;
  const int step = c.stride[2] * c.input.strides[4] == 2 ? 2 : 1;
  std::vector<Piece> pieces;
  std::vector<int64_t> firsts{0};
  pieces.reserve(2 * vectors * places);
  firsts.reserve(vectors * places + 1);
  for (int first = 0; first < panel.room; first += lanes) {
    for (int64_t place = 0; place < places; ++place) {
      Piece piece{0, 0};
      for (int lane = 0; lane < std::min(lanes, panel.count - first); ++lane) {
        const int64_t offset = offsets[(first + lane) * places + place];
        if (offset == kPadding) continue;
        if (offset - lane * step != piece.offset) {
          if (piece.lanes) pieces.push_back(piece);
          piece = {offset - lane * step, 0};
        }
        piece.lanes |= 1u << lane;
      }
      if (piece.lanes) pieces.push_back(piece);
      firsts.push_back(pieces.size());
    }
  }

  int64_t extent = 1 + (c.batch - 1) * c.input.strides[0];
  extent += (channels * c.groups - 1) * c.input.strides[1];
  for (int axis = 0; axis < 3; ++axis)
    extent += (c.input.sizes[axis] - 1) * c.input.strides[2 + axis];
  const auto quantize_patches = product.kernels.formats[product.given.dtype].quantize_patches;
  const auto patches = [&](int vector) {
    return Patches{product.given.in,    extent, channels,      c.input.strides[1],
                   product.matrix.cols, step,   pieces.data(), firsts.data() + vector * places};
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
  const char* in = static_cast<const char*>(product.given.in);
  const int64_t size = element_bytes(product), cols = product.matrix.cols;
  if (const sl_convolution* c = product.given.convolution) {
    const int64_t places = places_of(*c), channels = cols / places;
    const auto offsets = offsets_of(*c, convolution_group * channels, first_row, panel.count);
    if (c->input.strides[1] != 1 || channels < product.kernels.lanes) {
      quantize_lanes(product, offsets, order, panel);
    } else {
      const Buffer<char> patch(cols * size);
      quantize_rows(product, order, panel, [&](int row) -> const char* {
        const int64_t* offset = offsets.data() + row * places;
        if (places == 1 && *offset != kPadding) return in + *offset * size;
        for (char* to = patch.data(); to < patch.data() + cols * size; to += channels * size) {
          if (*offset == kPadding) std::memset(to, 0, channels * size);
          if (*offset != kPadding) std::memcpy(to, in + *offset * size, channels * size);
          ++offset;
        }
        return patch.data();
      });
    }
  } else {
    quantize_rows(product, order, panel,
                  [&](int row) { return in + (first_row + row) * cols * size; });
  }
  if (order == Order::kColumns) product.kernels.to_columns(panel);
}

}  // namespace sl::int8
