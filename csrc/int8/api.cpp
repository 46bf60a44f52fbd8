// Checks the arguments and the packed matrix's header.
#include <cstring>

#include "../machine.h"
#include "../workers.h"
#include "product.h"

namespace sl::int8 {
namespace {

Matrix matrix_of(const sl_int8_product& given) {
  sl_int8_header header;
  require(given.packed_bytes >= int64_t{sizeof header}, SL_BAD_INDICES);
  std::memcpy(&header, given.packed, sizeof header);
  const bool has_factors = header.tag == SL_INT8_TAG_WITH_FACTORS;
  require((has_factors || header.tag == SL_INT8_TAG) && header.layout >= 0 &&
              header.layout < SL_LAYOUT_COUNT && header.rows == given.rows &&
              header.cols == given.cols,
          SL_BAD_INDICES);
  constexpr int kIndexBytes[] = {0, 256, 128, 64, 256}, kValueBytes[] = {1024, 512, 256, 0, 0};
  constexpr int kSumBytes[] = {0, 0, 0, 64, 32};
  const bool is_masked = kValueBytes[header.layout] == 0;
  Matrix matrix{};
  matrix.layout = static_cast<sl_int8_layout>(header.layout);
  matrix.group = is_masked ? kMaskedGroup : kFixedGroup;
  matrix.rows = header.rows;
  matrix.cols = header.cols;
  matrix.groups = divide_up(header.cols, matrix.group);
  matrix.value_bytes = header.value_bytes;
  const int64_t strips = divide_up(header.rows, kStripRows), chunks = strips * matrix.groups;
  require(header.value_bytes >= chunks * kValueBytes[header.layout], SL_BAD_INDICES);

  int64_t used = sizeof header;
  const auto section = [&](int64_t bytes) {
    require(bytes <= given.packed_bytes - used, SL_BAD_INDICES);
    used += bytes;
    return static_cast<const char*>(given.packed) + used - bytes;
  };
  if (has_factors) matrix.factors = section(matrix.groups * matrix.group * sizeof(float));
  matrix.index = section(chunks * kIndexBytes[header.layout]);
  matrix.sums = section(chunks * kSumBytes[header.layout]);
  matrix.starts = section(is_masked ? strips * sizeof(int64_t) : 0);
  matrix.values = section(header.value_bytes);
  section(kOverread);
  return matrix;
}

void add_convolution(const sl_convolution& c, Product& product) {
  const int64_t rows = product.matrix.rows;
  require(c.batch > 0 && c.groups > 0 && rows % c.groups == 0);
  require(c.input.strides[0] >= 0 && c.input.strides[1] >= 0);
  int64_t channels = product.matrix.cols, positions = 1;
  // The stride of an axis of size 1 means nothing.
  const bool channels_last = rows > 1 && c.output.strides[1] == 1;
  for (int axis = 2; axis >= 0; --axis) {
    require(is_size(c.kernel[axis]) && is_size(c.stride[axis]) && is_size(c.dilation[axis]) &&
            is_size(c.padding[axis], 0) && c.input.sizes[axis] > 0 && c.output.sizes[axis] > 0 &&
            c.input.strides[2 + axis] >= 0);
    require(channels % c.kernel[axis] == 0);
    channels /= c.kernel[axis];
    require(c.output.sizes[axis] == 1 ||
            c.output.strides[2 + axis] == positions * (channels_last ? rows : 1));
    positions *= c.output.sizes[axis];
  }
  require(channels_last || rows == 1 || c.output.strides[1] == positions);
  require(c.batch == 1 || c.output.strides[0] == rows * positions);
  product.width = c.batch * positions;
  product.plane = channels_last ? 1 : positions;
  product.convolution_groups = c.groups;
}

Product product_of(const sl_int8_product& given) {
  require(is_size(given.threads) && is_size(given.rows) && is_size(given.cols));
  require(as_dtype(given.dtype) != SL_FLOAT64);
  require(given.bias_dtype == given.dtype || given.bias_dtype == SL_FLOAT32);
  require(given.packed && given.scales && given.in && given.out);
  Product product{given, *active_instruction_set().int8, matrix_of(given), given.width, 1, 1};
  if (given.convolution) add_convolution(*given.convolution, product);
  require(product.width > 0);
  return product;
}

}  // namespace
}  // namespace sl::int8

int32_t sl_int8_multiply(const sl_int8_product* product) {
  return sl::guarded([&] {
    sl::require(product);
    sl::int8::multiply(sl::int8::product_of(*product));
  });
}
