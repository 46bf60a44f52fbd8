// Numbers for a plan's entries: the values that a product reads, and the dots that a sample adds
// up.
#pragma once

#include "products.h"

namespace sl {

template <class Work>
void for_each_tile(const Plan& plan, int workers, const Work& work) {
  const int64_t count = plan.blocks.size(), parts = divide_up(workers, count);
  run_tasks(workers, count * parts, [&](int64_t task) {
    const std::vector<Tile>& tiles = plan.blocks[task / parts].tiles;
    const int64_t end = share(tiles.size(), parts, task % parts + 1);
    for (int64_t at = share(tiles.size(), parts, task % parts); at < end; ++at) work(tiles[at]);
  });
}

class PlannedValues {
 public:
  PlannedValues(const Request& request, const Plan& plan, int workers, int64_t panels,
                const void* values)
      : values_(values),
        bytes_(request.sum_bytes()),
        in_place_(!plan.order.data() && stored_bytes(request.dtype) == bytes_ &&
                  panels <= kMaxPanelsInPlace),
        ordered_(Scratch::kEntries, in_place_ ? 0 : plan.nnz * bytes_) {
    if (in_place_) return;
    for_each_tile(plan, workers, [&](const Tile& tile) {
      const uint32_t* order = plan.order.data() ? plan.order.data() + tile.first_entry : nullptr;
      request.kernels().order_values(tile.entries, order, values, plan.nnz,
                                     ordered_.data() + tile.first_entry * bytes_);
    });
  }

  bool in_place() const { return in_place_; }
  const void* of(const Tile& tile) const {
    return in_place_ ? values_ : ordered_.data() + tile.first_entry * bytes_;
  }

 private:
  // In plan order the values stream, but that copy pays only if many panels use it.
  static constexpr int64_t kMaxPanelsInPlace = 8;

  const void* values_;
  int64_t bytes_;
  bool in_place_;
  Scratch ordered_;
};

// An array of nnz sums for each slot.
class Dots {
 public:
  static int64_t most_slots(const Request& request) { return std::min(8, request.threads); }

  Dots(const Request& request, int64_t slots)
      : request_(request),
        slots_(slots),
        sums_(Scratch::kEntries, slots * request.csr.nnz * request.sum_bytes()) {}

  char* of(int64_t slot, const Tile& tile) const {
    return sums_.data() + (slot * request_.csr.nnz + tile.first_entry) * request_.sum_bytes();
  }

  void store(const Plan& plan, int workers, void* values) const {
    for_each_tile(plan, workers, [&](const Tile& tile) {
      request_.kernels().store_dots(tile.entries, of(0, tile), slots_, plan.nnz, values);
    });
  }

 private:
  const Request& request_;
  int64_t slots_;
  Scratch sums_;
};

}  // namespace sl
