#include "schedule.h"

#include "../workers.h"
#include "steps.h"

namespace sl::fused {
namespace {

// Samples that go together have about this many positions, whose results stay in the caches.
constexpr int64_t kPositionsTogether = 256;
// The pool is awake between steps, so a thread pays from much less work than a lone product needs.
constexpr double kCyclesPerThread = 4000;

// Steps that a thread takes a piece through without waiting for any other.
struct Stage {
  int64_t first, end, parts;
  double cycles;
};

// Each result takes the first gap among those that are still needed.
class Arena {
 public:
  int64_t take(int64_t size, int64_t now, int64_t until) {
    const auto is_over = [&](const Taken& taken) { return taken.until < now; };
    taken_.erase(std::remove_if(taken_.begin(), taken_.end(), is_over), taken_.end());
    int64_t offset = 0;
    auto next = taken_.begin();
    for (; next != taken_.end() && next->first < offset + size; ++next) offset = next->end;
    taken_.insert(next, {offset, offset + size, until});
    size_ = std::max(size_, offset + size);
    return offset;
  }

  int64_t size() const { return size_; }

 private:
  struct Taken {
    int64_t first, end, until;
  };
  std::vector<Taken> taken_;
  int64_t size_ = 0;
};

// Threads take whole pieces if that keeps most of them busy, and otherwise divide the features.
int64_t parts_for(int64_t pieces, int64_t threads) {
  if (4 * pieces >= 3 * divide_up(pieces, threads) * threads) return 1;
  return pieces == 1 ? threads : std::max<int64_t>(2, 2 * threads / pieces);
}

std::vector<Stage> stages_of(const Batch& batch, int64_t threads) {
  const std::vector<Step>& steps = batch.program.steps;
  std::vector<Stage> stages;
  for (int64_t at = 0; at < int64_t(steps.size()); ++at) {
    const Step& step = steps[at];
    const int64_t parts = parts_for(batch.pieces(step), threads);
    const auto joins = [&](const Stage& stage) {
      const Step& before = steps[at - 1];
      if (parts > 1 || step.space != before.space) return false;
      if (step.kind == kSpread || before.kind == kSpread) return false;
      return step.kind != SL_ATTENTION || std::max(step.keys.step, step.values.step) < stage.first;
    };
    if (stages.empty() || !joins(stages.back())) stages.push_back({at, at, parts, 0});
    stages.back().end = at + 1;
    stages.back().cycles += batch.cycles(step) * batch.pieces(step);
  }
  return stages;
}

void run_batch(Batch batch, int64_t threads) {
  const std::vector<Step>& steps = batch.program.steps;
  const std::vector<Stage> stages = stages_of(batch, threads);
  Arena shared, own;
  for (const Stage& stage : stages) {
    for (int64_t at = stage.first; at < stage.end; ++at) {
      // Within a stage, one piece may be at any step while another is at any other.
      const Step& step = steps[at];
      const bool is_private = step.last_use < stage.end;
      const int64_t size = batch.floats(step, is_private);
      batch.places.push_back({is_private ? own.take(size, at, step.last_use)
                                         : shared.take(size, stage.first, step.last_use),
                              is_private});
    }
  }
  const Scratch results(Scratch::kSharedPanels, shared.size() * 4);
  batch.shared = reinterpret_cast<float*>(results.data());
  for (const Stage& stage : stages) {
    const int workers = std::clamp<double>(stage.cycles / kCyclesPerThread, 1, threads);
    const int64_t parts = std::min<int64_t>(stage.parts, workers);
    run_tasks(workers, batch.pieces(steps[stage.first]) * parts, [&](int64_t index) {
      const Scratch scratch(Scratch::kPanel, own.size() * 4);
      const Task task{index / parts, index % parts, parts,
                      reinterpret_cast<float*>(scratch.data())};
      for (int64_t at = stage.first; at < stage.end; ++at) run_step(batch, at, task);
    });
  }
}

}  // namespace

// Samples never meet, so a thread takes some through the whole program. All threads share the rest.
void run(const sl_program& program, const sl_call& call) {
  const Scratch folded(Scratch::kEntries, program.affine_count * 4);
  float* const affine = reinterpret_cast<float*>(folded.data());
  const auto batch_of = [&](int64_t first, int64_t end) {
    return Batch{program, call, affine, first, end - first};
  };
  const Batch all = batch_of(0, call.samples);
  int64_t longest = 1;
  for (const Step& step : program.steps) {
    require(is_size(all.size(step)[0]) && is_size(all.size(step)[1]) && is_size(all.length(step)));
    longest = std::max(longest, all.length(step));
  }
  program.fold_terms(call, affine);
  const int64_t threads = call.threads, each = call.samples / threads;
  const int64_t left = each >= 8 ? 0 : call.samples % threads;
  const int64_t alone = each * longest >= all.line() ? call.samples - left : 0;
  if (alone) {
    const int64_t together = std::max<int64_t>(1, kPositionsTogether / longest);
    const int64_t count = std::min(alone, divide_up(divide_up(alone, together), threads) * threads);
    run_tasks(threads, count, [&](int64_t index) {
      run_batch(batch_of(share(alone, count, index), share(alone, count, index + 1)), 1);
    });
  }
  if (alone < call.samples) run_batch(batch_of(alone, call.samples), threads);
}

}  // namespace sl::fused
