// Compiled once per instruction set, which SL_ISA names. Only the table has external linkage.
#include "../kernels.h"
#include "bfloat16.h"
#include "dots.h"
#include "panels.h"
#include "rows.h"
#include "strips.h"
#include "tiles.h"
#include "values.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "several indices are read as one word");

namespace sl {
namespace {

// A panel's feature takes half the registers at most.
constexpr int kLinesInRegisters = kRegisters / 2 * kVectorBytes / kLineBytes;
constexpr int kPanelLines = kLinesInRegisters < kMaxLines ? kLinesInRegisters : kMaxLines;

template <class T, int Lines>
constexpr TileKernels tile_kernels() {
  if constexpr (Lines <= kPanelLines) {
    TileKernels kernels = {multiply_tile<Tiles<T, Lines, true>, Tiles<T, Lines, false>>,
                           sample_tile<PlainTerms<T>, Lines>, nullptr, spread_taps<T, Lines>};
    if constexpr (kSharesLoads) kernels.multiply_and_sample = multiply_and_sample_tile<T, Lines>;
    return kernels;
  }
  return {};
}

template <class Format, class T = typename Format::Sum>
constexpr DtypeKernels dtype_kernels() {
  return {sizeof(T),
          Values<Format>::kShares,
          Panels<Format>::pack,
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

#if defined(__AVX512F__)
template <int Lines>
constexpr TileKernels bfloat16_tiles() {
  return {multiply_tile<BFloat16Tiles<Lines, true>, BFloat16Tiles<Lines, false>>,
          sample_tile<BFloat16Terms, packed_lines(Lines)>, nullptr, nullptr};
}

constexpr DtypeKernels bfloat16_kernels() {
  DtypeKernels kernels = dtype_kernels<BFloat16>();
  kernels.term_bytes = sizeof(uint16_t);
  kernels.shares_loads = false;
  kernels.pack = pack_bfloat16;
  kernels.order_values = Values<Plain<uint16_t, void>>::order_values;
  kernels.tiles[0] = bfloat16_tiles<1>();
  kernels.tiles[1] = bfloat16_tiles<2>();
  kernels.tiles[2] = bfloat16_tiles<3>();
  kernels.tiles[3] = bfloat16_tiles<4>();
  return kernels;
}
constexpr DtypeKernels kBFloat16Kernels = bfloat16_kernels();
#endif

constexpr Kernels all_kernels() {
  Kernels kernels = {kPanelLines,
                     fingerprint,
                     {dtype_kernels<Float32>(), dtype_kernels<Float64>(), dtype_kernels<BFloat16>(),
                      dtype_kernels<Float16>()},
                     nullptr,
                     nullptr};
#if defined(__AVX512F__)
  kernels.bfloat16_dots = &kBFloat16Kernels;
  kernels.lowest_exponent = lowest_exponent;
#endif
  return kernels;
}

}  // namespace

namespace tables {
extern const Kernels SL_ISA;
constexpr Kernels SL_ISA = all_kernels();
}  // namespace tables
}  // namespace sl
