// The integer kernels of one instruction set, named by SL_ISA.
#include "fixed.h"
#include "inputs.h"
#include "masked.h"
#include "outputs.h"

namespace sl::int8 {
namespace {

template <class Format>
constexpr FormatKernels kernels_for() {
  return {quantize_row<Format>, quantize_patches<Format>, finish<Format>};
}

}  // namespace

namespace tables {
extern const Kernels SL_ISA;
const Kernels SL_ISA = {
    kWidth,
    kGroupColumns,
    kExpandCycles,
    kIsSkewed ? 1.7 : 1.15,
    {kernels_for<Float32>(), {}, kernels_for<BFloat16>(), kernels_for<Float16>()},
    to_quads,
    to_rows,
    to_columns,
    {Fixed<16>::multiply, Fixed<8>::multiply, Fixed<4>::multiply, Masked<4>::by_row,
     Masked<1>::by_row},
    {nullptr, nullptr, nullptr, Masked<4>::by_feature<>, Masked<1>::by_feature<>},
};
}  // namespace tables
}  // namespace sl::int8
