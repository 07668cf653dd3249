#pragma once
#include "kernel_operator.h"

__aicore__ inline uint32_t WholeBlocks(uint32_t bytes) { return (bytes + 31) / 32 * 32; }
