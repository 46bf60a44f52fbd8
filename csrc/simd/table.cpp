// Compiled once per instruction set, which SL_ISA names. Only the table has external linkage.
#include "../kernels.h"
#include "panels.h"
#include "rows.h"
#include "strips.h"
#include "tiles.h"
#include "values.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "several indices are read as one word");

#define SL_TEXT_OF(name) #name
#define SL_TEXT(name) SL_TEXT_OF(name)

namespace sl {
namespace {

// A panel's feature takes half the registers at most.
constexpr int kLinesInRegisters = kRegisters / 2 * kVectorBytes / kLineBytes;
constexpr int kPanelLines = kLinesInRegisters < kMaxLines ? kLinesInRegisters : kMaxLines;

template <class T, int Lines>
constexpr TileKernels tile_kernels() {
  if constexpr (Lines <= kPanelLines) {
    return {multiply_tile<T, Lines>, sample_tile<T, Lines>, spread_taps<T, Lines>};
  }
  return {};
}

template <class Format, class T = typename Format::Sum>
constexpr DtypeKernels dtype_kernels() {
  return {Panels<Format>::pack,
          Panels<Format>::unpack,
          Strips<Format>::gather,
          Strips<Format>::scatter,
          Values<Format>::order_values,
          Values<Format>::store_dots,
          Values<Format>::widen,
          Rows<Format>::matvec,
          Rows<Format>::count_nonzeros,
          Rows<Format>::copy_nonzeros,
          {tile_kernels<T, 1>(), tile_kernels<T, 2>(), tile_kernels<T, 3>(), tile_kernels<T, 4>()}};
}

}  // namespace

namespace tables {
extern const Kernels SL_ISA;
constexpr Kernels SL_ISA = {SL_TEXT(SL_ISA),
                            kPanelLines,
                            fingerprint,
                            {dtype_kernels<Float32>(), dtype_kernels<Float64>(),
                             dtype_kernels<BFloat16>(), dtype_kernels<Float16>()}};
}  // namespace tables
}  // namespace sl
