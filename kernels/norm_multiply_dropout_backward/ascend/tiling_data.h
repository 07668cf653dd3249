// What the host's tiling function hands to the kernel.
#pragma once
#include <stdint.h>

namespace bn3dlab {

constexpr int64_t kLanes = 64;        // fp32 values in one repeat of a vector call
constexpr int64_t kBlockBytes = 32;   // UB addresses and strides count in these
constexpr int64_t kBlockLanes = 8;    // fp32 values in a block
constexpr int64_t kMaxRepeats = 255;  // of one call; also the largest stride between repeats, in blocks
constexpr int32_t kMaxBuffers = 4;
constexpr int64_t kBankItems = 128;  // fp32 values in one turn through the 910B's banks

// The data are a matrix. Each core takes a run of its rows, and works through them in blocks.
struct TilingData {
    int64_t rows, columns;
    int64_t cores, rowsPerCore, bigCores;  // the first bigCores cores take one row more
    int64_t blockRows;
    int64_t buffers, l2Bypass;
    int64_t dropAll;      // ratio 1: there is no mask
    int64_t atomic;       // else each core's d_weight and d_bias go to a row of their own
    int64_t bandColumns;  // that one core adds up in an ordered merge
    int64_t fused;        // in register code; otherwise in the tensor-level API
    int64_t flat;         // a row is a whole number of 8 repeats, so that one call can walk a whole block

    // UB, in elements.
    int64_t pitch;                     // from one row of data to the next
    int64_t tileItems;                 // one tensor's block, in whole turns through the banks
    int64_t widthItems;                // one row, in whole pairs of registers
    int64_t recentItems;               // a column sum since it was last settled: a row if fused, otherwise a block
    int64_t rowItems;                  // a value for each row of a block, in whole blocks
    int64_t partialItems;              // a value for each repeat of one row, in whole blocks
    int64_t entryItems, tableEntries;  // an entry is a row's value, as a block or, if flat, a block for each repeat
    int64_t maskPitch, maskBytes;
    int64_t inBytes, tileBytes;  // a buffer of all the inputs but u; one of u or of a result
};

struct Tiling {
    int64_t key, itemBytes;
    TilingData data;
};

}  // namespace bn3dlab
