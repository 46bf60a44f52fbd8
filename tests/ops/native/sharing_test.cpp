// Counts how evenly many threads share a product, and their memory, with any number of cores.
//
// The kernels are replaced by counters, and each thread has a clock that its counts advance. Only
// the thread that is furthest behind runs, so tasks are taken as they would be on as many cores.
#include <condition_variable>
#include <mutex>
#include <utility>

#include "../../../csrc/int8/kernels.h"
#include "../../../csrc/machine.h"
#include "../../../csrc/workers.h"
#include "cases.h"
#include "int8_packing.h"

namespace {

struct Clocks {
  std::mutex mutex;
  std::vector<int64_t> times;  // INT64_MAX for a thread that is done
  std::condition_variable turns[64];
  int64_t work = 0, duration = 0;

  int64_t next() const { return std::min_element(times.begin(), times.end()) - times.begin(); }
} clocks;
thread_local int64_t own_clock = -1;

void count(int64_t work) {
  std::unique_lock<std::mutex> lock(clocks.mutex);
  clocks.work += work;
  if (own_clock < 0) return void(clocks.duration += work);
  clocks.times[own_clock] += work;
  clocks.turns[clocks.next()].notify_one();
  clocks.turns[own_clock].wait(lock, [] { return clocks.next() == own_clock; });
}

int32_t take_turns(int64_t, int64_t end, int64_t, void (*body)(int64_t, int64_t, void*),
                   void* context) {
  clocks.times.assign(end, clocks.duration);
  std::vector<std::thread> threads;
  for (int64_t at = 0; at < end; ++at) {
    threads.emplace_back([=] {
      own_clock = at;
      count(0);
      body(at, at + 1, context);
      const std::lock_guard<std::mutex> lock(clocks.mutex);
      clocks.duration = std::max(clocks.duration, std::exchange(clocks.times[at], INT64_MAX));
      clocks.turns[clocks.next()].notify_one();
    });
  }
  for (std::thread& thread : threads) thread.join();
  return 0;
}

template <int Lines>
void count_tiles(sl::TileKernels* tiles) {
  sl::TileKernels& own = tiles[Lines - 1];
  own.multiply = [](const sl::TileEntries& tile, const void*, bool, const void*, void*, bool,
                    const sl::Ahead&) { count(tile.entry_count * Lines); };
  own.sample = [](const sl::TileEntries& tile, const void*, const void*, void*, bool,
                  const sl::Ahead&) { count(tile.entry_count * Lines); };
  own.multiply_and_sample = [](const sl::TileEntries& tile, const void*, const void*, const void*,
                               void*, bool, void*, bool,
                               const sl::Ahead&) { count(2 * tile.entry_count * Lines); };
  if constexpr (Lines > 1) count_tiles<Lines - 1>(tiles);
}

void use_counters() {
  static sl::InstructionSet set = sl::active_instruction_set();
  static sl::Kernels floats = *set.floats;
  static sl::int8::Kernels int8 = *set.int8;
  floats.panel_lines = sl::kMaxLines;
  sl::DtypeKernels& kernels = floats.dtypes[SL_FLOAT32];
  count_tiles<sl::kMaxLines>(kernels.tiles);
  kernels.matvec = [](const sl::Csr& csr, int64_t begin, int64_t end, const void*, const void*,
                      uint32_t, const void*, void*,
                      int64_t) { count(csr.crow[end] - csr.crow[begin]); };
  kernels.pack = [](const sl::Dense&, const sl::Slice&, void*) {};
  kernels.unpack = [](const void*, const sl::Slice&, const void*, const sl::Dense&) {};
  int8.by_row[SL_BLOCKS] = int8.by_feature[SL_BLOCKS] =
      [](const sl::int8::Matrix&, int64_t, int strips, const sl::int8::Panel& panel,
         const sl::int8::Sums&) { return count(strips * panel.count), true; };
  set.floats = &floats, set.int8 = &int8;
  sl::activate(set);
}

std::atomic<int64_t> live_bytes, largest_buffer;

// Threads that live on after their products must not each keep the largest buffers.
void expect_little_scratch() {
  constexpr int kThreads = 16;
  const int64_t before = live_bytes;
  take_turns(0, kThreads, 1, [](int64_t, int64_t, void* start) {
    sl::Scratch(sl::Scratch::kPanel, 20 << 20).data()[0] = 0;
    count(1);  // until all have come this far
    expect(live_bytes - *static_cast<int64_t*>(start) <= 128 << 20, "scratch memory adds up");
    count(1);
  }, const_cast<int64_t*>(&before));
}

// The threads that the product keeps busy on average must be most of those that it is worth.
template <class Product>
void expect_even(const char* name, int64_t threads, int64_t width, const Product& product) {
  clocks.work = clocks.duration = 0;
  expect(product() == SL_OK && clocks.work > 0, "a product failed");
  const double busy = double(clocks.work) / clocks.duration;
  std::printf("%s, %d rows: %.1f of %d threads are busy\n", name, int(width), busy, int(threads));
  expect(busy >= 0.8 * threads, "the work is shared unevenly");
}

}  // namespace

// The kernels take all their buffers from these.
void* operator new(size_t bytes, std::align_val_t) {
  char* const memory = static_cast<char*>(std::malloc(bytes + 2 * sl::kLineBytes));
  char* const aligned = memory + 2 * sl::kLineBytes - uintptr_t(memory) % sl::kLineBytes;
  const int64_t header[] = {aligned - memory, int64_t(bytes)};
  std::memcpy(aligned - sizeof header, header, sizeof header);
  live_bytes += bytes;
  largest_buffer = std::max<int64_t>(largest_buffer, bytes);
  return aligned;
}

void operator delete(void* aligned, std::align_val_t) noexcept {
  const int64_t* const header = static_cast<int64_t*>(aligned) - 2;
  live_bytes -= header[1];
  std::free(static_cast<char*>(aligned) - header[0]);
}

int main() {
  sl_use_parallel_for(take_turns);
  sl_assume_caches(48 << 10, 2 << 20);
  use_counters();
  constexpr int64_t kSize = 4096;
  std::vector<int32_t> crow{0}, col;
  for (int64_t row = 0; row < kSize; ++row) {
    const int64_t gap = 10 + row * 20 / kSize;  // the first rows are three times as long as the last
    for (int64_t at = below(gap); at < kSize; at += 1 + below(gap)) col.push_back(at);
    crow.push_back(col.size());
  }
  sl_pattern* pattern;
  expect(sl_pattern_create(crow.data(), col.data(), kSize, kSize, col.size(), &pattern) == SL_OK,
         "a valid pattern was refused");
  const Packed packed(SL_BLOCKS, kSize, kSize, 0.2, generator, [] { return 1; });
  std::vector<float> values(col.size()), in(1200 * kSize), out(in.size());
  for (const int64_t threads : {16, 64}) {
    for (const int64_t width : {1, 16, 512, 1200}) {
      const sl_product product{pattern,    crow.data(),           col.data(),
                               threads,    SL_FLOAT32,            values.data(),
                               nullptr,    width,                 {in.data(), 1, kSize},
                               {out.data(), 1, kSize}, nullptr};
      expect_even("forward", threads, width, [&] { return sl_multiply(&product); });
      expect_even("backward", threads, width,
                  [&] { return sl_gradients(&product, values.data(), &product.input); });
      const sl_int8_product in_int8{threads, SL_FLOAT32, SL_FLOAT32, kSize, kSize, width,
                                    int64_t(packed.bytes.size()), packed.bytes.data(),
                                    values.data(), nullptr, in.data(), out.data(), nullptr};
      expect_even("int8", threads, width, [&] { return sl_int8_multiply(&in_int8); });
    }
  }
  expect(largest_buffer <= 16 << 20, "the backward's buffer grows with the threads");
  expect_little_scratch();
  sl_pattern_destroy(pattern);
}
