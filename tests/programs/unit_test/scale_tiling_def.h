// What the vendor's build would generate for the kernel.
#pragma once
#include "kernel_tiling/kernel_tiling.h"

struct ScaleTiling {
    uint32_t count;
    float factor;
};

#define GET_TILING_DATA(name, address) ScaleTiling name = *reinterpret_cast<ScaleTiling*>(address)
