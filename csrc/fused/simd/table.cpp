// The fused kernels of one instruction set, which SL_ISA names.
#include "attention.h"
#include "columns.h"
#include "multiply.h"
#include "windows.h"

namespace sl::fused::tables {

extern const Kernels SL_ISA;
const Kernels SL_ISA = {kWidth,    kWeightLimit, load,         store,          map,
                        normalize, find_range,   round,        multiply_bytes, multiply_floats,
                        spread,    unfold,       find_maximum, attend};

}  // namespace sl::fused::tables
