#include "program.h"

#include <cmath>

#include "../machine.h"
#include "../workers.h"

using namespace sl;
using namespace sl::fused;

sl_program::sl_program(const sl_step* given, int64_t count)
    : kernels(active_instruction_set().fused) {
  std::vector<int64_t> numbers;
  for (const sl_step* next = given; next != given + count; ++next) {
    Step step{*next, 0, 0};
    for (sl_operand* operand : {&step.input, &step.keys, &step.values, &step.other}) {
      if (!operand->features) continue;
      require(size_t(operand->step) < numbers.size());
      const Step& source = steps[operand->step = numbers[operand->step]];
      require(is_size(operand->first, 0) && is_size(operand->features) && source.kind != SL_STORE);
      require(operand->first + operand->features <= source.features);
    }
    check(step);
    if (step.has_window() || step.holds_bytes()) step.input = prepared_input(step);
    numbers.push_back(add(step).step);
  }
}

void sl_program::check(const Step& s) const {
  const auto space_of = [&](const sl_operand& operand) { return steps[operand.step].space; };
  require(s.kind >= 0 && s.kind < SL_STEP_KIND_COUNT && is_size(s.features) && s.space >= 0);
  require((s.kind == SL_LOAD) == !s.input.features && (s.kind == SL_PRODUCT) == bool(s.matrix));
  require(s.has_window() ? s.matrix || s.kind == SL_MAX_POOL : s.kind != SL_MAX_POOL);
  require(s.kind == SL_LOAD || s.has_window() || space_of(s.input) == s.space);
  require(!s.other.features || (s.other.features == s.features && space_of(s.other) == s.space));
  require(uint64_t(s.term_count) <= SL_MAX_TERMS && uint64_t(s.mask_count) <= SL_MAX_MASKS);
  const sl_window& w = s.window;
  for (int axis = 0; s.has_window() && axis < 2; ++axis) {
    require(is_size(w.kernel[axis]) && is_size(w.stride[axis]) && is_size(w.dilation[axis]));
    require(is_size(w.padding[axis], 0) && is_size(w.kernel[axis] * w.dilation[axis]));
  }
  if (s.matrix) {
    require(&s.matrix->kernels == kernels && s.matrix->rows == s.features);
    require(s.matrix->channels == s.input.features);
    require(s.matrix->taps == (s.has_window() ? w.kernel[0] * w.kernel[1] : 1));
  } else if (s.kind == SL_ATTENTION) {
    require(s.keys.features == s.input.features && s.values.features == s.features);
    require(s.heads > 0 && s.input.features % s.heads == 0 && s.features % s.heads == 0);
    require(space_of(s.keys) == space_of(s.values));
  } else {
    require(s.kind == SL_LOAD || s.input.features == s.features);
  }
}

sl_operand sl_program::prepared_input(const Step& user) {
  sl_step step{};
  step.input = user.input, step.matrix = user.matrix, step.space = steps[user.input.step].space;
  if (!user.has_window()) {
    for (int64_t at = user.input.step + 1; at < int64_t(steps.size()); ++at) {
      const Step& earlier = steps[at];  // query, key and value share their bytes
      if (earlier.kind == kRound && earlier.input.step == user.input.step &&
          earlier.input.first == user.input.first &&
          earlier.matrix->factors == user.matrix->factors) {
        return {at, 0, earlier.features};
      }
    }
    step.kind = kRound, step.features = user.matrix->lines + 2 * user.matrix->tiles;
    return add(step);
  }
  step.kind = kRange, step.features = 2;
  if (user.holds_bytes()) step.other = add(step);
  step.kind = kSpread, step.space = user.space, step.window = user.window;
  step.features = divide_up(user.input.features, user.holds_bytes() ? 4 : 1);
  step.constant = user.kind == SL_MAX_POOL ? -INFINITY : 0;
  return add(step);
}

sl_operand sl_program::add(const sl_step& given) {
  const int64_t number = steps.size();
  steps.push_back({given, number, affine_count});
  if (steps.back().has_epilogue()) affine_count += 2 * given.features;
  for (const sl_operand& operand : {given.input, given.keys, given.values, given.other}) {
    if (operand.features) steps[operand.step].last_use = number;
  }
  return {number, 0, given.features};
}

void sl_program::fold_terms(const sl_call& call, float* affine) const {
  for (const Step& step : steps) {
    if (!step.has_epilogue()) continue;
    const int64_t count = step.features;
    float *const scales = affine + step.first_affine, *const shifts = scales + count;
    std::fill_n(scales, count, 1.0f), std::fill_n(shifts, count, 0.0f);
    for (const sl_term* term = step.terms; term != step.terms + step.term_count; ++term) {
      const float constant = term->constant;
      const float* const vector = term->vector < 0 ? nullptr : call.vectors[term->vector];
      const auto for_each = [&](const auto& apply) {
        for (int64_t i = 0; i < count; ++i) apply(i, vector ? vector[i] + constant : constant);
      };
      const auto multiply = [&](int64_t i, float x) { scales[i] *= x, shifts[i] *= x; };
      if (term->kind == SL_ADD) for_each([&](int64_t i, float x) { shifts[i] += x; });
      if (term->kind == SL_SUBTRACT) for_each([&](int64_t i, float x) { shifts[i] -= x; });
      if (term->kind == SL_MULTIPLY) for_each(multiply);
      if (term->kind == SL_DIVIDE_BY_ROOT) {
        for_each([&](int64_t i, float x) { multiply(i, 1 / std::sqrt(x)); });
      }
    }
  }
}
