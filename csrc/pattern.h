// A checked pattern: its size, a fingerprint of its indices, and the plans made from them.
#pragma once

#include <map>
#include <mutex>

#include "plan.h"

struct sl_pattern {
 public:
  // Throws unless the indices are a valid, non-empty CSR pattern.
  explicit sl_pattern(const sl::Csr& csr);

  // The caller's indices. They may have been written to, so nothing may trust them.
  sl::Csr view(const int32_t* crow, const int32_t* col) const {
    return {crow, col, rows_, cols_, nnz_};
  }

  // Plans that were made for another number of threads are dropped.
  std::shared_ptr<const sl::Plan> plan(const sl::Csr& csr, const sl::Arrangement& arrangement,
                                       const sl::PlanStyle& style, int64_t ways, int threads);
  int64_t bytes();
  uint32_t fingerprint() const { return fingerprint_; }

  bool plans_cheaply = false;

 private:
  int64_t rows_, cols_, nnz_;
  uint32_t fingerprint_;
  std::mutex mutex_;
  int threads_ = 0;
  using Key = std::tuple<sl::Arrangement, sl::PlanStyle, int64_t>;
  std::map<Key, std::shared_ptr<const sl::Plan>> plans_;
};

namespace sl {

void require_valid(const Csr& csr);

// The part of the fingerprint that belongs to the rows [begin, end) and their entries.
uint32_t fingerprint_rows(const Csr& csr, int64_t begin, int64_t end);

// Adds up a fingerprint from parts, so that a product's workers can each read a share.
class IndexCheck {
 public:
  explicit IndexCheck(const Csr& csr) : csr_(csr) {}

  // The parts that are added must cover each row once.
  void add(uint32_t part) { sum_ += part; }
  void add_share(int64_t parts, int64_t index);
  void require_match(const sl_pattern& pattern) const;

 private:
  Csr csr_;
  std::atomic<uint32_t> sum_{0};
};

// Where a row's entries begin, within [0, nnz] whatever the indices hold.
inline int64_t row_start(const Csr& csr, int64_t row) {
  return std::min<int64_t>(static_cast<uint32_t>(csr.crow[row]), csr.nnz);
}

// `parts` + 1 rising row numbers that cut the matrix into runs of equal work.
std::vector<int64_t> balanced_rows(const Csr& csr, int64_t parts, int64_t row_cost);

}  // namespace sl
