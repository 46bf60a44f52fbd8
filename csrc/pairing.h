// Pairs the rows of a tile so that they have many columns in common, which then share their loads.
//
// After Wilkinson et al., "Register Tiling for Unstructured Sparsity in Neural Network Inference"
// (PLDI 2023), with two rows to a register tile, chosen anew for each tile of columns.
#pragma once

#include "plan.h"

namespace sl {

// Sets `shared` for a tile's segments, which are and remain longest first, and may reorder them.
void pair_segments(const Csr& csr, const Tile& tile, Sharing sharing, Segment* segments);

}  // namespace sl
