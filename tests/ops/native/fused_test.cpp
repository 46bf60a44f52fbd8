// Runs programs of the fused kernels against plain loops in double precision, without Python.
#include "../../../csrc/fused/api.h"
#include "cases.h"

namespace {

// Samples × positions × features, with the features first or last in memory.
struct Values {
  int64_t samples, positions, features;
  bool is_features_last = below(2);
  std::vector<float> data = std::vector<float>(samples * positions * features, NAN);

  sl_tensor tensor() {
    const int64_t position = is_features_last ? features : 1;
    return {data.data(), {positions * features, 0, position, is_features_last ? 1 : positions}};
  }

  float& at(int64_t sample, int64_t position, int64_t feature) {
    const sl_tensor t = tensor();
    return t.data[sample * t.strides[0] + position * t.strides[2] + feature * t.strides[3]];
  }

  template <class Body>
  void for_each(const Body& body) {
    for (int64_t i = 0; i < samples * positions * features; ++i) {
      const int64_t sample = i / features / positions, position = i / features % positions;
      body(at(sample, position, i % features), sample, position, i % features);
    }
  }
};

float uniform() { return below(2001) / 1000.0f - 1; }

std::vector<float> random_floats(int64_t count) {
  std::vector<float> result(count);
  for (float& each : result) each = uniform();
  return result;
}

Values random_input(int64_t samples, int64_t positions, int64_t features) {
  Values values{samples, positions, features};
  values.data = random_floats(values.data.size());
  return values;
}

struct Program {
  std::vector<sl_step> steps;
  std::vector<sl_tensor> tensors;
  std::vector<const float*> vectors;

  sl_step begin(int64_t kind, int64_t space, int64_t features, sl_operand input = {}) {
    sl_step step{};
    step.kind = kind, step.space = space, step.features = features, step.input = input;
    step.activation = {-INFINITY, INFINITY, {}};
    return step;
  }

  sl_operand add(const sl_step& step) {
    steps.push_back(step);
    return {int64_t(steps.size()) - 1, 0, step.features};
  }

  int64_t vector(const std::vector<float>& values) {
    vectors.push_back(values.data());
    return vectors.size() - 1;
  }

  sl_operand copy(int64_t kind, int64_t space, Values& values, sl_operand input = {}) {
    sl_step step = begin(kind, space, values.features, input);
    step.tensor = tensors.size();
    tensors.push_back(values.tensor());
    return add(step);
  }

  void run(int64_t samples, const std::vector<int64_t>& spaces) {
    sl_program* program;
    expect(sl_program_create(steps.data(), steps.size(), &program) == SL_OK, "refused steps");
    const sl_call call{one_of({1, 2, 3, 16}), samples, spaces.data(), tensors.data(),
                       vectors.data()};
    expect(sl_program_run(program, &call) == SL_OK, "a program failed");
    sl_program_destroy(program);
    steps.back().input.step = steps.size() - 1;
    expect(sl_program_create(steps.data(), steps.size(), &program) == SL_BAD_ARGUMENT,
           "a step may read its own result");
    ++case_number;
  }
};

struct Geometry {
  sl_window window{{1, 1}, {1, 1}, {1, 1}, {0, 0}};
  std::vector<int64_t> sizes{1 + below(3), 1 + below(70), 0, 0};  // the input's, then the output's

  explicit Geometry(bool has_window) {
    for (int axis = 0; axis < 2; ++axis) {
      if (has_window) {
        window.kernel[axis] = 1 + below(3), window.stride[axis] = 1 + below(3);
        window.dilation[axis] = 1 + below(2), window.padding[axis] = below(3);
        sizes[axis] = 5 + below(axis ? 40 : 6);
      }
      const int64_t reach = (window.kernel[axis] - 1) * window.dilation[axis];
      sizes[2 + axis] =
          (sizes[axis] + 2 * window.padding[axis] - reach - 1) / window.stride[axis] + 1;
    }
  }

  int64_t taps() const { return window.kernel[0] * window.kernel[1]; }

  // The input's position, or -1 in the padding.
  int64_t source(int64_t position, int64_t tap) const {
    const sl_window& w = window;
    const int64_t y =
        position / sizes[3] * w.stride[0] + tap / w.kernel[1] * w.dilation[0] - w.padding[0];
    const int64_t x =
        position % sizes[3] * w.stride[1] + tap % w.kernel[1] * w.dilation[1] - w.padding[1];
    return y < 0 || y >= sizes[0] || x < 0 || x >= sizes[1] ? -1 : y * sizes[1] + x;
  }
};

// An int8 case's inputs are zero or, once multiplied by their factors, all the same. They are then
// the two ends of the range of bytes, which is exact and gives the largest sums.
void run_product(int64_t rows, int64_t channels, bool has_window) {
  const Geometry g(has_window);
  const bool is_int8 = below(3), is_gated = below(3) == 0;
  const int64_t samples = 1 + below(rows * channels > 5000 ? 2 : 9), taps = g.taps();
  const int extreme = one_of({0, 0, 0, -128, 127}), percent = one_of({0, 10, 50, 100});
  std::vector<int8_t> weights(rows * taps * channels);
  std::vector<int32_t> crow{0}, col;
  std::vector<float> values, factors;
  for (int64_t row = 0; row < rows; ++row, crow.push_back(col.size())) {
    for (int64_t column = 0; column < channels * taps; ++column) {
      if (below(100) >= percent) continue;
      int8_t& weight = weights[(row * taps + column % taps) * channels + column / taps];
      weight = extreme ? extreme : below(256) - 128;
      col.push_back(column), values.push_back(weight);
    }
  }
  while (int64_t(factors.size()) < channels) factors.push_back(is_int8 ? one_of({1.0f, 0.25f}) : 1);
  Values input = random_input(samples, g.sizes[0] * g.sizes[1], channels);
  const float level = one_of({-0.5f, 2.0f});
  input.for_each([&](float& x, int64_t, int64_t, int64_t channel) {
    if (is_int8) x = x > -0.5f ? level / factors[channel] : 0;
  });
  Values other = random_input(samples, g.sizes[2] * g.sizes[3], rows);
  Values output{samples, other.positions, rows};
  const std::vector<float> shifts = random_floats(rows);

  const sl_matrix_source source{
      rows,           channels,    taps,       is_int8 ? weights.data() : nullptr,
      factors.data(), crow.data(), col.data(), int64_t(col.size())};
  sl_matrix* matrix;
  expect(sl_matrix_create(&source, &matrix) == SL_OK, "a matrix was refused");
  Program p;
  sl_step step = p.begin(SL_PRODUCT, has_window, rows, p.copy(SL_LOAD, 0, input));
  step.other = p.copy(SL_LOAD, has_window, other);
  step.matrix = matrix, step.vector = p.vector(values), step.term_count = 2;
  step.terms[0] = {SL_MULTIPLY, -1, 1 / 128.0}, step.terms[1] = {SL_ADD, p.vector(shifts), 0};
  if (has_window) step.window = g.window;
  if (is_gated) step.activation.gate[0] = 1;
  p.copy(SL_STORE, has_window, output, p.add(step));
  p.run(samples, g.sizes);
  sl_matrix_destroy(matrix);

  output.for_each([&](float result, int64_t sample, int64_t position, int64_t row) {
    if (rows * channels > 500 && below(8) && !std::isnan(result)) return;
    double sum = 0, size = 1;
    for (int64_t at = crow[row]; at < crow[row + 1]; ++at) {
      const int64_t from = g.source(position, col[at] % taps), channel = col[at] / taps;
      if (from >= 0) sum += values[at] / 128 * input.at(sample, from, channel) * factors[channel];
      size += std::abs(values[at]) / 64;
    }
    double right = sum + shifts[row] + other.at(sample, position, row);
    if (is_gated) right /= 1 + std::exp(-right);
    // The top of the range is a tenth of a step under the last byte.
    expect(std::abs(result - right) < 5e-4 * is_int8 * std::abs(sum) + 1e-6 * size,
           "wrong product");
  });
}

void run_pool() {
  const Geometry g(true);
  Values input = random_input(1 + below(5), g.sizes[0] * g.sizes[1], 1 + below(20));
  Values output{input.samples, g.sizes[2] * g.sizes[3], input.features};
  Program p;
  sl_step step = p.begin(SL_MAX_POOL, 1, input.features, p.copy(SL_LOAD, 0, input));
  step.window = g.window;
  p.copy(SL_STORE, 1, output, p.add(step));
  p.run(input.samples, g.sizes);
  output.for_each([&](float result, int64_t sample, int64_t position, int64_t feature) {
    float most = -INFINITY;
    for (int64_t tap = 0; tap < g.taps(); ++tap) {
      const int64_t from = g.source(position, tap);
      if (from >= 0) most = std::max(most, input.at(sample, from, feature));
    }
    expect(result == most, "wrong maximum");
  });
}

void run_norm() {
  const bool centres = below(2);
  Values input = random_input(1 + below(4), 1 + below(70), 2 + below(40));
  Values output{input.samples, input.positions, input.features};
  Program p;
  const int64_t kind = centres ? SL_LAYER_NORM : SL_RMS_NORM, count = input.features;
  sl_step step = p.begin(kind, 0, count, p.copy(SL_LOAD, 0, input));
  step.constant = 0.01;
  p.copy(SL_STORE, 0, output, p.add(step));
  p.run(input.samples, {1, input.positions});
  output.for_each([&](float result, int64_t sample, int64_t position, int64_t feature) {
    double mean = 0, variance = 0;
    for (int64_t i = 0; centres && i < count; ++i) mean += input.at(sample, position, i) / count;
    for (int64_t i = 0; i < count; ++i)
      variance += std::pow(input.at(sample, position, i) - mean, 2);
    const double right =
        (input.at(sample, position, feature) - mean) / std::sqrt(variance / count + 0.01);
    expect(std::abs(result - right) < 1e-5, "wrong norm");
  });
}

void run_attention(int64_t queries, int64_t keys) {
  const int64_t samples = 1 + below(4), heads = 1 + below(3), depth = 1 + below(11);
  const int64_t value_depth = 1 + below(11);
  Values query = random_input(samples, queries, heads * depth);
  Values both = random_input(samples, keys, heads * (depth + value_depth));
  Values output{samples, queries, heads * value_depth};
  Program p;
  sl_step step = p.begin(SL_ATTENTION, 0, output.features, p.copy(SL_LOAD, 0, query));
  const int64_t loaded = p.copy(SL_LOAD, 1, both).step;
  step.keys = {loaded, 0, query.features}, step.values = {loaded, query.features, output.features};
  step.heads = heads, step.constant = 1.5, step.mask_count = below(3);
  std::vector<float> masks[2];
  for (int i = 0; i < step.mask_count; ++i) {
    sl_tensor mask{};
    int64_t size = 1, axis = 3;
    for (const int64_t count : {keys, queries, heads, samples}) {
      if (below(3)) mask.strides[axis] = size, size *= count;
      --axis;
    }
    masks[i] = random_floats(size);
    for (float& each : masks[i]) each = each < -0.5f ? -INFINITY : each < 0 ? 0 : each;
    mask.data = masks[i].data(), step.masks[i] = p.tensors.size();
    p.tensors.push_back(mask);
  }
  p.copy(SL_STORE, 0, output, p.add(step));
  p.run(samples, {1, queries, 1, keys});
  output.for_each([&](float result, int64_t sample, int64_t position, int64_t feature) {
    if (below(8) && !std::isnan(result)) return;
    const int64_t head = feature / value_depth;
    double total = 0, sum = 0;
    for (int64_t key = 0; key < keys; ++key) {
      double score = 0;
      for (int64_t at = head * depth; at < (head + 1) * depth; ++at) {
        score += 1.5 * query.at(sample, position, at) * both.at(sample, key, at);
      }
      for (int i = 0; i < step.mask_count; ++i) {
        const auto& [data, strides] = p.tensors[step.masks[i]];
        score += data[sample * strides[0] + head * strides[1] + position * strides[2] +
                      key * strides[3]];
      }
      total += std::exp(score),
          sum += std::exp(score) * both.at(sample, key, query.features + feature);
    }
    expect(std::abs(result - (total ? sum / total : 0)) < 1e-5, "wrong attention");
  });
}

}  // namespace

int main() {
  sl_use_parallel_for(thread_for_each);
  for (int index = 0; sl_instruction_set(index); ++index) {
    expect(sl_use_instruction_set(index) == SL_OK, "a listed instruction set was refused");
    const int first = case_number;
    for (int small = 0; small < 60; ++small) {
      run_product(1 + below(40), 1 + below(40), false);
      run_product(1 + below(20), 1 + below(20), true);
      run_pool(), run_norm();
      run_attention(1 + below(80), one_of({1 + below(20), 1 + below(300)}));
    }
    for (int large = 0; large < 4; ++large) {
      run_product(1 + below(150), 700 + below(1000), false);  // many tiles
      run_product(700 + below(200), 1 + below(30), false);    // many blocks
      run_product(1 + below(150), 100 + below(100), true);
    }
    std::printf("%s: %d fused cases passed\n", sl_instruction_set(index), case_number - first);
  }
}
