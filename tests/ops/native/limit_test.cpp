// A matrix of 2³¹ − 1 entries, the most that the kernels take. Linux only.
//
// Its arrays map the same few pages over and over, so one column needs almost no memory. Wider
// products make a plan, which needs 13 GB, so they run only with the argument --with-plan.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "../../../csrc/api.h"

namespace {

constexpr int64_t kRows = 1 << 15, kCols = 1 << 16, kNnz = kRows * kCols - 1;
constexpr int64_t kPeriod = 16 * kCols;

void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "%s\n", what);
  std::exit(1);
}

// kNnz + 1 elements that repeat every kPeriod. The last period is a private copy.
template <class T, class Element>
T* repeating(Element element) {
  std::vector<T> period(kPeriod);
  for (int64_t at = 0; at < kPeriod; ++at) period[at] = element(at);
  const int64_t bytes = kPeriod * sizeof(T), total = (kNnz + 1) * sizeof(T);
  const int file = memfd_create("period", 0);
  expect(write(file, period.data(), bytes) == bytes, "cannot write the period");
  void* room = mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  expect(room != MAP_FAILED, "cannot reserve the addresses");
  for (int64_t at = 0; at < total; at += bytes) {
    const int flags = MAP_FIXED | (at + bytes < total ? MAP_SHARED : MAP_PRIVATE);
    void* part = mmap(static_cast<char*>(room) + at, bytes, PROT_READ | PROT_WRITE, flags, file, 0);
    expect(part != MAP_FAILED, "cannot map the period");
  }
  return static_cast<T*>(room);
}

}  // namespace

int main(int count, char** arguments) {
  const bool with_plan = count > 1 && std::string(arguments[1]) == "--with-plan";
  std::vector<int32_t> crow(kRows + 1, kNnz);
  for (int64_t row = 0; row < kRows; ++row) crow[row] = row * kCols;
  const int32_t* col = repeating<int32_t>([](int64_t at) { return at % kCols; });
  float* values = repeating<float>([](int64_t) { return 1; });
  values[kNnz - 1] = 7;

  sl_pattern* pattern = nullptr;
  expect(sl_pattern_create(crow.data(), col, kRows, kCols, kNnz + 1, &pattern) == SL_BAD_ARGUMENT,
         "one entry too many was accepted");
  expect(sl_pattern_create(crow.data(), col, kRows, kCols, kNnz, &pattern) == SL_OK,
         "the largest pattern was refused");
  for (int64_t width = 1; width <= 1 + with_plan; ++width) {
    std::vector<float> in(kCols * width, 1), out(kRows * width);
    const sl_dense input{in.data(), width, 1}, output{out.data(), width, 1};
    const sl_product product{pattern, crow.data(), col,   1,      SL_FLOAT32, values,
                             nullptr, width,       input, output, nullptr};
    expect(sl_multiply(&product) == SL_OK, "the product failed");
    for (int64_t at = 0; at < kRows * width; ++at) {
      expect(out[at] == (at / width < kRows - 1 ? kCols : kCols - 2 + 7), "wrong product");
    }
    std::printf("%lld entries, width %d: passed\n", static_cast<long long>(kNnz), int(width));
  }
  sl_pattern_destroy(pattern);
}
