// The packed layouts, written a byte at a time and apart from the package's own packer.
#pragma once

#include <cstring>
#include <random>
#include <vector>

#include "../../../csrc/int8/api.h"

// A random matrix that suits a layout. `draw()` gives each kept weight.
struct Packed {
  int layout;
  int64_t rows, cols, group;
  std::vector<int8_t> weights;  // rows × cols
  std::vector<int> signs;       // the inputs' factors, which are ±1 so that rounding stays exact
  std::vector<char> bytes;

  template <class Draw>
  Packed(int layout, int64_t rows, int64_t cols, double density, std::mt19937& random, Draw draw)
      : layout(layout), rows(rows), cols(cols), group(layout < SL_BLOCKS ? 64 : 128) {
    weights.resize(rows * cols);
    const auto keep = [&](int64_t row, int64_t col) -> int8_t {
      return row < rows && col < cols ? weights[row * cols + col] = draw() : 0;
    };
    for (int64_t row = 0; row < rows; row += 16) {
      if (layout >= SL_BLOCKS) append<int64_t>(starts_, values_.size());
      for (int64_t col = 0; col < cols; col += group) {
        if (layout >= SL_BLOCKS) add_masked(row, col, density, random, keep);
        if (layout < SL_BLOCKS) add_fixed(row, col, random, keep);
      }
    }
    const bool has_factors = random() % 2;
    const int64_t tag = has_factors ? SL_INT8_TAG_WITH_FACTORS : SL_INT8_TAG;
    append(bytes, sl_int8_header{tag, layout, rows, cols, int64_t(values_.size()), {}});
    for (int64_t col = 0; col < cols || col % group; ++col) {
      signs.push_back(has_factors && random() % 2 ? -1 : 1);
      if (has_factors) append<float>(bytes, signs.back());
    }
    for (const auto* section : {&index_, &sums_, &starts_, &values_}) {
      bytes.insert(bytes.end(), section->begin(), section->end());
    }
    bytes.resize(bytes.size() + 64);
    bytes.shrink_to_fit();
  }

 private:
  template <class T>
  static void append(std::vector<char>& to, T value) {
    to.resize(to.size() + sizeof value);
    std::memcpy(&to[to.size() - sizeof value], &value, sizeof value);
  }

  template <class Keep>
  void add_fixed(int64_t row, int64_t col, std::mt19937& random, const Keep& keep) {
    const int kept = layout == SL_DENSE ? 16 : layout == SL_8_OF_16 ? 8 : 4;
    const size_t values = values_.size(), index = index_.size();
    values_.resize(values + kept * 64);
    index_.resize(index + (kept < 16 ? kept * 32 : 0));
    for (int i = 0; i < 16; ++i) {
      for (int window = 0; window < 4; ++window) {
        for (int position = 0, slot = 0; position < 16; ++position) {
          if (int(random() % (16 - position)) >= kept - slot) continue;
          const int step = window * kept / 4 + slot / 4, byte = 4 * i + slot++ % 4;
          values_[values + step * 64 + byte] = keep(row + i, col + 16 * window + position);
          if (kept < 16) index_[index + step / 2 * 64 + byte] |= position << step % 2 * 4;
        }
      }
    }
  }

  template <class Keep>
  void add_masked(int64_t row, int64_t col, double density, std::mt19937& random,
                  const Keep& keep) {
    const int unit = layout == SL_BLOCKS ? 4 : 1;
    int16_t negative_sums[16] = {};
    for (int i = 0; i < 16; ++i) {
      int16_t sum = 0;
      for (int bit = 0; bit < 128 / unit; ++bit) {
        if (bit % 8 == 0) index_.push_back(0);
        if (row + i >= rows || col + bit * unit >= cols || random() >= density * 0x1p32) continue;
        index_.back() |= 1 << bit % 8;
        for (int j = 0; j < unit; ++j) {
          const int8_t weight = keep(row + i, col + bit * unit + j);
          values_.push_back(weight);
          sum += weight;
          if (weight < 0) negative_sums[i] += weight;
        }
      }
      append(sums_, sum);
    }
    for (int i = 0; i < 16 && unit == 4; ++i) append(sums_, negative_sums[i]);
  }

  std::vector<char> index_, sums_, starts_, values_;
};
