// What the host's tiling function hands to the kernel.
#pragma once
#include <stdint.h>

namespace bn3dlab {

constexpr int64_t kRank4 = 4, kRank8 = 8;  // the templates of tiling keys 0 and 1
constexpr int64_t kLanes = 64;             // fp32 values in a register, or in one repeat of a call
constexpr int64_t kBlockBytes = 32;        // UB addresses and copies are aligned to this
constexpr int64_t kCoefficients = 5;
constexpr int32_t kMaxBuffers = 4;

// On the 910B.
constexpr int64_t kBlockLanes = 8;      // fp32 values in a block
constexpr int64_t kMaxRepeats = 255;    // of one call; also the largest stride between repeats, in blocks
constexpr int64_t kWidestTable = 1024;  // columns in a window
constexpr int64_t kRepairItems = 256, kRepairArrays = 20;  // the repair works on this many elements, in these arrays

enum Path : int64_t {
    kPlanes,  // a row is one channel's plane: its coefficients are broadcast
    kTable,   // every row runs through the channels alike: coefficients are loaded for each vector
    kPass1,   // the same rows, walked column by column with the coefficients held in registers; 950 only
};

// The data are `slabs` matrices of rows x columns, cut into tiles of tileRows x tileColumns.
// On kPlanes a slab is a sample. Otherwise there is one slab, whose last row may end early.
struct TilingData {
    int64_t shape[kRank8];  // after PadAndSqueeze, filled up with ones
    int64_t channelAxis;    // kRank8 if it was squeezed away
    int64_t path;
    int64_t slabs, rows, columns;
    int64_t tileRows, tileColumns;
    int64_t tilesPerCore, bigCores;  // the first bigCores cores take one tile more
    int64_t window;                  // rows (kPlanes) or columns whose coefficients are in UB at a time
    int64_t tileBytes, parameterBytes, coefficientBytes;  // UB for one tensor's tile, one parameter, one coefficient
    // On the 910B: a 16-bit result before its cast; s for each element; other intermediates; and a gap before those.
    int64_t draftBytes, divisorBytes, spareBytes, skewBytes;
    int64_t buffers, l2Bypass;
};

struct Tiling {
    int64_t key, blocks;
    TilingData data;
};

}  // namespace bn3dlab
