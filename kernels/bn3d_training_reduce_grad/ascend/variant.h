// What both chips' arithmetic is told: the variant's constants, and where a tile and its coefficients lie.
#pragma once
#include "include/ascend.h"
#include "tiling_data.h"

namespace bn3dlab {

#ifdef ARITHMETIC_FOLDED
constexpr bool kFolded = true;
#else
constexpr bool kFolded = false;
#endif
enum class Repair { kOff, kInf, kFull };
#if defined(REPAIR_FULL)
constexpr Repair kRepair = Repair::kFull;
#elif defined(REPAIR_INF)
constexpr Repair kRepair = Repair::kInf;
#else
constexpr Repair kRepair = Repair::kOff;
#endif

constexpr float kLargest = 3.40282347e38f;
constexpr int16_t kFractionBits = 23;
constexpr int32_t kBias = 127;
constexpr int32_t kExponentOfZero = -1000;  // below that of any product of the inputs

// A table of `count` entries. Entry j belongs to the loaded parameters' channel ((skip + j) / repeat) % channels.
struct Window {
    int32_t count, skip, repeat, channels;
};

// A tile in UB.
struct TileView {
    int32_t rows, columns;
    int32_t pitch;  // each row starts a block
    int32_t items;  // that the copy has filled: the tensor's last row may end early
    int32_t entry;  // its first in the table
};

}  // namespace bn3dlab
