// Numbers for a plan's entries: the values that a product reads, and the dots that a sample adds
// up.
#pragma once

#include "products.h"

namespace sl {

// In plan order the values stream and rows can share loads, but the copy takes some panels to pay.
inline bool reads_in_place(const Request& request, bool transpose, int64_t panels) {
  const DtypeKernels& kernels = request.kernels();
  const int64_t most_panels = kernels.shares_loads ? 2 : 4;
  return !transpose && stored_bytes(request.dtype) == kernels.term_bytes && panels <= most_panels;
}

inline PlanStyle plan_style(const Request& request, bool transpose, int64_t panels) {
  const int64_t column_bytes = request.packed_bytes(kMaxLines);
  if (!request.kernels().shares_loads) return {column_bytes, Sharing::kNone};
  // Finding partners for the rows takes as long as it saves in some fifty panels.
  const bool pairs = !request.pattern.plans_cheaply && !reads_in_place(request, transpose, panels);
  return {column_bytes, pairs ? Sharing::kAnyColumns : Sharing::kEqualRows};
}

template <class Work>
void for_each_tile(const Plan& plan, int workers, const Work& work) {
  const int64_t count = plan.blocks.size(), parts = divide_up(workers, count);
  run_tasks(workers, count * parts, [&](int64_t task) {
    const std::vector<Tile>& tiles = plan.blocks[task / parts].tiles;
    const int64_t end = share(tiles.size(), parts, task % parts + 1);
    for (int64_t at = share(tiles.size(), parts, task % parts); at < end; ++at) work(tiles[at]);
  });
}

// With one panel each tile is visited once, so its numbers need never leave the worker's cache.
class PlannedValues {
 public:
  PlannedValues(const Request& request, const Plan& plan, int workers, int64_t panels,
                const void* values)
      : request_(request),
        plan_(plan),
        values_(values),
        bytes_(request.kernels().term_bytes),
        in_place_(reads_in_place(request, plan.order.data(), panels)),
        by_tile_(panels == 1),
        ordered_(Scratch::kEntries, in_place_ || by_tile_ ? 0 : plan.nnz * bytes_) {
    if (in_place_ || by_tile_) return;
    for_each_tile(plan, workers, [&](const Tile& tile) { order(tile, part_of(tile)); });
  }

  // The values, unless they are all in plan order by now.
  const void* still_unread() const { return by_tile_ ? values_ : nullptr; }

  // Calls work(values, in_place), as TileKernels::multiply takes them.
  template <class Work>
  void with(const Tile& tile, const Work& work) const {
    if (in_place_) return work(values_, true);
    if (!by_tile_) return work(part_of(tile), false);
    const Scratch own(Scratch::kEntries, tile.entries.entry_count * bytes_);
    order(tile, own.data());
    work(own.data(), false);
  }

 private:
  char* part_of(const Tile& tile) const { return ordered_.data() + tile.first_entry * bytes_; }

  void order(const Tile& tile, char* to) const {
    request_.kernels().order_values(tile.entries, plan_.order_of(tile), values_, plan_.nnz, to);
  }

  const Request& request_;
  const Plan& plan_;
  const void* values_;
  int64_t bytes_;
  bool in_place_;
  bool by_tile_;
  Scratch ordered_;
};

constexpr int64_t kMostSlots = 8;

// An array of nnz sums for each slot, which end up in `values`.
class Dots {
 public:
  // A large matrix has blocks enough for all threads, so it gets only two.
  static int64_t most_slots(const Request& request) {
    int64_t slots = kMostSlots;
    while (slots > 2 && slots * request.csr.nnz * request.sum_bytes() > 16 << 20) slots /= 2;
    return slots;
  }

  Dots(const Request& request, const Plan& plan, int64_t slots, int64_t panels, void* values)
      : request_(request),
        plan_(plan),
        slots_(slots),
        values_(values),
        by_tile_(panels == 1),
        sums_(Scratch::kDots, by_tile_ ? 0 : slots * request.csr.nnz * request.sum_bytes()) {}

  // Calls work(the tile's sums).
  template <class Work>
  void with(int64_t slot, const Tile& tile, const Work& work) const {
    if (!by_tile_) return work(part_of(slot, tile));
    const Scratch own(Scratch::kDots, tile.entries.entry_count * request_.sum_bytes());
    work(own.data());
    store(tile, own.data());
  }

  void finish(int workers) const {
    if (by_tile_) return;
    for_each_tile(plan_, workers, [&](const Tile& tile) { store(tile, part_of(0, tile)); });
  }

 private:
  void store(const Tile& tile, char* sums) const {
    request_.kernels().store_dots(tile.entries, plan_.order_of(tile), sums, slots_, plan_.nnz,
                                  values_);
  }

  char* part_of(int64_t slot, const Tile& tile) const {
    return sums_.data() + (slot * request_.csr.nnz + tile.first_entry) * request_.sum_bytes();
  }

  const Request& request_;
  const Plan& plan_;
  int64_t slots_;
  void* values_;
  bool by_tile_;
  Scratch sums_;
};

}  // namespace sl
