// What the host's tiling function hands to the kernel.
#pragma once
#include <stdint.h>

namespace bn3dlab {

constexpr int64_t kLanes = 64;        // fp32 values in one repeat of a vector call
constexpr int64_t kBlockBytes = 32;   // UB addresses and strides count in these
constexpr int64_t kBlockLanes = 8;    // fp32 values in a block
constexpr int64_t kMaxRepeats = 255;  // of one call; also the largest stride between repeats, in blocks
constexpr int32_t kMaxBuffers = 4;
constexpr int64_t kBankItems = 128;   // fp32 values in one turn through the 910B's banks
constexpr int64_t kPackedRows = 16;   // narrow rows that fill whole pairs of registers, whatever their length
constexpr bool kUseRegisters = true;  // false has the 950 run the 910B's tensor-level code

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
    int64_t packed;       // in register code, with rows end to end across the lanes
    int64_t flat;         // a row is whole repeats, and one call walks a whole block
    int64_t groupRows;    // that a step takes at once: a block in the tensor-level API, and one row unless packed

    // UB, in elements.
    int64_t pitch;         // from one row of data to the next
    int64_t tileItems;     // one tensor's block, in whole turns through the banks
    int64_t widthItems;    // one row, in whole pairs of registers
    int64_t groupItems;    // likewise a group
    int64_t rowItems;      // a value for each row of a block, in whole blocks, or if packed in whole registers
    int64_t partialItems;  // two values for each repeat of a block
    int64_t entryItems;    // a row's value in a table: a block or, if flat, a block for each repeat
    int64_t tableItems;
    int64_t maskPitch, maskBytes;
    int64_t inBytes, tileBytes;  // a buffer of all the inputs but u; one of u or of a result
};

struct Tiling {
    int64_t key, itemBytes;
    TilingData data;
};

}  // namespace bn3dlab
