// Share a program's work among threads, and find room for its results.
#pragma once

#include "program.h"

namespace sl::fused {

void run(const sl_program& program, const sl_call& call);

}  // namespace sl::fused
