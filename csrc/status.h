// Checks that throw, and the status code that the C ABI returns in an exception's place.
#pragma once

#include <new>

#include "api.h"

namespace sl {

struct Failure {
  sl_status status;
};

inline void require(bool condition, sl_status status = SL_BAD_ARGUMENT) {
  if (!condition) throw Failure{status};
}

template <class Body>
sl_status guarded(const Body& body) {
  try {
    body();
    return SL_OK;
  } catch (const Failure& failure) {
    return failure.status;
  } catch (const std::bad_alloc&) {
    return SL_OUT_OF_MEMORY;
  }
}

inline sl_dtype as_dtype(int64_t dtype) {
  require(dtype >= 0 && dtype < SL_DTYPE_COUNT);
  return static_cast<sl_dtype>(dtype);
}

inline bool is_size(int64_t number, int64_t least = 1) {
  return number >= least && number <= INT32_MAX;
}

}  // namespace sl
