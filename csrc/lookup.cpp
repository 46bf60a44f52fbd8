// Embedding lookups. They read only the rows asked for, so they check each index as they use it.
//
// Each sum belongs to one worker, which adds to it in the order of the ids. So results do not
// depend on the number of threads.
#include <cstring>

#include "machine.h"
#include "products.h"

namespace sl {
namespace {

bool is_below(int64_t index, int64_t limit) { return uint64_t(index) < uint64_t(limit); }

// One id, checked: its place among the ids, its target and its entries.
struct Visit {
  int64_t place, target, start, end;
};

int workers_of(const sl_lookup& lookup, double other_cycles, int threads) {
  const double entries = double(lookup.nnz) / std::max<int64_t>(lookup.rows, 1);
  return workers_for(lookup.id_count * (30 + 2 * entries) + other_cycles, threads);
}

void prefetch(const void* array, int bytes, const Visit& visit) {
  constexpr int64_t kMostBytes = 1024;  // from here on the processor foresees the rest
  const char* first = static_cast<const char*>(array) + visit.start * bytes;
  const int64_t span = std::min((visit.end - visit.start) * bytes, kMostBytes);
  for (int64_t at = 0; at < span; at += kLineBytes) __builtin_prefetch(first + at);
  __builtin_prefetch(first + span);
}

// Calls work(visit) for each id that owns(id, target) accepts. A large table misses the cache at
// an id's offsets and again at its entries, so many offsets are read at once, and foresee(visit)
// comes a few ids early.
template <class Owns, class Foresee, class Work>
void for_own_ids(const sl_lookup& lookup, const Owns& owns, const Foresee& foresee,
                 const Work& work) {
  constexpr int64_t kBatch = 256, kAhead = 4;
  Visit visits[kBatch];
  for (int64_t place = 0; place < lookup.id_count;) {
    int64_t count = 0;
    for (; place < lookup.id_count && count < kBatch; ++place) {
      const int64_t id = lookup.ids[place], target = lookup.targets[place];
      require(is_below(id, lookup.rows) && is_below(target, lookup.target_count), SL_BAD_INDICES);
      if (id == lookup.skipped_id || !owns(id, target)) continue;
      const int64_t start = lookup.crow[id], end = lookup.crow[id + 1];
      require(0 <= start && start <= end && end <= lookup.nnz, SL_BAD_INDICES);
      visits[count++] = {place, target, start, end};
    }
    for (int64_t at = -kAhead; at < count; ++at) {
      if (at + kAhead < count) {
        prefetch(lookup.col, sizeof *lookup.col, visits[at + kAhead]);
        foresee(visits[at + kAhead]);
      }
      if (at >= 0) work(visits[at]);
    }
  }
}

// Calls work(k, the column of entry k) for `count` entries.
template <class Work>
void for_each_entry(const int32_t* col, int64_t count, int64_t cols, const Work& work) {
#pragma GCC unroll 4
  for (int64_t k = 0; k < count; ++k) {
    const int64_t column = col[k];
    require(is_below(column, cols), SL_BAD_INDICES);
    work(k, column);
  }
}

template <class T>
T weight_of(const sl_lookup& lookup, const Visit& visit) {
  return lookup.weights ? static_cast<const T*>(lookup.weights)[visit.place] : T{1};
}

// The targets [first, end). Each is cleared just before its first use, which leaves it in L1.
template <class T>
void sum_targets(const sl_lookup& lookup, sl_dtype dtype, const char* values, T* sums,
                 int64_t first, int64_t end) {
  constexpr int64_t kRun = 256;
  const auto widen = active_instruction_set().floats->dtypes[dtype].widen;
  const int bytes = stored_bytes(dtype);
  const int64_t cols = lookup.cols;
  int64_t cleared = first;
  const auto clear_before = [&](int64_t target) {
    if (target <= cleared) return false;
    std::memset(sums + cleared * cols, 0, (target - cleared) * cols * sizeof(T));
    cleared = target;
    return true;
  };
  const auto add = [&](const Visit& visit) {
    const bool is_copy = clear_before(visit.target + 1) && !lookup.weights;
    const T weight = weight_of<T>(lookup, visit);
    T* const row = sums + visit.target * cols;
    T widened[kRun];
    for (int64_t start = visit.start; start < visit.end; start += kRun) {
      const int64_t count = std::min(kRun, visit.end - start);
      if (bytes < int(sizeof(T))) widen(values + start * bytes, 1, count, widened);
      const T* run = bytes < int(sizeof(T)) ? widened : reinterpret_cast<const T*>(values) + start;
      if (is_copy) {
        for_each_entry(lookup.col + start, count, cols, [=](int64_t k, int64_t column) {
          std::memcpy(row + column, run + k, sizeof(T));
        });
      } else {
        for_each_entry(lookup.col + start, count, cols,
                       [=](int64_t k, int64_t column) { row[column] += weight * run[k]; });
      }
    }
  };
  for_own_ids(
      lookup, [&](int64_t, int64_t target) { return first <= target && target < end; },
      [&](const Visit& visit) { prefetch(values, bytes, visit); }, add);
  clear_before(end);
}

template <class T>
void sum_rows_as(const sl_lookup& lookup, int threads, sl_dtype dtype, const void* values,
                 void* sums) {
  const int64_t count = lookup.target_count;
  const int workers = workers_of(lookup, count * lookup.cols / 4, threads);
  prefer_huge_pages(sums, count * lookup.cols * sizeof(T));
  run_tasks(workers, workers, [&](int64_t part) {
    sum_targets(lookup, dtype, static_cast<const char*>(values), static_cast<T*>(sums),
                share(count, workers, part), share(count, workers, part + 1));
  });
}

template <class T>
void sample_rows_as(const sl_lookup& lookup, int threads, const void* dense, const int64_t* slots,
                    int64_t room, void* all_sums, int64_t* entries) {
  const uint64_t workers = workers_of(lookup, 0, threads);
  const auto sample = [&](const Visit& visit) {
    const int64_t slot = slots ? slots[visit.place] : visit.start, count = visit.end - visit.start;
    require(0 <= slot && slot <= room - count, SL_BAD_INDICES);
    const T weight = weight_of<T>(lookup, visit);
    const T* const row = static_cast<const T*>(dense) + visit.target * lookup.cols;
    T* const sums = static_cast<T*>(all_sums) + slot;
    for_each_entry(lookup.col + visit.start, count, lookup.cols,
                   [=](int64_t k, int64_t column) { sums[k] += weight * row[column]; });
    for (int64_t k = 0; entries && k < count; ++k) entries[slot + k] = visit.start + k;
  };
  const auto foresee = [&](const Visit& visit) {
    if (!slots && visit.end <= room) prefetch(all_sums, sizeof(T), visit);
  };
  run_tasks(workers, workers, [&](uint64_t part) {
    // Hashed, since a vocabulary's frequent ids lie together.
    const auto owns = [&](int64_t id, int64_t) {
      return uint32_t(id * 0x9e3779b1u) * workers >> 32 == part;
    };
    for_own_ids(lookup, owns, foresee, sample);
  });
}

}  // namespace

void sum_rows(const sl_lookup& lookup, int threads, sl_dtype dtype, const void* values,
              void* sums) {
  const auto sum = dtype == SL_FLOAT64 ? sum_rows_as<double> : sum_rows_as<float>;
  sum(lookup, threads, dtype, values, sums);
}

void sample_rows(const sl_lookup& lookup, int threads, sl_dtype dtype, const void* dense,
                 const int64_t* slots, int64_t room, void* sums, int64_t* entries) {
  const auto sample = dtype == SL_FLOAT64 ? sample_rows_as<double> : sample_rows_as<float>;
  sample(lookup, threads, dense, slots, room, sums, entries);
}

}  // namespace sl
