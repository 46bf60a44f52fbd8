#include "pattern.h"

#include <cstring>
#include <utility>

#include "machine.h"

namespace sl {

void require_valid(const Csr& csr) {
  bool valid = csr.crow[0] == 0 && csr.crow[csr.rows] == csr.nnz;
  for (int64_t row = 0; row < csr.rows; ++row) valid &= csr.crow[row] <= csr.crow[row + 1];
  for (int64_t row = 0; valid && row < csr.rows; ++row) {
    const int64_t start = row_start(csr, row), end = row_start(csr, row + 1);
    if (start >= end) continue;
    uint32_t falls = 0;
    for (int64_t at = start + 1; at < end; ++at) falls |= csr.col[at - 1] >= csr.col[at];
    valid = !falls && csr.col[start] >= 0 && csr.col[end - 1] < csr.cols;
  }
  require(valid, SL_BAD_INDICES);
}

uint32_t fingerprint_rows(const Csr& csr, int64_t begin, int64_t end) {
  if (begin == end) return 0;
  const auto fingerprint = active_instruction_set().floats->fingerprint;
  const uint32_t offsets = fingerprint(csr.crow, begin, end + (end == csr.rows));
  // The factor keeps a change to the offsets from cancelling one to the columns.
  return offsets * 0x9e3779b1u + fingerprint(csr.col, row_start(csr, begin), row_start(csr, end));
}

void IndexCheck::add_share(int64_t parts, int64_t index) {
  add(fingerprint_rows(csr_, share(csr_.rows, parts, index), share(csr_.rows, parts, index + 1)));
}

void IndexCheck::require_match(const sl_pattern& pattern) const {
  require(sum_ == pattern.fingerprint(), SL_BAD_INDICES);
}

std::vector<int64_t> balanced_rows(const Csr& csr, int64_t parts, int64_t row_cost) {
  std::vector<int64_t> cuts(parts + 1, csr.rows);
  cuts[0] = 0;
  for (int64_t part = 1; part < parts; ++part) {
    const int64_t goal = share(csr.nnz + row_cost * csr.rows, parts, part);
    int64_t low = cuts[part - 1], high = csr.rows;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (row_start(csr, middle) + row_cost * middle < goal) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    cuts[part] = low;
  }
  return cuts;
}

}  // namespace sl

using namespace sl;

sl_pattern::sl_pattern(const Csr& csr) : rows_(csr.rows), cols_(csr.cols), nnz_(csr.nnz) {
  for (const int64_t size : {rows_, cols_, nnz_}) {
    require(is_size(size));
  }
  require_valid(csr);
  fingerprint_ = fingerprint_rows(csr, 0, rows_);
}

std::shared_ptr<const Plan> sl_pattern::plan(const Csr& csr, const Arrangement& arrangement,
                                             const PlanStyle& style, int64_t ways, int threads) {
  const int64_t blocks = block_count(arrangement.rows(csr), ways);
  const std::lock_guard<std::mutex> lock(mutex_);
  if (std::exchange(threads_, threads) != threads) plans_.clear();
  const auto known = plans_.find({arrangement, style, blocks});
  if (known != plans_.end()) return known->second;
  // Another thread could write to the caller's indices between the check and the planning.
  const Buffer<int32_t> crow(rows_ + 1), col(nnz_);
  std::memcpy(crow.data(), csr.crow, crow.size() * sizeof(int32_t));
  std::memcpy(col.data(), csr.col, col.size() * sizeof(int32_t));
  const Csr copy = view(crow.data(), col.data());
  require_valid(copy);
  require(fingerprint_rows(copy, 0, rows_) == fingerprint_, SL_BAD_INDICES);
  return plans_[{arrangement, style, blocks}] =
             std::make_shared<const Plan>(make_plan(copy, arrangement, style, blocks, threads));
}

int64_t sl_pattern::bytes() {
  const std::lock_guard<std::mutex> lock(mutex_);
  int64_t total = 0;
  for (const auto& [key, plan] : plans_) total += plan->bytes();
  return total;
}
