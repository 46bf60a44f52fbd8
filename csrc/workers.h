// Run tasks on the caller's thread pool, and lend them memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>

#include "kernels.h"
#include "status.h"

namespace sl {

inline std::atomic<sl_parallel_for> parallel_for{nullptr};

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Where part `index` of `parts` equal parts of `total` begins.
inline int64_t share(int64_t total, int64_t parts, int64_t index) {
  return total / parts * index + total % parts * index / parts;
}

// Waking a thread costs microseconds, so each must have at least that much to do.
inline int workers_for(double cycles, int threads) {
  return static_cast<int>(std::clamp<double>(cycles / 20000, 1, threads));
}

// Calls task(0) to task(count - 1). Each worker begins with the task of its own number, which
// keeps small products in the same cache from call to call, and then takes whichever is next.
template <class Task>
void run_tasks(int workers, int64_t count, const Task& task) {
  const sl_parallel_for pool = parallel_for.load();
  if (workers <= 1 || count <= 1 || !pool) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  const int64_t used = std::min<int64_t>(workers, count);
  struct Shared {
    const Task& task;
    int64_t count;
    std::atomic<int64_t> next;
    std::atomic<sl_status> status;
  } shared{task, count, {used}, {SL_OK}};
  auto work = [](int64_t begin, int64_t end, void* context) {
    Shared& shared = *static_cast<Shared*>(context);
    const sl_status status = guarded([&] {
      for (int64_t index = begin; index < end; ++index) shared.task(index);
      for (int64_t index; (index = shared.next++) < shared.count;) shared.task(index);
    });
    if (status != SL_OK) shared.status = status;
  };
  require(pool(0, used, 1, work, &shared) == 0, SL_THREADS_FAILED);
  require(shared.status == SL_OK, shared.status);
}

// Uninitialised memory that starts on a cache line.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t count) : count_(count) {
    data_.reset(static_cast<T*>(::operator new(count * sizeof(T), kAlignment)));
  }

  T* data() const { return data_.get(); }
  int64_t size() const { return count_; }
  T& operator[](int64_t index) const { return data_.get()[index]; }

 private:
  static constexpr std::align_val_t kAlignment{kLineBytes};
  struct Free {
    void operator()(T* memory) const { ::operator delete(memory, kAlignment); }
  };
  std::unique_ptr<T, Free> data_;
  int64_t count_ = 0;
};

// Temporary memory. Fresh pages cost more than a small product, so a thread keeps small buffers,
// and larger ones while all threads together have few.
class Scratch {
 public:
  enum Use { kPanel, kBlock, kSharedPanels, kEntries, kDots, kUseCount };

  Scratch(Use use, int64_t bytes) {
    static thread_local Kept kept[kUseCount];
    const bool is_kept = kept[use].grow_to(bytes);
    if (!is_kept) own_ = Buffer<char>(bytes);
    data_ = (is_kept ? kept[use].buffer : own_).data();
  }

  char* data() const { return data_; }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr int64_t kSmall = 0, kLargest = 0;  // a roomy buffer would hide an overrun
#else
  static constexpr int64_t kSmall = 1 << 20, kLargest = 24 << 20;
#endif
  static constexpr int64_t kAllLarge = 128 << 20;

  struct Kept {
    static inline std::atomic<int64_t> all_large{0};
    Buffer<char> buffer;

    static int64_t counted(int64_t bytes) { return bytes > kSmall ? bytes : 0; }
    ~Kept() { all_large -= counted(buffer.size()); }

    bool grow_to(int64_t bytes) {
      if (bytes <= buffer.size()) return true;
      if (bytes > kLargest) return false;
      Buffer<char> larger(bytes);  // first, since it may throw
      const int64_t more = counted(bytes) - counted(buffer.size());
      if ((all_large += more) > kAllLarge && more) {
        all_large -= more;
        return false;
      }
      buffer = std::move(larger);
      return true;
    }
  };

  Buffer<char> own_;
  char* data_;
};

}  // namespace sl
