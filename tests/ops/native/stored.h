// Test data in any of the kernels' dtypes, allocated to the byte so that a sanitizer sees overruns.
#pragma once

#include <cmath>
#include <cstring>
#include <vector>

#include "../../../csrc/api.h"

class Stored {
 public:
  Stored(int dtype, int64_t count)
      : dtype_(dtype),
        size_(dtype == SL_FLOAT64 ? 8 : dtype == SL_FLOAT32 ? 4 : 2),
        bytes_(count * size_, 0x7b) {}

  void* data() { return bytes_.data(); }
  int64_t count() const { return bytes_.size() / size_; }

  // Small integers are exact in every dtype, and so are their sums in float32.
  void set(int64_t at, int value) {
    const double wide = value;
    const float single = value;
    uint32_t bits;
    std::memcpy(&bits, &single, 4);
    uint16_t half = bits >> 16;
    if (dtype_ == SL_FLOAT16 && value) {
      half = (bits >> 16 & 0x8000) | ((bits & 0x7fffffff) - (112 << 23)) >> 13;
    }
    const void* from = size_ == 8 ? (void*)&wide : size_ == 4 ? (void*)&single : (void*)&half;
    std::memcpy(&bytes_[at * size_], from, size_);
  }

  double get(int64_t at) const {
    if (size_ == 8) return read<double>(at);
    if (size_ == 4) return read<float>(at);
    const int half = read<uint16_t>(at), fraction_bits = dtype_ == SL_FLOAT16 ? 10 : 7;
    const int exponent = (half & 0x7fff) >> fraction_bits, bias = dtype_ == SL_FLOAT16 ? 15 : 127;
    const int fraction = (half & ((1 << fraction_bits) - 1)) | (exponent > 0) << fraction_bits;
    return std::ldexp(half >> 15 ? -fraction : fraction, exponent - bias - fraction_bits);
  }

  // Whether element `at` is `exact`, rounded once to this dtype.
  bool holds(int64_t at, double exact) const {
    const int digits = dtype_ == SL_BFLOAT16 ? 8 : dtype_ == SL_FLOAT16 ? 11 : 24;
    int exponent;
    const double rounded = std::nearbyint(std::ldexp(std::frexp(exact, &exponent), digits));
    return get(at) == std::ldexp(rounded, exponent - digits);
  }

 private:
  template <class T>
  T read(int64_t at) const {
    T value;
    std::memcpy(&value, &bytes_[at * size_], sizeof value);
    return value;
  }

  int dtype_;
  int size_;
  std::vector<unsigned char> bytes_;
};
