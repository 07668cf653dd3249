#pragma once
#include <stdint.h>

struct ShiftTiling {
    uint32_t total;
    uint32_t tileLength;
};
