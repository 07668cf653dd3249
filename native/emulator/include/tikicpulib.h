// The vendor's harness for running a kernel on the CPU, as its unit tests use it.
#pragma once
#include <fcntl.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

#include "kernel_operator.h"

enum class KernelMode { MIX_MODE, AIC_MODE, AIV_MODE, MIX_AIC_1_1 };

#define ICPU_SET_TILING_KEY(key) ::bn3dlab::emu::set_tiling_key(key)

// Unlike <<<>>>, it waits for the kernel.
#define ICPU_RUN_KF(kernel, blocks, ...)                                                                 \
    ::bn3dlab::emu::launcher([&](auto&... bn3dlab_arguments) { kernel(bn3dlab_arguments...); }, #kernel, \
                             ::bn3dlab::emu::harness_grid(blocks))(__VA_ARGS__)

namespace bn3dlab::emu {
inline Grid harness_grid(int64_t blocks) {
    Grid grid(blocks);
    grid.harness = true;
    return grid;
}
}  // namespace bn3dlab::emu

namespace AscendC {

using ::KernelMode;

// The host fills this memory through the pointer, unseen, so it starts as zeros and counts as written.
inline void* GmAlloc(size_t bytes, BN3DLAB_SITE) {
    return emu::allocate_global(bytes ? bytes : 1, true, {"GmAlloc", site});
}
inline void GmFree(void* address) { emu::free_global(address); }

// In every mode a block is one vector core.
inline void SetKernelMode(KernelMode) {}

}  // namespace AscendC
