#pragma once
#include <stdint.h>

struct RmsNormTilingData {
    uint64_t rowNum;
    uint64_t colNum;
    uint64_t blockFactor;  // the rows of one core
    uint32_t ubFactor;     // the columns in UB at one time
    float epsilon;
    float avgFactor;
};
