#pragma once
#include <stdint.h>

struct AddBiasTiling {
    int64_t coreRows, lastCoreRows;
    int32_t columns, pitch, tileRows, hasBias;
};
