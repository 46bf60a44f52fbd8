// The caller's steps, checked, with those added that prepare a product's input.
#pragma once

#include <vector>

#include "matrix.h"

namespace sl::fused {

enum {
  kRound = SL_STEP_KIND_COUNT,  // to bytes, with a scale for each position and tile
  kRange,                       // of each position, from which a whole sample's scale is made
  kSpread,                      // to planes; its `other` is the range, if they hold bytes
};

struct Step : sl_step {
  int64_t last_use;      // the last step that reads the result
  int64_t first_affine;  // where its scales, and then its shifts, lie among those of a call

  bool has_window() const { return window.kernel[0]; }
  bool has_epilogue() const { return kind >= SL_MAP && kind <= SL_PRODUCT; }
  bool holds_bytes() const { return matrix && matrix->is_int8; }
};

}  // namespace sl::fused

struct sl_program {
  sl_program(const sl_step* given, int64_t count);

  // Each epilogue's terms as one scale and one shift for each feature.
  void fold_terms(const sl_call& call, float* affine) const;

  const sl::fused::Kernels* kernels;
  std::vector<sl::fused::Step> steps;
  int64_t affine_count = 0;

 private:
  void check(const sl::fused::Step& step) const;
  sl_operand prepared_input(const sl::fused::Step& user);
  sl_operand add(const sl_step& step);
};
