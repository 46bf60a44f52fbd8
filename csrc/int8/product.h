// A checked product, as the driver and the reader of its inputs see it.
#pragma once

#include "kernels.h"

namespace sl::int8 {

struct Product {
  const sl_int8_product& given;
  const Kernels& kernels;
  Matrix matrix;
  int64_t width;  // the input's rows, or a convolution's output positions over all images
  int64_t plane;  // as in Output
  int64_t convolution_groups;
};

inline int64_t element_bytes(const Product& product) {
  return product.given.dtype == SL_FLOAT32 ? 4 : 2;
}

enum class Order { kRows, kQuads, kColumns };

// Quantises `panel.count` rows from `first_row` on. A convolution's row is the patch of one group
// of channels that one output position sees.
void quantize(const Product& product, int64_t convolution_group, int64_t first_row, Order order,
              const Panel& panel);

void multiply(const Product& product);

}  // namespace sl::int8
