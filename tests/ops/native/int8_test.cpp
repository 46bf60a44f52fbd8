// Runs the integer kernels against plain integer loops, without Python.
#include "cases.h"
#include "int8_packing.h"

namespace {

// Inputs are integers, and each group of them holds a ±127 or only zeros. Its scale is then 1, and
// quantising is exact.
struct Int8Case {
  int dtype = one_of<int>({SL_FLOAT32, SL_FLOAT32, SL_BFLOAT16, SL_FLOAT16});
  // With these, every product is as large as it can be, and has the same sign.
  int extreme_weight = one_of({0, 0, 0, -128, 127}), extreme_input = one_of({0, 0, -127, 127});
  Packed matrix;
  int bias_dtype = below(2) ? dtype : SL_FLOAT32;
  Stored bias;
  bool has_bias = below(4);
  std::vector<float> scales;

  Int8Case(int64_t rows, int64_t cols)
      : matrix(below(SL_LAYOUT_COUNT), rows, cols, one_of({0.0, 0.02, 0.3, 0.5, 1.0}), generator,
               [&] { return extreme_weight ? extreme_weight : below(256) - 128; }),
        bias(random_values(bias_dtype, rows)) {
    // These keep a result within float16's range.
    while (int64_t(scales.size()) < rows) scales.push_back(one_of({0x1p-10f, -0x1p-11f}));
  }

  int32_t run(int64_t width, Stored& in, Stored& out, const sl_convolution* convolution) {
    const sl_int8_product product{one_of({1, 2, 3, 8, 48}),
                                  dtype,
                                  bias_dtype,
                                  matrix.rows,
                                  matrix.cols,
                                  width,
                                  int64_t(matrix.bytes.size()),
                                  matrix.bytes.data(),
                                  scales.data(),
                                  has_bias ? bias.data() : nullptr,
                                  in.data(),
                                  out.data(),
                                  convolution};
    return sl_int8_multiply(&product);
  }

  // Sums of groups are exact integers. Adding them up rounds as float32 does.
  void check(const Stored& out, int64_t at, int64_t feature, const int* inputs) {
    float total = 0;
    for (int64_t first = 0; first < matrix.cols; first += matrix.group) {
      int32_t sum = 0;
      for (int64_t col = first; col < std::min(first + matrix.group, matrix.cols); ++col) {
        sum += inputs[col] * matrix.signs[col] * matrix.weights[feature * matrix.cols + col];
      }
      total += sum;
    }
    const float result = total * scales[feature] + float(has_bias ? bias.get(feature) : 0);
    // Below this, float16 has fewer digits than `holds` assumes.
    expect(out.holds(at, result) || (dtype == SL_FLOAT16 && std::abs(result) < 0x1p-14f),
           "a result differs from the integer oracle");
  }

  // Whatever the bytes, a call returns, and a sanitizer sees it stay in bounds.
  void run_spoilt(int64_t width, Stored& in, Stored& out, const sl_convolution* convolution) {
    std::vector<char>& bytes = matrix.bytes;
    const int64_t reach = one_of<int64_t>({64, int64_t(bytes.size()), int64_t(bytes.size())});
    for (int64_t count = one_of<int64_t>({1, reach / 8}); count > 0; --count) {
      bytes[below(reach)] = one_of<int64_t>({255, below(256)});
    }
    const bool is_cut = below(4) == 0;
    if (is_cut)
      bytes = std::vector<char>(bytes.begin(), bytes.begin() + 1 + below(bytes.size() - 1));
    const int32_t status = run(width, in, out, convolution);
    expect(status == SL_OK || status == SL_BAD_INDICES, "spoilt bytes gave another status");
  }

  void run_linear(int64_t width) {
    const int64_t rows = matrix.rows, cols = matrix.cols;
    std::vector<int> inputs(width * cols);
    for (int& input : inputs) input = extreme_input ? extreme_input : below(255) - 127;
    Stored in(dtype, width * cols), out(dtype, width * rows);
    for (int64_t row = 0; row < width && !extreme_input; ++row) {
      for (int64_t first = 0; first < cols; first += matrix.group) {
        inputs[row * cols + first + below(std::min(matrix.group, cols - first))] =
            one_of({-127, 127});
      }
    }
    for (int64_t at = 0; at < width * cols; ++at) in.set(at, inputs[at]);
    expect(run(width, in, out, nullptr) == SL_OK, "a product was refused");
    for (int64_t at = 0; at < width * rows; ++at)
      check(out, at, at % rows, &inputs[at / rows * cols]);
    run_spoilt(width, in, out, nullptr);
    ++case_number;
  }

  void run_convolution(sl_convolution c, int64_t channels) {
    const int64_t in_count =
        lay_out(c.input, c.batch, channels * c.groups, below(2), below(3) == 0);
    Stored in(dtype, in_count), out(dtype, lay_out(c.output, c.batch, matrix.rows, below(2), 0));
    for (int64_t at = 0; at < in_count; ++at) {
      in.set(at, extreme_input ? extreme_input : 127 * (below(3) - 1));
    }
    expect(run(0, in, out, &c) == SL_OK, "a convolution was refused");
    const int64_t* sizes = c.output.sizes;
    std::vector<int> patch(matrix.cols);
    for (int64_t row = 0; row < c.batch * sizes[0] * sizes[1] * sizes[2] * c.groups; ++row) {
      int64_t rest = row / c.groups, position[3], to = 0;
      for (int axis = 2; axis >= 0; rest /= sizes[axis--]) {
        position[axis] = rest % sizes[axis];
        to += position[axis] * c.output.strides[2 + axis];
      }
      const int64_t group = row % c.groups, features = matrix.rows / c.groups;
      for (int64_t col = 0; col < matrix.cols; ++col) {
        int64_t place = col / channels;
        int64_t from = rest * c.input.strides[0];
        from += (group * channels + col % channels) * c.input.strides[1];
        bool is_inside = true;
        for (int axis = 2; axis >= 0; place /= c.kernel[axis--]) {
          const int64_t index = position[axis] * c.stride[axis] - c.padding[axis] +
                                place % c.kernel[axis] * c.dilation[axis];
          is_inside &= index >= 0 && index < c.input.sizes[axis];
          from += index * c.input.strides[2 + axis];
        }
        patch[col] = is_inside ? in.get(from) : 0;
      }
      for (int64_t feature = group * features; feature < (group + 1) * features; ++feature) {
        const int64_t at = to + rest * c.output.strides[0] + feature * c.output.strides[1];
        check(out, at, feature, patch.data());
      }
    }
    run_spoilt(0, in, out, &c);
    ++case_number;
  }

  // Sets the strides, and returns the number of elements that they span.
  static int64_t lay_out(sl_images& images, int64_t batch, int64_t channels, bool channels_last,
                         int gap) {
    const int64_t sizes[] = {batch, channels, images.sizes[0], images.sizes[1], images.sizes[2]};
    const int orders[2][5] = {{4, 3, 2, 1, 0}, {1, 4, 3, 2, 0}};
    int64_t stride = 1, span = 1;
    for (int dim : orders[channels_last]) {
      images.strides[dim] = stride;
      span += (sizes[dim] - 1) * stride;
      stride *= sizes[dim] + gap;
    }
    return span;
  }
};

void run_convolution(int axes) {
  sl_convolution c{};
  c.batch = 1 + below(3);
  c.groups = one_of({1, 1, 2, 5});
  int64_t places = 1;
  for (int axis = 0; axis < 3; ++axis) {
    const bool is_used = axis >= 3 - axes;
    places *= c.kernel[axis] = is_used ? 1 + below(3) : 1;
    c.stride[axis] = is_used ? one_of({1, 1, 2, 3}) : 1;
    c.dilation[axis] = is_used ? one_of({1, 1, 2}) : 1;
    c.padding[axis] = is_used ? below(3) : 0;
    const int64_t extent = (c.kernel[axis] - 1) * c.dilation[axis] + 1;
    c.input.sizes[axis] = is_used ? extent + below(axes == 1 ? 150 : axes == 2 ? 12 : 3) : 1;
    const int64_t padded = c.input.sizes[axis] + c.padding[axis] + (is_used ? below(3) : 0);
    c.output.sizes[axis] = (padded - extent) / c.stride[axis] + 1;
  }
  const int64_t channels = 1 + below(one_of({4, 40}));
  Int8Case(c.groups * (1 + below(24)), channels * places).run_convolution(c, channels);
}

}  // namespace

int main() {
  sl_use_parallel_for(thread_for_each);
  for (int set = 0; sl_instruction_set(set); ++set) {
    expect(sl_use_instruction_set(set) == SL_OK, "a listed instruction set was refused");
    const int first = case_number;
    for (int small = 0; small < 400; ++small) {
      const int64_t width = one_of<int64_t>({1, 1 + below(16), 1 + below(150)});
      Int8Case(1 + below(50), 1 + below(300)).run_linear(width);
    }
    for (int repeat = 0; repeat < 10; ++repeat) {
      Int8Case(600 + below(600), 1 + below(200)).run_linear(one_of({1, 40}));  // many blocks
      Int8Case(20, 3000).run_linear(one_of({2, 33}));                          // many groups
      Int8Case(33, 70).run_linear(300 + below(600));                           // many panels
    }
    for (int small = 0; small < 150; ++small) run_convolution(1 + small % 3);
    std::printf("int8 on %s: %d cases passed\n", sl_instruction_set(set), case_number - first);
  }
}
