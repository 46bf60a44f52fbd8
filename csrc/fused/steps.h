// Run one step on a part of some samples.
#pragma once

#include "program.h"

namespace sl::fused {

// Where a result lies, in floats. One that never leaves its thread holds a single panel.
struct Place {
  int64_t offset;
  bool is_private;
};

// Some samples on their way through a program.
struct Batch {
  const sl_program& program;
  const sl_call& call;
  const float* affine;
  int64_t first_sample, samples;
  std::vector<Place> places = {};
  float* shared = nullptr;

  int64_t line() const { return program.kernels->lanes * kPanelVectors; }
  const int64_t* size(const Step& step) const { return call.spaces + 2 * step.space; }
  int64_t length(const Step& step) const { return size(step)[0] * size(step)[1]; }
  // The pieces of a step that need nothing of each other: panels, or for planes the samples.
  int64_t pieces(const Step& step) const;
  int64_t floats(const Step& step, bool is_private) const;
  // Roughly, for a piece.
  double cycles(const Step& step) const;
};

// Part `part` of `parts` divides the features of a piece.
struct Task {
  int64_t piece, part, parts;
  float* own;  // the thread's private results
};

void run_step(const Batch& batch, int64_t number, const Task& task);

}  // namespace sl::fused
