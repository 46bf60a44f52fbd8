// A random convolution, and its three products against plain loops.
#pragma once

#include "cases.h"

struct Images {
  sl_images shape;
  int64_t channels;
  Stored stored;

  int64_t at(int64_t image, int64_t channel, const int64_t* point) const {
    const int64_t* strides = shape.strides;
    return image * strides[0] + channel * strides[1] + point[0] * strides[2] +
           point[1] * strides[3] + point[2] * strides[4];
  }

  std::vector<int> exact() const {
    std::vector<int> numbers(stored.count());
    for (size_t at = 0; at < numbers.size(); ++at) numbers[at] = stored.get(at);
    return numbers;
  }
};

// Contiguous, channels last or in any order. An operand may also have gaps and repeats.
inline Images random_images(int dtype, int64_t batch, int64_t channels, sl_images shape,
                            bool is_result) {
  const int64_t sizes[] = {batch, channels, shape.sizes[0], shape.sizes[1], shape.sizes[2]};
  int order[] = {4, 3, 2, 1, 0};
  if (below(2)) std::rotate(order, order + 3, order + 4);
  if (below(6) == 0) std::shuffle(order, order + 5, generator);
  const bool is_odd = !is_result && below(3) == 0;
  int64_t stride = is_odd ? one_of({1, 1, 2}) : 1, count = 1;
  for (const int axis : order) {
    shape.strides[axis] = is_odd && below(6) == 0 ? 0 : stride;
    count += (sizes[axis] - 1) * shape.strides[axis];
    stride = stride * sizes[axis] + (is_odd ? below(2) : 0);
  }
  return {shape, channels, random_values(dtype, count)};
}

inline sl_convolution random_convolution(int axes, int64_t longest) {
  sl_convolution c{1 + below(3), one_of({1, 1, 1, 2, 7}), {}, {}, {}, {}, {}, {}};
  for (int axis = 0; axis < 3; ++axis) {
    const bool is_used = axis >= 3 - axes;
    c.kernel[axis] = is_used ? one_of({1, 1, 2, 3, 3, 6 - axes}) : 1;
    c.stride[axis] = is_used ? one_of({1, 1, 1, 1, 2, 2, 3, 5}) : 1;
    c.dilation[axis] = is_used ? one_of({1, 1, 1, 2, 3, axes == 1 ? 200 : 1}) : 1;
    const int64_t gaps = c.dilation[axis] * (c.kernel[axis] - 1);
    c.padding[axis] = is_used ? one_of<int64_t>({0, gaps / 2, gaps / 2, below(5)}) : 0;
    const int64_t both = c.padding[axis] + (is_used && below(4) == 0 ? below(5) : c.padding[axis]);
    c.input.sizes[axis] = std::max<int64_t>(1, gaps + 1 - both) + (is_used ? below(longest) : 0);
    c.output.sizes[axis] = (c.input.sizes[axis] + both - gaps - 1) / c.stride[axis] + 1;
  }
  return c;
}

struct ConvolutionCase : Case {
  sl_convolution c;
  int64_t places, channels;

  // `inputs` and `outputs` count a group's channels.
  ConvolutionCase(const sl_convolution& c, int64_t inputs, int64_t outputs, int64_t row_length)
      : Case(outputs * c.groups, inputs * c.kernel[0] * c.kernel[1] * c.kernel[2], 0, row_length),
        c(c),
        places(cols / inputs),
        channels(inputs * c.groups) {}

  // Calls visit(entry, offset in the input, offset in the output) for each term of the sums.
  template <class Visit>
  void for_each_term(const Images& input, const Images& output, const Visit& visit) const {
    const int64_t* sizes = c.output.sizes;
    for (size_t k = 0; k < col.size(); ++k) {
      const int64_t channel = (row_of[k] / (rows / c.groups) * cols + col[k]) / places;
      const int64_t place[] = {col[k] % places / c.kernel[2] / c.kernel[1],
                               col[k] / c.kernel[2] % c.kernel[1], col[k] % c.kernel[2]};
      for (int64_t at = 0; at < sizes[0] * sizes[1] * sizes[2]; ++at) {
        const int64_t to[] = {at / sizes[2] / sizes[1], at / sizes[2] % sizes[1], at % sizes[2]};
        int64_t from[3];
        bool is_inside = true;
        for (int axis = 0; axis < 3; ++axis) {
          from[axis] = to[axis] * c.stride[axis] + place[axis] * c.dilation[axis] - c.padding[axis];
          is_inside &= from[axis] >= 0 && from[axis] < c.input.sizes[axis];
        }
        for (int64_t image = 0; is_inside && image < c.batch; ++image) {
          visit(k, input.at(image, channel, from), output.at(image, row_of[k], to));
        }
      }
    }
  }

  Images draw(sl_images& shape, int64_t count, bool is_result) {
    Images images = random_images(dtype, c.batch, count, shape, is_result);
    shape = images.shape;
    return images;
  }

  void convolve(bool transpose) {
    Images input = draw(c.input, channels, transpose), output = draw(c.output, rows, !transpose);
    Images &in = transpose ? output : input, &out = transpose ? input : output;
    Stored bias = random_values(dtype, rows);
    const bool has_bias = !transpose && below(2);
    const sl_dense from{in.stored.data(), 0, 0}, to{out.stored.data(), 0, 0};
    if (!gave_result(multiply(transpose, has_bias ? &bias : nullptr, from, to, &c))) return;
    const std::vector<int> given = in.exact(), weights = Images{{}, 0, values}.exact();
    std::vector<int> sums(out.stored.count());
    for_each_term(input, output, [&](size_t k, int64_t in_input, int64_t in_output) {
      sums[transpose ? in_input : in_output] +=
          weights[k] * given[transpose ? in_output : in_input];
    });
    for (size_t at = 0; at < sums.size(); ++at) {
      const double offset = has_bias ? bias.get(at / out.shape.strides[1] % rows) : 0;
      expect(out.stored.holds(at, sums[at] + offset), "wrong convolution");
    }
  }

  void sample() {
    Images input = draw(c.input, channels, false), output = draw(c.output, rows, false);
    Stored dots(dtype, col.size());
    const sl_product operands =
        product(dots, nullptr, {input.stored.data(), 0, 0}, {output.stored.data(), 0, 0}, &c);
    if (!gave_result(sl_sample(&operands))) return;
    const std::vector<int> left = output.exact(), right = input.exact();
    std::vector<int> sums(col.size());
    for_each_term(input, output, [&](size_t k, int64_t in_input, int64_t in_output) {
      sums[k] += left[in_output] * right[in_input];
    });
    for (size_t k = 0; k < col.size(); ++k) {
      expect(dots.holds(k, sums[k]), "wrong sampled convolution");
    }
  }

  void run_all() {
    convolve(false);
    convolve(true);
    sample();
  }
};
