#include "steps.h"

#include <cmath>

#include "../workers.h"

namespace sl::fused {
namespace {

// Planes of all samples for each line, and then each sample's scale and offset.
struct PlaneLayout : Planes {
  int64_t sample_stride, line_stride, codings;

  PlaneLayout(const Batch& batch, const Step& spread) {
    window = &spread.window;
    for (int axis = 0; axis < 2; ++axis) {
      const int64_t reach = (window->kernel[axis] - 1) * window->dilation[axis];
      phases[axis] = std::min(window->stride[axis], reach + 1);
      size[axis] = batch.size(spread)[axis] + reach / window->stride[axis];
    }
    // Copies run over by up to a vector.
    sample_stride = phases[0] * phases[1] * size[0] * size[1] + batch.program.kernels->lanes;
    line_stride = sample_stride * batch.samples;
    codings = line_stride * spread.features;
  }

  std::vector<int64_t> tap_offsets() const {
    const int64_t *kernel = window->kernel, *stride = window->stride, plane = size[0] * size[1];
    std::vector<int64_t> offsets(kernel[0] * kernel[1]);
    for (int64_t column = 0, x = 0; column < kernel[1]; ++column, x += window->dilation[1]) {
      offsets[column] = x % stride[1] * plane + x / stride[1];
    }
    for (int64_t row = 1; row < kernel[0]; ++row) {
      const int64_t y = row * window->dilation[0];
      const int64_t start = y % stride[0] * phases[1] * plane + y / stride[0] * size[1];
      for (int64_t at = 0; at < kernel[1]; ++at)
        offsets[row * kernel[1] + at] = start + offsets[at];
    }
    return offsets;
  }
};

class Runner {
 public:
  Runner(const Batch& batch, int64_t number, const Task& task)
      : batch_(batch),
        steps_(batch.program.steps),
        step_(steps_[number]),
        kernels_(*batch.program.kernels),
        task_(task),
        line_(batch.line()),
        length_(batch.length(step_)),
        first_(task.piece * line_),
        count_(std::min(line_, batch.samples * length_ - first_)),
        vectors_(divide_up(count_, kernels_.lanes)),
        output_(step_.kind == kSpread ? whole({number, 0, 0}) : panel({number, 0, 0})) {}

  void run() {
    switch (step_.kind) {
      case SL_LOAD:
      case SL_STORE:
        return copy();
      case SL_MAP:
        return map();
      case SL_LAYER_NORM:
      case SL_RMS_NORM:
        return normalize();
      case SL_PRODUCT:
        return multiply();
      case SL_MAX_POOL:
        return pool();
      case SL_ATTENTION:
        return attend();
      case kRound:
        return round();
      case kRange:
        return find_range();
      case kSpread:
        return spread();
    }
  }

 private:
  struct Share {
    int64_t first, end;
  };

  Share share_of(int64_t count) const {
    return {share(count, task_.parts, task_.part), share(count, task_.parts, task_.part + 1)};
  }

  float* whole(const sl_operand& operand) const {
    const Place& place = batch_.places[operand.step];
    return (place.is_private ? task_.own : batch_.shared) + place.offset + operand.first * line_;
  }

  Panels panels(const sl_operand& operand) const {
    const bool is_private = batch_.places[operand.step].is_private;
    return {whole(operand), is_private ? 0 : steps_[operand.step].features * line_};
  }

  float* panel(const sl_operand& operand) const {
    return whole(operand) + task_.piece * panels(operand).stride;
  }

  Scratch scratch_lines(int64_t lines) const { return {Scratch::kBlock, lines * line_ * 4}; }
  static float* floats_of(const Scratch& scratch) {
    return reinterpret_cast<float*>(scratch.data());
  }

  // Writes features [first, first + count) of the result.
  void finish(const float* input, int64_t first, int64_t count) const {
    const float* scales = batch_.affine + step_.first_affine + first;
    const float* other = step_.other.features ? panel(step_.other) + first * line_ : nullptr;
    const Epilogue epilogue{scales, scales + step_.features, other, bool(step_.multiplies_other),
                            &step_.activation};
    kernels_.map(epilogue, input, count, vectors_, output_ + first * line_);
  }

  void copy() const {
    const auto [first, end] = share_of(step_.features);
    const auto& [data, strides] = batch_.call.tensors[step_.tensor];
    Lanes lanes{{}, end - first, strides[3]};
    int64_t sample = batch_.first_sample + first_ / length_, position = first_ % length_;
    for (int64_t lane = 0; lane < count_; ++lane) {
      lanes.starts[lane] = data + sample * strides[0] + position * strides[2] + first * strides[3];
      if (++position == length_) position = 0, ++sample;
    }
    if (step_.kind == SL_LOAD) return kernels_.load(lanes, vectors_, output_ + first * line_);
    kernels_.store(lanes, vectors_, panel(step_.input) + first * line_);
  }

  void map() const {
    const auto [first, end] = share_of(step_.features);
    finish(panel(step_.input) + first * line_, first, end - first);
  }

  void normalize() const {
    if (task_.part) return;
    kernels_.normalize(panel(step_.input), step_.features, vectors_, step_.kind == SL_LAYER_NORM,
                       step_.constant, output_);
    finish(output_, 0, step_.features);
  }

  void round() const {
    const sl_matrix& m = *step_.matrix;
    const auto [first_tile, end_tile] = share_of(m.tiles);
    for (int64_t tile = first_tile; tile < end_tile; ++tile) {
      const int64_t first = tile * m.tile_lines * 4;
      kernels_.round(panel(step_.input) + first * line_, &m.factors[first],
                     std::min(m.tile_lines * 4, m.channels - first), vectors_,
                     output_ + first / 4 * line_, output_ + (m.lines + 2 * tile) * line_);
    }
  }

  void find_range() const {
    if (task_.part) return;
    kernels_.find_range(panel(step_.input), step_.matrix->factors.data(), step_.input.features,
                        vectors_, output_);
  }

  void spread() const {
    const auto [first, end] = share_of(step_.features);
    if (first == end) return;
    const Step& source = steps_[step_.input.step];
    const PlaneLayout layout(batch_, step_);
    const int64_t sample = task_.piece, length = batch_.length(source);
    const int64_t per_line = step_.holds_bytes() ? 4 : 1, first_channel = first * per_line;
    const Scratch scratch = scratch_lines(length / line_ + 2);
    Spread s{};
    s.input = panels({step_.input.step, step_.input.first + first_channel, 0});
    s.first_position = sample * length;
    std::copy_n(batch_.size(source), 2, s.size);
    s.channels = std::min(end * per_line, step_.input.features) - first_channel;
    s.padding = step_.constant, s.planes = layout, s.line_stride = layout.line_stride;
    s.output = output_ + first * layout.line_stride + sample * layout.sample_stride;
    s.scratch = floats_of(scratch);
    if (step_.holds_bytes()) {
      s.factors = &step_.matrix->factors[first_channel];
      s.coding = first ? nullptr : output_ + layout.codings + 2 * sample;
      const float* const ranges = whole(step_.other);
      bool has_nan = false;
      for (int64_t at = s.first_position, end = at + length; at < end;) {
        const int64_t count = std::min(line_ - at % line_, end - at);
        const float* lows = ranges + at / line_ * line_ + at;
        for (int64_t i = 0; i < count; ++i) {
          s.low = std::min(s.low, lows[i]), s.high = std::max(s.high, lows[line_ + i]);
          has_nan |= std::isnan(lows[line_ + i]);
        }
        at += count;
      }
      if (has_nan) s.high = NAN;
    }
    kernels_.spread(s);
  }

  // How to gather this panel's windows. `coding` receives its lanes' scales and offsets.
  Unfolding unfolding(std::vector<int64_t>& taps, float* coding) const {
    const PlaneLayout layout(batch_, steps_[step_.input.step]);
    taps = layout.tap_offsets();
    Unfolding u;
    u.planes = whole(step_.input), u.line_stride = layout.line_stride;
    u.taps = taps.data(), u.tap_count = taps.size(), u.copy_count = 0;
    const int64_t width = batch_.size(step_)[1];
    for (int64_t lane = 0; lane < count_;) {
      const int64_t sample = (first_ + lane) / length_, position = (first_ + lane) % length_;
      const int64_t y = position / width, x = position % width;
      u.copies[u.copy_count++] = {sample * layout.sample_stride + y * layout.size[1] + x, lane};
      for (int i = 0; coding && (lane == 0 || position == 0) && i < 2; ++i) {
        std::fill(coding + i * line_ + lane, coding + (i + 1) * line_,
                  u.planes[layout.codings + 2 * sample + i]);
      }
      lane += std::min<int64_t>(kernels_.lanes, width - x);
    }
    return u;
  }

  void multiply() const {
    const sl_matrix& m = *step_.matrix;
    const auto [first_block, end_block] = share_of(m.blocks);
    if (first_block == end_block) return;
    // With one tile, each block is finished at once, and the next takes its place in L1.
    const int64_t sum_lines = (m.tiles > 1 ? end_block - first_block : 1) * m.block_rows;
    const Scratch scratch = scratch_lines(sum_lines + 2 + m.tile_lines + 1);
    float *const sums = floats_of(scratch), *const coding = sums + sum_lines * line_;
    float* const unfolded = coding + 2 * line_;
    std::vector<int64_t> taps;
    Unfolding windows;
    if (step_.has_window()) windows = unfolding(taps, m.is_int8 ? coding : nullptr);
    Tile t{};
    t.values = m.is_int8 ? nullptr : batch_.call.vectors[step_.vector];
    for (int64_t tile = 0; tile < m.tiles; ++tile) {
      const int64_t first_line = tile * m.tile_lines;
      if (step_.has_window()) {
        kernels_.unfold(windows, first_line, std::min(m.tile_lines, m.lines - first_line),
                        unfolded);
        t.input = unfolded, t.coding = coding;
      } else {
        t.input = panel(step_.input) + first_line * line_;
        if (m.is_int8) t.coding = panel(step_.input) + (m.lines + 2 * tile) * line_;
      }
      t.is_first = tile == 0;
      for (int64_t block = first_block; block < end_block; ++block) {
        const sl_matrix::Start* start = m.start(tile, block);
        t.pairs = &m.pairs[start[0].pair], t.pairs_end = &m.pairs[start[1].pair];
        t.sums = sums + (m.tiles > 1 ? block - first_block : 0) * m.block_rows * line_;
        if (m.is_int8) t.quads = m.quads.data() + start->entry;
        if (!m.is_int8) t.offsets = m.offsets.data() + start->entry;
        (m.is_int8 ? kernels_.multiply_bytes : kernels_.multiply_floats)(t, vectors_);
        const int64_t first = block * m.block_rows;
        if (tile + 1 == m.tiles) finish(t.sums, first, std::min(m.block_rows, m.rows - first));
      }
    }
  }

  void pool() const {
    std::vector<int64_t> taps;
    const Unfolding windows = unfolding(taps, nullptr);
    const int64_t count = windows.tap_count, at_once = divide_up(64, count);
    const Scratch scratch = scratch_lines(at_once * count + 1);
    const auto [first, end] = share_of(step_.features);
    for (int64_t channel = first; channel < end; channel += at_once) {
      const int64_t channels = std::min(at_once, end - channel);
      kernels_.unfold(windows, channel * count, channels * count, floats_of(scratch));
      for (int64_t at = 0; at < channels; ++at) {
        kernels_.find_maximum(floats_of(scratch) + at * count * line_, count, vectors_,
                              output_ + (channel + at) * line_);
      }
    }
  }

  void attend() const {
    Attention a;
    a.depth = step_.input.features / step_.heads, a.value_depth = step_.features / step_.heads;
    a.key_count = batch_.length(steps_[step_.keys.step]);
    a.scale = step_.constant, a.mask_count = step_.mask_count;
    const Scratch scratch = scratch_lines(a.value_depth + 2 * kKeysAtOnce);
    a.scratch = floats_of(scratch);
    const auto [first_head, end_head] = share_of(step_.heads);
    for (int64_t head = first_head; head < end_head; ++head) {
      a.queries = panel(step_.input) + head * a.depth * line_;
      a.output = output_ + head * a.value_depth * line_;
      a.keys = panels({step_.keys.step, step_.keys.first + head * a.depth, 0});
      a.values = panels({step_.values.step, step_.values.first + head * a.value_depth, 0});
      for (a.first_lane = 0; a.first_lane < count_; a.first_lane = a.end_lane) {
        const int64_t at = first_ + a.first_lane, sample = at / length_, query = at % length_;
        a.end_lane = std::min(count_, a.first_lane + length_ - query);
        a.first_key = sample * a.key_count;
        for (int i = 0; i < a.mask_count; ++i) {
          const auto& [data, strides] = batch_.call.tensors[step_.masks[i]];
          const int64_t offset =
              (batch_.first_sample + sample) * strides[0] + head * strides[1] + query * strides[2];
          a.masks[i] = {data + offset, strides[2], strides[3]};
        }
        kernels_.attend(a);
      }
    }
  }

  const Batch& batch_;
  const std::vector<Step>& steps_;
  const Step& step_;
  const Kernels& kernels_;
  const Task& task_;
  const int64_t line_, length_;
  const int64_t first_, count_;  // the panel's positions
  const int vectors_;
  float* const output_;
};

}  // namespace

int64_t Batch::pieces(const Step& step) const {
  return step.kind == kSpread ? samples : divide_up(samples * length(step), line());
}

int64_t Batch::floats(const Step& step, bool is_private) const {
  if (step.kind == SL_STORE) return 0;
  if (step.kind != kSpread) return step.features * line() * (is_private ? 1 : pieces(step));
  return divide_up(PlaneLayout(*this, step).codings + 2 * samples, line()) * line();
}

double Batch::cycles(const Step& step) const {
  if (step.kind == kSpread)
    return 0.5 * step.input.features * length(program.steps[step.input.step]);
  const double passes = 8.0 * std::max(step.features, step.input.features);
  if (step.kind == SL_ATTENTION) return passes * length(program.steps[step.keys.step]) / 2;
  if (step.kind != SL_PRODUCT) return passes;
  return passes + 12.0 * step.matrix->quads.size() + 3.0 * step.matrix->offsets.size();
}

void run_step(const Batch& batch, int64_t number, const Task& task) {
  Runner(batch, number, task).run();
}

}  // namespace sl::fused
